"""Launch with fake GPUs (see fake_cuda/), or with the machine's real one."""

import glob
from pathlib import Path

import pytest

FAKE_CUDA = {"PYTHONPATH": Path(__file__).parent / "fake_cuda"}
REAL_GPU = {"CUDA_VISIBLE_DEVICES": "0"}


GPU_MARKS = [
    pytest.mark.gpu,
    pytest.mark.skipif(not glob.glob("/dev/nvidia[0-9]*"), reason="there is no GPU"),
]


def needs_gpu(test):
    return GPU_MARKS[0](GPU_MARKS[1](test))


def fake_gpus(visible):
    return {**FAKE_CUDA, "CUDA_VISIBLE_DEVICES": visible}


def cuda_calls(rank):
    return Path(f"cuda-{rank}.log").read_text().splitlines()
