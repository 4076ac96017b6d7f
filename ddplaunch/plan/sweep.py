"""Describe a sweep whose tasks share one job."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Sweep(NamedTuple):
    name: str  # the id under which `status` shows it
    folder: str  # for the tasks' logs
    arguments: Mapping[int, Sequence[str]]  # all of the script's, for each task that is to run
    labels: Mapping[int, str]  # each task's values, for a message
