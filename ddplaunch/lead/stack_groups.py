"""Say where ranks stand, and who waits for whom."""

import os
import re
from collections.abc import Collection, Mapping

from ddplaunch.protocol import Frames
from ddplaunch.ranges import compress_hosts, ranks_named

_STDLIB = re.compile(r"^<frozen |/lib(64)?/python3[.\d]*t?/(?!.*-packages/)")


def place(frames: Frames) -> tuple[str, str | None, bool]:
    """The user's innermost line, the library call made there, and whether that is a collective."""
    files = [frame[0] for frame in frames]
    not_torch = [n for n, f in enumerate(files) if "/torch/" not in f and not _STDLIB.search(f)]
    own = [n for n in not_torch if "-packages/" not in files[n]]
    depth = (own or not_torch or [len(frames) - 1])[-1]
    inner = frames[depth + 1 :]
    collective = next((f[2] for f in inner if f[0].endswith("/distributed_c10d.py")), None)
    plumbing = ("wrapper", "_wrapped_call_impl", "_call_impl", "decorate_context")
    call = collective or next((f[2] for f in inner if f[2] not in plumbing), None)
    return f"{os.path.basename(files[depth])}:{frames[depth][1]}", call, collective is not None


def group_stacks(
    stacks: Mapping[int, Frames], hosts: Mapping[int, str], victims: Collection[int] = ()
) -> tuple[list[str], list[int]]:
    """One phrase for each place, the waiting ranks first; and the ranks that are not waiting."""
    groups: dict[tuple[str, str | None, bool] | None, list[int]] = {}
    for rank, frames in sorted(stacks.items()):
        groups.setdefault(place(frames) if frames else None, []).append(rank)
    # Where a rank timed out, the others at that line wait too; under NCCL it is no collective.
    waiting = {key for key, ranks in groups.items() if set(ranks) & set(victims)}
    elsewhere = groups.keys() - waiting
    if not waiting or any(not (key and key[2]) for key in elsewhere):
        waiting |= {key for key in elsewhere if key and key[2]}
    phrases, stragglers = [], []
    for key, ranks in sorted(groups.items(), key=lambda group: group[0] not in waiting):
        who, many = ranks_named(ranks), len(ranks) > 1
        if key not in waiting:
            stragglers += ranks
            who += f" on {compress_hosts(hosts[rank] for rank in ranks)}"
        if key is None:
            phrases.append(f"{who} gave no stack")
            continue
        verb = ("wait" if many else "waits") if key in waiting else ("are" if many else "is")
        phrases.append(f"{who} {verb}{f' in {key[1]}' if key[1] else ''} at {key[0]}")
    return phrases, stragglers
