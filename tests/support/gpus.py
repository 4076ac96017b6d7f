"""Launch on stand-in GPUs (see standin/README.md), or on the machine's real one."""

import fcntl
import functools
import glob
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

from ddplaunch.detect.torch_facts import torch_version

SOURCE = Path(__file__).parent / "standin"
PACKAGES = Path(sysconfig.get_path("purelib"))
# torch's own dependencies bring CUDA's headers: that of CUDA 13, that of 12, and what both include.
HEADERS = ("nvidia/cu13", "nvidia/cuda_runtime", "triton/backends/nvidia")
HAS_CUDA_BUILD = (PACKAGES / "torch/lib/libtorch_cuda.so").exists()
# This backend binds a group to one GPU, and connects at once.
HAS_NCCL2 = tuple(map(int, torch_version().split(".")[:2])) >= (2, 15)
ECC = "CUDA error: uncorrectable ECC error encountered"
REAL_GPU = {"CUDA_VISIBLE_DEVICES": "0"}

GPU_MARKS = [
    pytest.mark.gpu,
    pytest.mark.skipif(not glob.glob("/dev/nvidia[0-9]*"), reason="there is no GPU"),
]


def needs_gpu(test):
    return GPU_MARKS[0](GPU_MARKS[1](test))


@functools.cache
def library_folder():
    """Build the stand-in for this environment's CUDA, unless that has been done."""
    folder = PACKAGES / "gpu-standin"
    folder.mkdir(exist_ok=True)
    library, sources = folder / "libcuda.so.1", list(SOURCE.glob("*.[ch]"))
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists() or any(
            s.stat().st_mtime > library.stat().st_mtime for s in sources
        ):
            command = ["cc", "-O1", "-Wall", "-shared", "-fPIC", "-pthread", "-o", library]
            command += [f"-isystem{PACKAGES}/{name}/include" for name in HEADERS]
            command += [f"-Wl,-soname,{library.name}", *SOURCE.glob("*.c")]
            subprocess.run(command, check=True)
            (folder / "libnvidia-ml.so.1").unlink(missing_ok=True)
            (folder / "libnvidia-ml.so.1").symlink_to(library.name)
    return folder


def standin(visible="0,1", kernels=False, **variables):
    """Return the variables for stand-in GPUs. Only with `kernels` do they compute."""
    if not HAS_CUDA_BUILD:
        pytest.skip("the stand-in needs a CUDA build of torch: run scripts/test versions")
    return {
        "LD_PRELOAD": library_folder() / "libcuda.so.1",
        "LD_LIBRARY_PATH": library_folder(),
        "STANDIN_LOG": Path("gpu.log").absolute(),
        "CUDA_VISIBLE_DEVICES": visible,
        "PYTHONPATH": SOURCE / "kernels" if kernels else None,
        **variables,
    }


def logged(pattern):
    """Return, for each rank, what `pattern` captures in the stand-in's log."""
    found, log = {}, Path("gpu.log")
    text = log.read_text() if log.exists() else ""
    for rank, value in re.findall(rf"(?m)^\S+ rank (\d+): {pattern}", text):
        found.setdefault(int(rank), []).append(value)
    return found


def contexts():
    """Return the GPUs on which each rank has had a context."""
    return {
        rank: sorted(set(map(int, gpus))) for rank, gpus in logged(r"context on GPU (\d+)").items()
    }


def communicators():
    """Return the size and the GPU of each rank's communicators, as in `2 on GPU 1`."""
    return logged(r"communicator of (\d+ on GPU \d+)")
