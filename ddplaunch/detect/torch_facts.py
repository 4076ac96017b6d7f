"""Hold what is known of torch and its frameworks without importing them."""

import os
import re
from importlib.util import find_spec
from pathlib import Path

# These start a process group themselves, and skip their set-up if one exists.
FRAMEWORKS = {
    "accelerate", "colossalai", "composer", "deepspeed", "detectron2", "fairseq", "ignite",
    "lightning", "lightning_fabric", "megatron", "mmengine", "nemo", "pytorch_lightning",
    "torchtitan", "torchtune", "trl",
}  # fmt: skip

_READ_AT_IMPORT = (
    "OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "ATEN_", "TMPDIR", "TRITON_", "PYTORCH_",
    "TORCH_LOGS", "TORCH_TRACE", "TORCH_CPP_LOG_LEVEL", "TORCH_DISTRIBUTED_DEBUG", "TORCH_COMPILE_",
    "TORCHINDUCTOR_", "TORCHDYNAMO_",
)  # fmt: skip
# Libraries set these for themselves, and read them late.
_READ_LATE = ("_CACHE_DIR", "KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK", "NVML_BASED_CUDA_CHECK")

# Only a backend or a store uses these words, when another rank is late or gone.
COMMUNICATION_ERROR = (
    r"gloo/transport|NCCL communicator was aborted|ncclRemoteError|Watchdog caught"
    r"|failed to pass monitoredBarrier|retrieving ncclUniqueId|Dist(Network|Store)Error|PeerGone"
    r"|NCCL operation timed out|NCCL Async Error"
)
TIMEOUT_ERROR = r"[Tt]imed out|[Tt]imeout"

# NCCL's watchdog logs these words. Each has the old backend's first, and then those of nccl2.
WATCHDOG_TIMEOUT = (
    r"Watchdog caught collective operation timeout"
    r"|\] Operation timed out after \d+ ms|Aborting process on rank \d+ due to timeout"
)
WATCHDOG_LOST_PEER = r"ncclRemoteError|nccl hit async error"
WATCHDOG_WILL_ABORT = r"\[E0?(\d{3,4} \d\d:\d\d):.*\] Aborting process on rank \d+ due to"
# With one of these set, the user wants the dumps that torch writes before it aborts.
DUMP_VARIABLES = (
    "TORCH_NCCL_DUMP_ON_TIMEOUT", "TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE",
)  # fmt: skip

# These are CUDA's and HIP's words for faults that only the node can have caused.
GPU_FAULT = (
    r"(?:CUDA|HIP) error: (?:uncorrectable (?:ECC|NVLink) error|unknown error|system not yet init"
    r"|[^\n']*busy or unavailable|[^\n']*requires reset|[^\n']*unsupported display driver)[^\n']*"
    r"|Cuda failure \d* ?'uncorrectable (?:ECC|NVLink) error[^\n']*'|CUDA unknown error"
    r"|Error (?:214|220|802|803|999): [^\n(]*"
)
# These count as the node's fault only if its planned GPU is not there.
GPU_MISSING = (
    r"CUDA error: invalid device ordinal|No CUDA GPUs are available|no CUDA-capable device[^\n.]*"
    r"|Found no NVIDIA driver|CUDA driver initialization failed|device_id \S+ is out of range"
    r"|only supported with GPUs, no GPUs found|HIP error: invalid device ordinal"
)
NEWEST_TESTED = (2, 16)


def read_at_import(variable: str) -> bool:
    """Tell whether setting this variable comes too late once torch is imported."""
    return variable.startswith(_READ_AT_IMPORT)


def is_set_too_late(variable: str) -> bool:
    """Tell whether torch reads a variable at import, leaving out those that libraries set."""
    return read_at_import(variable) and not variable.endswith(_READ_LATE)


def torch_version() -> str:
    """Return torch's release without its build, since 2.13.0+cpu works with 2.13.0+cu130."""
    spec = find_spec("torch")
    path = Path(os.path.dirname(spec.origin or ""), "version.py") if spec else None
    text = path.read_text() if path and path.is_file() else ""
    match = re.search(r"""^__version__ = ['"]([^'"+]+)""", text, re.MULTILINE)
    return match[1] if match else "none"
