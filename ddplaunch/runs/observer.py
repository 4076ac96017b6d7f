"""Whoever keeps the record of a launch, as the launch sees it. The default keeps none.

The command sets `OBSERVER` to a function, so that nothing is imported before the ranks' start.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ddplaunch.runs.result import RunResult


class Observer:
    def began(self, warn: Callable[[str], None]) -> None:
        """The processes that take long to start are on their way."""

    def restarted(self, restarts: int) -> None:
        """In the lead."""

    async def finish_warning(self) -> None:
        """The report is next, and must be the last word."""

    def ended(self, result: "RunResult") -> None:
        """In the process that prints the report; again if the result changes."""


OBSERVER: ContextVar[Callable[[], Observer]] = ContextVar("observer", default=Observer)
