"""Read and write Slurm's compressed lists, such as `gpu[08-11]` and `2(x3),1`.

hostlist is imported where it is used, since each rank loads this module before its script.
"""

import itertools
import math
import re
from collections.abc import Collection, Iterable, Sequence

from ddplaunch.base.debug import ignoring

MAX_NODES = 100_000
_HOSTS_EXPECTED = f"a node list such as gpu[08-11], of at most {MAX_NODES:,} names"
_RANGES = r"\[[0-9]{1,18}(?:-[0-9]{1,18})?(?:,[0-9]{1,18}(?:-[0-9]{1,18})?)*\]"


def _size(ranges: str) -> int:
    bounds = (part.split("-") for part in ranges.strip("[]").split(","))
    return sum(abs(int(bound[-1]) - int(bound[0])) + 1 for bound in bounds)


def expand_hosts(text: str) -> tuple[str, ...]:
    import hostlist

    # The names are counted first, since the library bounds each range but not their sum.
    names = re.findall(rf"(?:[\w.-]|{_RANGES})+", text)
    total = sum(math.prod(map(_size, re.findall(_RANGES, name))) for name in names)
    if not names or ",".join(names) != text or total > MAX_NODES:
        raise ValueError(_HOSTS_EXPECTED)
    try:
        return tuple(hostlist.expand_hostlist(text))
    except (hostlist.BadHostlist, RecursionError):
        raise ValueError(_HOSTS_EXPECTED) from None


def compress_hosts(hosts: Iterable[str]) -> str:
    import hostlist

    return str(hostlist.collect_hostlist(list(dict.fromkeys(hosts)), silently_discard_bad=True))


def hosts_in_order(hosts: Sequence[str]) -> str:
    """Compress hosts to a list that keeps their order, which `compress_hosts` would sort."""
    with ignoring(ValueError):
        if list(expand_hosts(text := compress_hosts(hosts))) == list(hosts):
            return text
    halves = (hosts[: len(hosts) // 2], hosts[len(hosts) // 2 :])
    return ",".join(map(hosts_in_order, halves)) if hosts[1:] else hosts[0]


def compress_numbers(numbers: Iterable[int]) -> str:
    """Write numbers as sorted ranges, such as `0-3,7`."""
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


def counted(number: int, thing: str) -> str:
    """Put a number before a noun, as in "1 node" or "3 nodes"."""
    return f"{number} {thing}" if number == 1 else f"{number} {thing}s"


def ranks_named(ranks: Collection[int]) -> str:
    """Name ranks for a message, as in "rank 3" or "ranks 0-3"."""
    return f"rank{'s' if len(ranks) > 1 else ''} {compress_numbers(ranks)}"


def expand_counts(text: str) -> tuple[int, ...]:
    counts: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:\(x([1-9][0-9]{0,8})\))?", part)
        if not match or len(counts) + int(match[2] or 1) > MAX_NODES:
            raise ValueError("a count for each node, such as 2(x3),1")
        counts += [int(match[1])] * int(match[2] or 1)
    return tuple(counts)


def compress_counts(counts: Iterable[int]) -> str:
    runs = ((count, len(list(run))) for count, run in itertools.groupby(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
