"""Tell which node is at fault: one that keeps failing, or the lead itself. Pure."""

import re
from collections.abc import Mapping

from ddplaunch.report.result import Failure

# In the words of CUDA, NCCL and HIP. An illegal access or a failed assert is the script's own.
_GPU_FAULT = re.compile(
    r"uncorrectable (ECC|NVLink)|ECC error|\bXid\b|fallen off the bus|GPU is lost|GPU Hang"
    r"|unspecified launch failure|CUDA (error: )?unknown error|busy or unavailable"
    r"|GPU requires reset|hardware (stack )?error|cudaError(ECC|Nvlink|Contained)",
    re.IGNORECASE,
)
_TOGETHER_S = 5


def suspect(failure: Failure | None, owners: Mapping[int, str]) -> str | None:
    """The one node on which a crash, a hang or a GPU's error is blamed. `owners` is by rank."""
    if failure is None or failure.hint in ("node memory", "early return"):  # as on any node
        return None
    words = f"{failure.summary}\n{failure.trace.text if failure.trace else ''}"
    is_its_own = failure.kind in ("signal", "hang", "helper") or _GPU_FAULT.search(words)
    nodes = {owners[rank] for rank in failure.ranks}
    return nodes.pop() if is_its_own and len(nodes) == 1 else None


class Silences:
    """When all other hosts fall silent at once, it may be the lead that was cut off."""

    def __init__(self) -> None:
        self._recent: dict[str, float] = {}

    def note(self, host: str, now: float) -> None:
        self._recent = {h: at for h, at in self._recent.items() if at > now - _TOGETHER_S}
        self._recent[host] = now

    def forget(self) -> None:
        self._recent.clear()

    @property
    def hosts(self) -> int:
        """How many fell silent together with the last."""
        return len(self._recent)
