"""This module samples, from outside, the CPU time and the memory of a node's ranks.

Memory is PSS, in which a shared page counts once among the processes that share it. That is slow
to read, so it is read only as a budget allows. In between, the resident size shows what changes.
"""

import asyncio
import os
import re
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ddplaunch.agent.gpu_use import GpuSampler
from ddplaunch.agent.time_account import TimeAccount
from ddplaunch.base.debug import ignoring
from ddplaunch.base.processes import live_descendants
from ddplaunch.base.threads import in_thread
from ddplaunch.report.usage import NodeUse, RankUse

_SAMPLE_S, _REPORT_S, _EARLY_S = 1, 10, 30
# Each kind of look may take this share of a core, beyond what it has at the start.
_QUICK_SHARE, _FULL_SHARE, _AT_START_S = 0.001, 0.0015, 0.2
_OURS = -1  # in place of a rank
_TICKS = os.sysconf("SC_CLK_TCK")


class _Process(NamedTuple):
    own_cpu_s: float
    reaped_cpu_s: float
    resident: int
    highest: int  # its resident size so far


def _text(pid: int, name: str) -> bytes:
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.read(1 << 14)


def _bytes_of(field: bytes, text: bytes) -> int:
    found = re.search(field + rb":\s*(\d+)", text)
    return int(found[1]) << 10 if found else 0


def _read(pid: int) -> _Process | None:
    with ignoring(OSError, ValueError):
        user, system, *reaped = map(int, _text(pid, "stat").rpartition(b")")[2].split()[11:15])
        status = _text(pid, "status")
        sizes = _bytes_of(b"VmRSS", status), _bytes_of(b"VmHWM", status)
        return _Process((user + system) / _TICKS, sum(reaped) / _TICKS, *sizes)
    return None


class _Tally:
    """What one rank has used so far."""

    def __init__(self) -> None:
        self.cpu_s = self.worker_cpu_s = 0.0
        self.peak_bytes = self.workers = self.pid = 0
        self.at_first_step: tuple[float, float, float] | None = None  # the time and both CPU times
        self.seen_at = 0.0

    def use(self, rank: int, host: str, started_at: float) -> RankUse:
        since, cpu_s, worker_cpu_s = self.at_first_step or (started_at, 0, 0)
        if self.seen_at < since + 2 * _SAMPLE_S:
            since, cpu_s, worker_cpu_s = started_at, 0, 0
        seconds = max(self.seen_at - since, 0.1)
        cores = round((self.cpu_s - cpu_s) / seconds, 2)
        worker_cores = round((self.worker_cpu_s - worker_cpu_s) / seconds, 2)
        return RankUse(
            rank, host, round(self.cpu_s, 2), self.peak_bytes, cores, self.workers, worker_cores
        )


class UseSampler:
    def __init__(self, attempt: int, host: str, account: TimeAccount, gpus: GpuSampler) -> None:
        self._attempt, self._host, self._account, self._gpus = attempt, host, account, gpus
        self._tallies: dict[int, _Tally] = {}
        self._owners: dict[int, int] = {}  # each process's rank
        self._shared: dict[int, int] = {}  # by how much its resident size overstates its share
        self._highest: dict[int, int] = {}
        self._quick_s = self._full_s = self._launcher_cpu_s = 0.0
        self._bytes_now = self._bytes_last = 0
        self._started_at = time.time()
        self._reported = self._started_at, 0.0  # when, and the ranks' CPU time by then

    async def run(
        self, pids: Callable[[], Mapping[int, int]], preloader: int, send: Callable[[NodeUse], None]
    ) -> None:
        """Sample until cancelled. `pids` gives the ranks that still run."""
        while True:
            await asyncio.sleep(_SAMPLE_S)
            now = time.time()
            age_s, is_training = now - self._started_at, self._account.times(now).first_step_at > 0
            if self._quick_s < _AT_START_S + _QUICK_SHARE * age_s:
                is_full = self._full_s < _AT_START_S + _FULL_SHARE * age_s
                ranks = pids()
                await in_thread(lambda: self._sample(ranks, preloader, is_full, is_training))  # noqa: B023
            if age_s < _EARLY_S or now > self._reported[0] + _REPORT_S:
                send(self.report())

    def _sample(
        self, ranks: Mapping[int, int], preloader: int, is_full: bool, is_training: bool
    ) -> None:
        began = time.thread_time()
        if is_full:
            self._find_shares(ranks, preloader)
        self._full_s, began = self._full_s + time.thread_time() - began, time.thread_time()
        found = {pid: process for pid in self._owners if (process := _read(pid))}
        sizes = {pid: self._size(pid, process) for pid, process in found.items()}
        for rank, pid in ranks.items():
            if pid not in found:
                continue
            own = [each for each in found if self._owners[each] == rank]
            tally = self._tallies.setdefault(rank, _Tally())
            cpu_s = sum(found[each].own_cpu_s + found[each].reaped_cpu_s for each in own)
            tally.cpu_s, tally.seen_at, tally.pid = max(tally.cpu_s, cpu_s), time.time(), pid
            tally.worker_cpu_s = max(tally.worker_cpu_s, cpu_s - found[pid].own_cpu_s)
            tally.peak_bytes = max(tally.peak_bytes, sum(sizes[each] for each in own))
            tally.workers = max(tally.workers, len(own) - 1)
            if is_training and not tally.at_first_step:
                tally.at_first_step = tally.seen_at, tally.cpu_s, tally.worker_cpu_s
        ours = sum(each.own_cpu_s for pid, each in found.items() if self._owners[pid] == _OURS)
        self._launcher_cpu_s, self._bytes_last = (
            max(self._launcher_cpu_s, ours),
            sum(sizes.values()),
        )
        self._bytes_now = max(self._bytes_now, self._bytes_last)
        self._gpus.sample(is_training)
        self._quick_s += time.thread_time() - began

    def _find_shares(self, ranks: Mapping[int, int], preloader: int) -> None:
        owners = {os.getpid(): _OURS, preloader: _OURS} | {pid: n for n, pid in ranks.items()}
        for process in live_descendants(preloader):  # Parents come first.
            owners.setdefault(process.pid, owners.get(process.parent, _OURS))
        for pid in owners:
            with ignoring(OSError):
                text = _text(pid, "smaps_rollup")
                self._shared[pid] = _bytes_of(b"Rss", text) - _bytes_of(b"Pss", text)
        self._owners = owners
        for table in (self._shared, self._highest):
            for pid in (
                table.keys() - owners.keys() - {t.pid for t in self._tallies.copy().values()}
            ):
                del table[pid]

    def _size(self, pid: int, process: _Process) -> int:
        """Return the process's share of memory, at its highest since the last look."""
        has_risen = process.highest > self._highest.get(
            pid, 0 if self._owners[pid] != _OURS else 1 << 62
        )
        self._highest[pid] = process.highest
        return max(
            (process.highest if has_risen else process.resident) - self._shared.get(pid, 0), 0
        )

    def rank_ended(self, rank: int, cpu_s: float, highest: int) -> None:
        """Take the kernel's last figures, which include what came after the last sample."""
        tally = self._tallies.setdefault(rank, _Tally())
        peak = max(tally.peak_bytes, highest - self._shared.get(tally.pid, 0))
        self._bytes_last += peak - tally.peak_bytes
        self._bytes_now = max(self._bytes_now, self._bytes_last)
        tally.cpu_s, tally.peak_bytes, tally.seen_at = max(tally.cpu_s, cpu_s), peak, time.time()

    def report(self) -> NodeUse:
        tallies, now = self._tallies.copy(), time.time()
        ranks = [each.use(rank, self._host, self._started_at) for rank, each in tallies.items()]
        (then, cpu_then_s), cpu_s = self._reported, sum(each.cpu_s for each in ranks)
        self._reported, most, self._bytes_now = (now, cpu_s), self._bytes_now or self._bytes_last, 0
        return NodeUse(
            attempt=self._attempt,
            times=self._account.times(now),
            ranks=ranks,
            gpus=self._gpus.uses(),
            launcher_cpu_s=self._launcher_cpu_s,
            bytes_now=most,
            cores_now=(cpu_s - cpu_then_s) / max(now - then, _SAMPLE_S),
            utilisation_now=self._gpus.utilisation_now,
        )
