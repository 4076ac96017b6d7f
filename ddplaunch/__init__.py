"""Start PyTorch distributed jobs on Slurm, on plain hosts and under torchrun."""

__version__ = "0.1.0"

# Names load on first use, so that `import ddplaunch` costs neither torch nor `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ddplaunch.base.errors import LaunchError, RankError
    from ddplaunch.launch.spawn import spawn
    from ddplaunch.rank.api.checkpoints import load_checkpoint, save_checkpoint
    from ddplaunch.rank.api.context import Context, init
    from ddplaunch.rank.api.messages import recv, send
    from ddplaunch.rank.api.peers import group

__all__ = [
    "Context",
    "LaunchError",
    "RankError",
    "group",
    "init",
    "load_checkpoint",
    "recv",
    "save_checkpoint",
    "send",
    "spawn",
]

_MODULE_OF = {
    "Context": "rank.api.context",
    "LaunchError": "base.errors",
    "RankError": "base.errors",
    "group": "rank.api.peers",
    "init": "rank.api.context",
    "load_checkpoint": "rank.api.checkpoints",
    "recv": "rank.api.messages",
    "save_checkpoint": "rank.api.checkpoints",
    "send": "rank.api.messages",
    "spawn": "launch.spawn",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'ddplaunch' has no attribute {name!r}")
        from importlib import import_module

        value = globals()[name] = getattr(import_module(f"ddplaunch.{_MODULE_OF[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
