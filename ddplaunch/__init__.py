"""Start PyTorch distributed jobs on Slurm, on plain hosts and under torchrun."""

__version__ = "0.1.0"

# Names load on first use, so that `import ddplaunch` costs neither torch nor `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ddplaunch.errors import LaunchError, RankError
    from ddplaunch.rank.checkpoints import load_checkpoint, save_checkpoint
    from ddplaunch.rank.context import Context, init
    from ddplaunch.rank.groups import group
    from ddplaunch.rank.messages import recv, send
    from ddplaunch.spawning.caller import spawn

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

_HOMES = {
    "Context": "rank.context",
    "LaunchError": "errors",
    "RankError": "errors",
    "group": "rank.groups",
    "init": "rank.context",
    "load_checkpoint": "rank.checkpoints",
    "recv": "rank.messages",
    "save_checkpoint": "rank.checkpoints",
    "send": "rank.messages",
    "spawn": "spawning.caller",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'ddplaunch' has no attribute {name!r}")
        from importlib import import_module

        value = globals()[name] = getattr(import_module(f"ddplaunch.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
