"""List the packages that are preloaded without being asked for.

Each is tested in tests/test_preload.py: a rank cannot tell that it was imported before the fork.
What some of them fix on import is made again in each rank, by `after_fork`.
"""

from typing import NamedTuple


class Package(NamedTuple):
    """A package that is known to be safe to import before the fork."""

    distribution: str
    tested_major: str | None  # None for torch, and for what torch's own import loads
    imports_torch: bool = False


PACKAGES = {
    "torch": Package("torch", None, imports_torch=True),
    "numpy": Package("numpy", None),
    "tqdm": Package("tqdm", None),
    "typing_extensions": Package("typing_extensions", None),
    "accelerate": Package("accelerate", "1", imports_torch=True),
    "cloudpickle": Package("cloudpickle", "3"),
    "datasets": Package("datasets", "5"),
    "hydra": Package("hydra-core", "1"),
    "lightning": Package("lightning", "2", imports_torch=True),
    "omegaconf": Package("omegaconf", "2"),
    "pandas": Package("pandas", "3"),
    "PIL": Package("pillow", "13"),
    "psutil": Package("psutil", "7"),
    "pytorch_lightning": Package("pytorch-lightning", "2", imports_torch=True),
    "safetensors": Package("safetensors", "0"),
    "torchmetrics": Package("torchmetrics", "1", imports_torch=True),
    "transformers": Package("transformers", "5", imports_torch=True),
    "trl": Package("trl", "1", imports_torch=True),
    "yaml": Package("PyYAML", "6"),
}


def why_not_listed(name: str) -> str | None:
    """Say why an installed package is left to the ranks, or return None if it is preloaded."""
    if not (package := PACKAGES.get(name)):
        return "is not on the list of tested packages"
    if package.tested_major is None:
        return None
    # Each rank loads this module, and has no use for all that this import brings.
    from importlib.metadata import PackageNotFoundError, version

    try:
        installed = version(package.distribution)
    except PackageNotFoundError:
        return f"is not from {package.distribution}"
    if installed.partition(".")[0] != package.tested_major:
        return f"is tested in version {package.tested_major}, not {installed}"
    return None


def imports_torch(module: str) -> bool:
    package = PACKAGES.get(module.partition(".")[0])
    return bool(package and package.imports_torch)
