"""This module keeps the lead's book of usage, has it recorded, and adds it to the report."""

import time

from ddplaunch.plan.members import Member
from ddplaunch.plan.prepare import Setup
from ddplaunch.report import usage
from ddplaunch.report.result import AttemptResult, Observer, RunResult

_SUMMARY_AFTER_S = 60
_SHORTEST_S, _LONGEST_S = 3, 60  # between two records


class UsageKeeper:
    def __init__(self, setup: Setup, lead: Member, observer: Observer) -> None:
        launch = setup.launch
        per_task = len(setup.local.devices) if launch.whole_node and not launch.job_tasks else 1
        self._book = usage.UsageBook(lead.token, per_task, round(setup.local.cpus_per_rank, 2))
        self._observer, self._is_quiet = observer, setup.options.logging.quiet
        self._given_bytes = launch.allocation.memory_bytes()
        self._began = self._recorded_at = time.time()

    def take(self, member: Member, use: usage.NodeUse) -> None:
        self._book.take(member.token, member.host, use)
        now = time.time()
        if now > self._recorded_at + min(max((now - self._began) / 10, _SHORTEST_S), _LONGEST_S):
            self._recorded_at = now
            self._observer.used(self._book.record(failed=True))  # So it is, if this is the last.

    def explain(self, attempt: AttemptResult) -> AttemptResult:
        """Add to a report of too little memory how that grew."""
        if not attempt.failure or attempt.failure.hint != "node memory":
            return attempt
        notes = [
            *attempt.failure.notes,
            *usage.memory_growth(self._book.record(), self._given_bytes),
        ]
        return attempt._replace(failure=attempt.failure._replace(notes=notes))

    def conclude(self, result: RunResult, was_asked_to_requeue: bool) -> RunResult:
        record = self._book.record(failed=bool(result.failure) and not was_asked_to_requeue)
        self._observer.used(record)
        result = result._replace(
            attempts=[*result.attempts[:-1], self.explain(result.attempts[-1])]
        )
        if self._is_quiet or time.time() < self._began + _SUMMARY_AFTER_S:
            return result
        return result._replace(summaries=[*result.summaries, usage.summary(record, self._began)])
