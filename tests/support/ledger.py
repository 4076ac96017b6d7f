"""Read what the ranks of scripts/ledger.sh have written."""

import re
from pathlib import Path

from support.processes import SCRIPTS, wait_until

LEDGER = ["--node-timeout=4", "--no-python", "sh", SCRIPTS / "ledger.sh"]


def entries():
    lines = Path("ledger").read_text().splitlines() if Path("ledger").exists() else []
    return [(*map(int, words[:3]), words[3]) for words in map(str.split, lines) if words[3:]]


def await_hosts(hosts, log, requeues=0):
    """Until an attempt runs on these hosts, by rank. Returns its number."""

    def newest():
        rows = entries()
        last = max((row[:2] for row in rows), default=None)
        places = sorted({row[2:] for row in rows if row[:2] == last})
        return places == list(enumerate(hosts)) and last[0] == requeues and last

    return wait_until(newest, lambda: f"ranks on {hosts}:\n{log()}")[1]


def assert_no_two_copies():
    attempts = [row[:2] for row in entries()]
    assert attempts == sorted(attempts)
    assert len(set(attempts)) > 1


def our_lines(log):
    """Without the start-up line."""
    return re.findall(r"(?m)^ddplaunch: (.*)", log)[1:]
