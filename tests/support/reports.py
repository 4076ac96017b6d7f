"""Read the end of a job's log."""

import os

HOST = os.uname().nodename


def report_of(log):
    """The last 25 lines, which must hold the whole story."""
    return "\n".join(log.splitlines()[-25:])


def verdict_of(log):
    return log.splitlines()[-1].removeprefix("ddplaunch: failed: ")
