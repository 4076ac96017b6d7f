"""Save and restore the objects that a script has given to `resumable`."""

import contextlib
from pathlib import Path
from typing import Any

import torch

from ddplaunch.base.errors import LaunchError
from ddplaunch.rank.hooks import framework_calls
from ddplaunch.rank.resume.call import Call, State
from ddplaunch.rank.saves.checkpoints import find_shard


class Objects:
    def __init__(self, by_name: dict[str, Any]) -> None:
        for name, each in by_name.items():
            if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
                raise LaunchError(
                    f"resumable was given {name}=, which it cannot save. Give it objects that have "
                    "state_dict and load_state_dict, such as a model or an optimizer."
                )
        self.by_name = by_name
        self._optimizers = self._of_kind(torch.optim.Optimizer)
        modules = self._of_kind(torch.nn.Module)
        is_sharded = any(find_shard(list(each.parameters())) for each in modules.values())
        self._sharded = modules | self._optimizers if is_sharded else {}
        self._stepped: set[str] = set()
        self._waiting: set[str] = set()  # the optimizers whose gradients may be waiting for a step

    def _of_kind(self, kind: type) -> dict[str, Any]:
        return {name: each for name, each in self.by_name.items() if isinstance(each, kind)}

    def watching_optimizers(self) -> contextlib.AbstractContextManager[None]:
        return framework_calls.after_steps(self._optimizers, lambda name: self._stepped.add(name))

    def has_stepped(self) -> bool:
        """Tell whether an optimizer has stepped since the last call, which ends an accumulation."""
        stepped, self._stepped = self._stepped, set()
        self._waiting = self._optimizers.keys() - stepped
        return bool(stepped or not self._optimizers)

    def _parameters(self, name: str) -> list[Any]:
        return [each for group in self._optimizers[name].param_groups for each in group["params"]]

    def _sharded_states(self) -> tuple[torch.nn.Module, list[Any], State]:
        from torch.distributed.checkpoint.state_dict import get_state_dict  # It loads slowly.

        root = torch.nn.ModuleDict(self._of_kind(torch.nn.Module))
        optimizers = list(self._optimizers.values())
        weights, moments = get_state_dict(root, optimizers)
        return root, optimizers, {"weights": weights, "moments": moments}

    def save(self, call: Call) -> tuple[State, Path | None]:
        """Return this rank's state, and the folder to which any sharded part has been written."""
        files = None
        if self._sharded:
            from torch.distributed import checkpoint

            checkpoint.save(self._sharded_states()[2], checkpoint_id=(files := call.new_folder()))
        plain = {name: each for name, each in self.by_name.items() if name not in self._sharded}
        waiting = () if self._sharded else self._waiting
        return {
            "names": sorted(self.by_name),
            "objects": {name: _inner(each).state_dict() for name, each in plain.items()},
            "gradients": {name: [p.grad for p in self._parameters(name)] for name in waiting},
        }, files

    def load(self, saved: State) -> None:
        if saved.get("names") != sorted(self.by_name):
            raise LaunchError(
                f"the checkpoint holds {', '.join(saved.get('names', ())) or 'no objects'}, but "
                f"resumable was given {', '.join(sorted(self.by_name)) or 'none'}. "
                "Give it the same objects, or name a new folder."
            )
        if self._sharded:
            from torch.distributed import checkpoint
            from torch.distributed.checkpoint.state_dict import set_state_dict

            root, optimizers, states = self._sharded_states()
            checkpoint.load(states, checkpoint_id=saved["files"])
            set_state_dict(
                root,
                optimizers,
                model_state_dict=states["weights"],
                optim_state_dict=states["moments"],
            )
        for name, state in saved["objects"].items():
            _inner(self.by_name[name]).load_state_dict(state)
        for each in self._optimizers.values():  # ZeRO copies these over those of its shard.
            for outer, inner in zip(each.param_groups, _inner(each).param_groups, strict=True):
                outer.update({key: value for key, value in inner.items() if key != "params"})
        for name, gradients in saved["gradients"].items():
            for parameter, gradient in zip(self._parameters(name), gradients, strict=True):
                parameter.grad = gradient


def _inner(each: Any) -> Any:
    """Return this rank's own shard of a ZeRO optimizer, which cannot give its whole state."""
    return each.optim if type(each).__name__ == "ZeroRedundancyOptimizer" else each
