"""How a job ended."""

from typing import NamedTuple

from ddplaunch.errors import LaunchError


class RunResult(NamedTuple):
    status: int = 0
    report: str = ""
    requeue: bool = False

    @classmethod
    def of_error(cls, error: LaunchError) -> "RunResult":
        return cls(error.status, f"ddplaunch: error: {error}")
