"""Start PyTorch distributed jobs on Slurm, on plain hosts and under torchrun."""

__version__ = "0.1.0"

# Names load on first use, so that `import ddplaunch` costs neither torch nor `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ddplaunch.base.errors import LaunchError, RankError
    from ddplaunch.jobs.api.job import Job
    from ddplaunch.jobs.api.submit import submit
    from ddplaunch.launch.spawn import spawn
    from ddplaunch.rank.api.context import Context, init
    from ddplaunch.rank.api.messages import recv, send
    from ddplaunch.rank.api.peers import group
    from ddplaunch.rank.api.resumable import Step, resumable
    from ddplaunch.rank.saves.checkpoints import load_checkpoint, save_checkpoint

__all__ = [
    "Context",
    "Job",
    "LaunchError",
    "RankError",
    "Step",
    "group",
    "init",
    "load_checkpoint",
    "recv",
    "resumable",
    "save_checkpoint",
    "send",
    "spawn",
    "submit",
]

_MODULE_OF = {
    "Context": "rank.api.context",
    "Job": "jobs.api.job",
    "LaunchError": "base.errors",
    "RankError": "base.errors",
    "Step": "rank.api.resumable",
    "group": "rank.api.peers",
    "init": "rank.api.context",
    "load_checkpoint": "rank.saves.checkpoints",
    "recv": "rank.api.messages",
    "resumable": "rank.api.resumable",
    "save_checkpoint": "rank.saves.checkpoints",
    "send": "rank.api.messages",
    "spawn": "launch.spawn",
    "submit": "jobs.api.submit",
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
