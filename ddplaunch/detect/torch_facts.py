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
)
TIMEOUT_ERROR = r"[Tt]imed out|[Tt]imeout"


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
