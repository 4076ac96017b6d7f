"""Observe what happens to gradients: where they are not finite, and whether they are used."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ddplaunch.rank.verify import sums

Facts = dict[str, Any]
_SMALL = 1 << 16  # elements


def probes_of(held: Sequence[Any]) -> list[Any]:
    """Choose the parameters that are looked at in every step: small ones, first and last."""
    trained = [each for each in held if each.requires_grad]
    small = [each for each in trained if each.numel() <= _SMALL]
    small = small or sorted(trained, key=lambda each: each.numel())[:1]
    return small if len(small) < 3 else [small[0], small[-1]]


class Finiteness:
    """Sums are taken at every step, and read only now and then, since reading waits for a GPU."""

    def __init__(self, tell: Callable[[str, Facts], None]) -> None:
        self._tell = tell
        self._gradients: list[tuple[int, Any]] = []
        self._weights: list[tuple[int, int, Any]] = []
        self._infinite_at_start: set[int] = set()
        self._has_found = False

    def begin(self, held: Sequence[Any]) -> None:
        """Pass over parameters that hold an infinity on purpose, such as a mask."""
        self._infinite_at_start |= {id(each) for each in held if sums.local(each).isinf().any()}

    def gradient(self, step: int, gradient: Any) -> None:
        """Take a gradient as this rank has computed it, before any other rank's is added."""
        if len(self._gradients) < _SMALL:
            self._gradients.append((step, sums.total(gradient)))

    def weights(self, step: int, parameters: Sequence[Any]) -> None:
        watched = (each for each in parameters if id(each) not in self._infinite_at_start)
        self._weights += [(step, id(each), sums.total(each)) for each in watched]

    def read(self, step: int, names: Callable[[], Mapping[int, str]], line: str) -> None:
        facts: Facts = {"step": step}
        bad = (each for each in self._weights if not math.isfinite(each[2]))
        if not self._has_found and (first := next(bad, None)):
            self._has_found = True
            own = (each for at, each in self._gradients if at == first[0])
            facts |= {
                "bad_step": first[0],
                "name": names().get(first[1], "a parameter"),
                "line": line,
            }
            facts["began_here"] = not all(map(math.isfinite, own))
        self._gradients, self._weights = [], []
        self._tell("finite", facts)


class Use:
    """This follows one parameter of an optimizer from step to step, through the early steps."""

    def __init__(self, probe: Any) -> None:
        self.probe = weakref.ref(probe)
        self._left: list[list[float]] | None = None  # its gradient after the last step
        self._weights: list[list[float]] | None = None
        self._passes, self._was_cleared, self._came = 0, False, False
        self._is_lost = False

    def gradient(self, incoming: Any) -> None:
        probe: Any = self.probe()
        held = None if probe.grad is None else sums.measure([probe.grad])
        is_same = self._passes or held == self._left
        self._was_cleared |= not (held and held[0][1] and is_same)
        self._came |= bool(sums.measure([incoming])[0][1])
        self._passes += 1

    def before_step(self, held: Sequence[Any], has_closure: bool) -> None:
        gradients = (each.grad for each in held if each.grad is not None)
        self._is_lost = self._came and not has_closure
        self._is_lost = self._is_lost and not any(sums.local(each).any() for each in gradients)
        self._weights = sums.measure([self.probe()]) if self._is_lost else None

    def after_step(self) -> Facts:
        probe: Any = self.probe()
        facts = {
            "passes": self._passes,
            "is_stale": bool(self._passes) and not self._was_cleared,
            "is_lost": self._is_lost and self._weights == sums.measure([probe]),
        }
        self._left = None if probe.grad is None else sums.measure([probe.grad])
        self._passes, self._was_cleared, self._came = 0, False, False
        return facts
