"""An import that a script makes. Apart from the scan, which the preloader need not load."""

from collections.abc import Sequence
from typing import NamedTuple

from ddplaunch.wire import record


@record
class Import(NamedTuple):
    """`import module`, or `from module import members`."""

    module: str
    members: Sequence[str] = ()
    path: str = "<preload>"
    line: int = 1
    importer: str = "__main__"
    after_variables: Sequence[str] = ()  # those that the script sets before it
    after_reading: Sequence[str] = ()  # and those that it may have read
    certain: bool = True  # the script will reach it


@record
class Left(NamedTuple):
    """A module that each rank imports for itself."""

    module: str
    why: str
