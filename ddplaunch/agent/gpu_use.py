"""This module asks NVML how busy and how full the node's GPUs are. That does not start CUDA."""

from collections.abc import Sequence
from typing import Any

from ddplaunch.base.debug import ignoring
from ddplaunch.report.usage import GpuUsed


class GpuSampler:
    def __init__(self, host: str, names: Sequence[str]) -> None:
        """`names` are as in CUDA_VISIBLE_DEVICES. A GPU that NVML cannot describe is left out."""
        self._host, self._names = host, names
        self._handles: dict[str, Any] | None = None
        self._uses: dict[str, GpuUsed] = {}
        self._samples = 0  # since the first step
        self.utilisation_now = 0.0

    def sample(self, is_training: bool) -> None:
        if not self._names:
            return
        import pynvml  # A node with no GPU has no use for it.

        if self._handles is None:
            self._handles = {}
            for name in self._names:
                with ignoring(pynvml.NVMLError):
                    pynvml.nvmlInit()
                    self._handles[name] = (
                        pynvml.nvmlDeviceGetHandleByIndex(int(name))
                        if name.isdecimal()
                        else pynvml.nvmlDeviceGetHandleByUUID(name)
                    )
        self._samples += is_training
        busy = []
        for name, handle in self._handles.items():
            with ignoring(pynvml.NVMLError):
                busy.append(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)
                old = self._uses.get(name, GpuUsed(self._host, name, 0, 0))
                mean = old.utilisation + (busy[-1] - old.utilisation) / max(self._samples, 1)
                peak = max(old.peak_bytes, pynvml.nvmlDeviceGetMemoryInfo(handle).used)
                self._uses[name] = old._replace(utilisation=mean, peak_bytes=peak)
        self.utilisation_now = sum(busy) / max(len(busy), 1)

    def uses(self) -> list[GpuUsed]:
        return [
            use._replace(utilisation=round(use.utilisation, 1))
            for use in self._uses.copy().values()
        ]
