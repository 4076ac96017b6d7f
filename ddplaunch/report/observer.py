"""What a launch tells whoever keeps its record."""

from collections.abc import Callable

from ddplaunch.report.result import RunResult


class Observer:
    """This one keeps no record."""

    def began(self, warn: Callable[[str], None]) -> None:
        """Note that the agents or the preloader are on their way."""

    def restarted(self, restarts: int) -> None:
        """Note a restart. Only the lead calls this."""

    def finish_warning(self) -> None:
        """Wait briefly for any warning that is due, since the report must be the last word."""

    def ended(self, result: RunResult) -> None:
        """Note the result, in the process that prints the report; again if the result changes."""
