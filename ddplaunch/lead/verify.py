"""This module judges what the ranks observe under --verify. It has no I/O and no clock.

kind of observation   its facts
weights   a model's sums and its data's digests at a step, which a group of ranks compares
order     the first batches of a pass over shuffled data
finite    how far the weights have been looked at, and any first one that is not finite
unheld    parameters that have gradients and no optimizer, with their sums
use       whether a step's gradients were cleared before its backward pass, or after it
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ddplaunch.base.options import CHECKS
from ddplaunch.base.ranges import counted
from ddplaunch.comms.protocol import PAST_LAST_STEP, Observation

Facts = Mapping[str, Any]
_TOLERANCE = 1e-6  # of a tensor's length, for ranks whose hardware rounds differently
_IN_A_ROW = 4  # checked steps, before a repeat counts
_OPEN_ROUNDS, _BEHIND_STEPS = 64, 64
_APART_STEPS = 2048  # A script may average its weights every few hundred steps.
_FIXES = {
    "ddp": "call the DistributedDataParallel wrapper, and change weights alike on every rank",
    "plain": "wrap the model in DistributedDataParallel",
    "start": "give all ranks the same weights at the start, as DistributedDataParallel does",
    "same-data": "give the loader a DistributedSampler, or seed each rank's data differently",
    "same-order": "call sampler.set_epoch(epoch) before each epoch, and do not seed it again",
    "not-finite": "check that rank's batch and loss at that step; else lower the learning rate",
    "untrained": "make the optimizer after the last change of the model, or freeze the parameter",
    "stale-gradients": "call optimizer.zero_grad() before each step's backward pass",
    "lost-gradients": "call optimizer.zero_grad() before the backward pass, not after it",
}
_WHY_UNCHECKED = {
    "replicas": "no ranks are known to hold copies of one model",
    "same-data": "no ranks are known to be data-parallel, with batches that change",
    "same-order": "no DataLoader shuffled for two epochs",
}


class Finding(NamedTuple):
    check: str
    ranks: Sequence[int]
    what: str  # completes "ranks 0-1 on gpu08 ..."
    line: str
    fix: str


def _are_close(one: Sequence[float], other: Sequence[float]) -> bool:
    """Compare two tensors by sum and length. One that is not finite is another check's."""
    pairs = zip(one, other, strict=True)
    return not any(abs(a - b) > _TOLERANCE * max(one[1], other[1]) for a, b in pairs)


def _first_difference(sums: Mapping[int, Sequence[Any]]) -> tuple[int, list[int]] | None:
    """Return the first tensor that differs between ranks, and the ranks that stand out in it."""
    for index, by_rank in enumerate(zip(*sums.values(), strict=False)):
        usual = sorted(by_rank)[len(by_rank) // 2]
        if odd := [r for r, own in zip(sums, by_rank, strict=True) if not _are_close(own, usual)]:
            return index, sorted(odd if 2 * len(odd) < len(sums) else sums)
    return None


def _twins(values: Mapping[int, Any]) -> list[int]:
    """Return the largest set of ranks that have one value, if that has several."""
    by_value: dict[str, list[int]] = {}
    for rank, value in sorted(values.items()):
        by_value.setdefault(str(value), []).append(rank)
    return ranks if len(ranks := max(by_value.values(), key=len)) > 1 else []


class Judge:
    """One attempt's checks. What it keeps does not grow with the run."""

    def __init__(self, ranks: Collection[int], skipped: Collection[str]) -> None:
        self.finding: Finding | None = None
        self._ranks, self._skipped = ranks, skipped
        self._checked: set[str] = set()
        self._steps, self._error = 0, ""
        self._rounds: dict[tuple[str, str, int], dict[int, Facts]] = {}
        self._shared_data: dict[tuple[str, str], tuple[list[int], list[str]]] = {}
        self._may_be_apart: dict[str, bool] = {}  # by optimizer, at all of its steps so far
        self._orders: dict[tuple[int, int], Facts] = {}
        self._reached: dict[int, int] = {}
        self._not_finite: dict[int, Facts] = {}
        self._unheld: dict[int, dict[str, tuple[Any, int]]] = {}
        self._repeats: dict[tuple[str, int, int], int] = {}

    def take(self, rank: int, observation: Observation) -> None:
        if not self.finding:
            getattr(self, f"_take_{observation.kind}")(rank, observation.facts)

    def summary(self) -> str:
        wanted = [name for name in CHECKS if name not in self._skipped]
        if not self._steps and not self._checked:
            return f"--verify checked nothing: {self._error or 'no optimizer of torch has stepped'}"
        checked = ", ".join(name for name in wanted if name in self._checked) or "nothing"
        alone = (
            dict.fromkeys(("replicas", "same-data"), "one rank") if len(self._ranks) == 1 else {}
        )
        reasons = {**_WHY_UNCHECKED, **alone, **dict.fromkeys(self._skipped, "skipped")}
        left = [name for name in CHECKS if name not in self._checked or name in self._skipped]
        unchecked = ", ".join(f"{name} ({reasons.get(name, 'it could not tell')})" for name in left)
        line = f"--verify found nothing in {counted(self._steps, 'step')}; checked: {checked}"
        return "; ".join(
            filter(None, [line, unchecked and f"not checked: {unchecked}", self._error])
        )

    def _find(
        self, check: str, ranks: Iterable[int], what: str, facts: Facts, fix: str = ""
    ) -> None:
        if check not in self._skipped and not self.finding:
            line = facts.get("line", "")
            self.finding = Finding(check, sorted(ranks), what, line, _FIXES[fix or check])

    def _take_error(self, rank: int, facts: Facts) -> None:
        self._error = f"checking ended early on rank {rank}, with {facts['text']}"
        self._take_finite(rank, {"step": math.inf})

    def _take_end(self, rank: int, facts: Facts) -> None:
        self._steps = max(self._steps, facts["steps"])

    def _take_weights(self, rank: int, facts: Facts) -> None:
        key = facts["unit"], facts["clock"], facts["step"]
        (by_rank := self._rounds.setdefault(key, {}))[rank] = facts
        if len(by_rank) == len(facts["group"]):
            del self._rounds[key]
            if len(by_rank) > 1 and self._are_data_parallel(by_rank, facts) and "data" in facts:
                self._compare_data(by_rank, facts)
        elif len(self._rounds) > _OPEN_ROUNDS:  # The oldest stay, for a rank that is far behind.
            del self._rounds[list(self._rounds)[_OPEN_ROUNDS // 2]]

    def _are_data_parallel(self, by_rank: Mapping[int, Facts], facts: Facts) -> bool:
        """Compare the ranks' weights, and tell whether they share out the data of one model."""
        kinds = {(each["how"], each.get("shapes"), str(each["names"])) for each in by_rank.values()}
        if len(kinds) > 1 or facts["how"] in ("fsdp", "sharded"):
            return len(kinds) == 1 and facts["how"] == "fsdp"
        is_apart = all(each.get("is_apart") for each in by_rank.values())
        if not (odd := _first_difference({rank: each["sums"] for rank, each in by_rank.items()})):
            self._checked |= {"replicas"} if facts["step"] != 1 else set()
            return facts["how"] == "ddp" or is_apart
        when = (
            f"after step {facts['step'] - (facts['clock'] != 'pass')}"
            if facts["step"]
            else "at the end"
        )
        when = "at the start" if when == "after step 0" else when
        what = f"disagree with the rest on {facts['names'][odd[0]]} {when}"
        what = what.replace(" with the rest", "") if len(odd[1]) == len(by_rank) else what
        what = what.replace("disagree", "disagrees") if len(odd[1]) == 1 else what
        if facts["how"] == "ddp":
            self._find("replicas", odd[1], what, facts, "ddp")
            return True
        gradients = {rank: each.get("gradients") for rank, each in by_rank.items()}
        twins = _twins(gradients) if facts["step"] else []
        if len(twins) == len(by_rank) and is_apart and any(n for _, n in facts["gradients"]):
            self._find("replicas", odd[1], what, facts, "start")
        # Ranks may hold parts of one model, or several models, or average them now and then.
        is_apart = self._may_be_apart[facts["clock"]] = (
            is_apart and not twins and self._may_be_apart.get(facts["clock"], True)
        )
        if is_apart and not 0 < facts["step"] < _APART_STEPS:
            self._find("replicas", odd[1], f"{what}, and never share a gradient", facts, "plain")
        if not is_apart:
            self._checked.discard("replicas")
        return False

    def _compare_data(self, by_rank: Mapping[int, Facts], facts: Facts) -> None:
        if not all(each["data"] for each in by_rank.values()):
            return
        key, twins = (
            (facts["unit"], facts["clock"]),
            _twins({r: f["data"] for r, f in by_rank.items()}),
        )
        before, seen = self._shared_data.get(key, ([], []))
        seen = [*seen[1 - _IN_A_ROW :], str(by_rank[twins[0]]["data"])] if twins else []
        self._shared_data[key] = twins, (seen := seen if twins == before else seen[-1:])
        self._checked |= set() if twins else {"same-data"}
        # An input that never changes, such as a grid, is no batch.
        if len(seen) == _IN_A_ROW and len(set(seen)) > 1:
            what = f"trained on the same batches in {_IN_A_ROW} checks, up to step {facts['step']}"
            self._find("same-data", twins, what, facts)

    def _take_order(self, rank: int, facts: Facts) -> None:
        last = self._orders.get((rank, facts["size"]))
        if len(self._orders) > _OPEN_ROUNDS * len(self._ranks):
            self._orders.clear()
        self._orders[rank, facts["size"]] = facts
        if not last or last["optimizers"] != facts["optimizers"]:  # A new training may begin alike.
            return
        self._checked.add("same-order")
        is_same = last["digests"] == facts["digests"] and len(set(facts["digests"])) > 1
        if facts["shuffle"]:
            is_same = last["shuffle"] == facts["shuffle"] and (
                is_same or last["object"] == facts["object"]
            )
        if is_same:
            what = f"shuffled the epochs from steps {last['step']} and {facts['step']} alike"
            self._find("same-order", [rank], what, facts)

    def _take_finite(self, rank: int, facts: Facts) -> None:
        self._reached[rank] = facts["step"]
        self._checked |= {"not-finite"} if facts["step"] < PAST_LAST_STEP else set()
        if "bad_step" in facts:
            self._not_finite[rank] = facts
        if not self._not_finite:
            return
        step = min(each["bad_step"] for each in self._not_finite.values())
        is_early = any(self._reached.get(each, 0) < step for each in self._ranks)
        # A rank that has not stepped at all may never do so.
        is_overdue = len(self._reached) < len(self._ranks) and facts["step"] > step + _BEHIND_STEPS
        if is_early and not (is_overdue and facts["step"] < PAST_LAST_STEP):
            return
        first = {r: each for r, each in self._not_finite.items() if each["bad_step"] == step}
        began = [r for r, each in first.items() if each["began_here"]]
        facts = first[min(began or first)]
        what = (
            "computed a gradient that is not finite, which reached"
            if began
            else "got NaN or infinity in"
        )
        self._find("not-finite", began or first, f"{what} {facts['name']} at step {step}", facts)

    def _take_unheld(self, rank: int, facts: Facts) -> None:
        """Something else than an optimizer may train them, so they must also stay as they are."""
        self._checked.add("untrained")
        before = self._unheld.get(rank, {})
        now = self._unheld[rank] = {
            name: before[name]
            if name in before and before[name][0] == sums
            else (sums, facts["step"])
            for name, sums in facts["sums"].items()
        }
        if names := [
            name for name, (_, since) in now.items() if facts["step"] >= since + _IN_A_ROW
        ]:
            more = f" and {facts['count'] - 1} more" if facts["count"] > 1 else ""
            what = f"computed gradients for {names[0]}{more}, which no optimizer holds"
            self._find("untrained", [rank], f"{what}, up to step {facts['step']}", facts)

    def _take_use(self, rank: int, facts: Facts) -> None:
        for check, field, what in (
            ("stale-gradients", "is_stale", "added new gradients to those of earlier steps"),
            ("lost-gradients", "is_lost", "cleared the gradients between backward and step"),
        ):
            key = check, rank, facts["optimizer"]
            self._checked |= {check} if facts["passes"] else set()
            self._repeats[key] = self._repeats.pop(key, 0) + 1 if facts[field] else 0
            if self._repeats[key] >= _IN_A_ROW:
                self._find(
                    check, [rank], f"{what}, {_IN_A_ROW} times up to step {facts['step']}", facts
                )
            elif not self._repeats[key]:
                del self._repeats[key]
