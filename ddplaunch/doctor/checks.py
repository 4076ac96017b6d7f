"""Run the checks in each rank of `ddplaunch doctor`. doctor/diagnosis.py judges the findings.

Ranks compare notes through the store, and every step has a bound, so a hang is a finding too.
"""

import contextlib
import json
import os
import platform
import re
import resource
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

import ddplaunch
from ddplaunch import schedulers
from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError
from ddplaunch.base.threads import in_background
from ddplaunch.detect.interfaces import read_interfaces
from ddplaunch.detect.machine import gpu_name, read_machine
from ddplaunch.doctor.diagnosis import FINDINGS_MARK, Record, ring_rounds
from ddplaunch.rank.api import devices, stores, world
from ddplaunch.rank.hooks import torch_private
from ddplaunch.rank.start import exit_record

_TIMEOUT_S = 30
_MARGIN_S = 5  # added to a timeout, so that torch's own comes first where it works
_IMPORT_S = 300  # for the slowest node to load torch
_SOURCE_LINE = re.compile(r"\[\S+:\d+\] ")  # Gloo starts its errors with one.
_LINK_FIELDS = ("error", "is_ours", "latency_s", "bytes_per_s")
_PINGS = 20
_SIZES = [2**power for power in (16, 18, 20, 22, 23, 23, 23)]  # in 4-byte elements
_LONG_ENOUGH_S = 0.5  # A slow link is not sent the larger sizes.
_ALL_REDUCE_SIZE = 2**18
_NETWORK_FILE_SYSTEM = r"nfs|lustre|gpfs|beegfs|ceph|weka|panfs|gluster|cifs"


class Checks:
    def __init__(self, prints: bool) -> None:
        self._world = world.current()
        self._config = self._world.config
        self._prints = prints or self._config.rank == 0
        self._timeout_s = self._config.recovery.timeout or _TIMEOUT_S
        self._timeout = timedelta(seconds=self._timeout_s)
        self._store = self._connect("notes")
        self._device = torch.device("cpu")  # The tensors that are sent live here.
        self._gpus_work = False
        self._findings: Record = {
            "backend": self._config.backend,
            "interface": self._config.interface,
            "networks": [
                {"interface": name, "address": address, "error": error, "failed_test": failed}
                for name, address, error, failed in self._config.networks
            ],
            **{
                part: []
                for part in ("ranks", "links", "collectives", "silent_ranks", "features_off")
            },
        }

    def run(self, folder: str) -> bool:
        """Run all checks, and return False if some rank may be stuck.

        The findings are also printed early, in case a rank crashes.
        """
        self._describe(folder)
        self._print(final=False)
        passed = not self._findings["silent_ranks"] and self._test_links() and self._test_world()
        if passed:
            self._findings["features_off"] = torch_private.features_off(self._device.type == "cuda")
        self._print(final=True)
        self._gather("printed", None)
        return passed

    def _print(self, final: bool) -> None:
        if self._prints:
            sys.stdout.write(f"{FINDINGS_MARK}{json.dumps(self._findings | {'final': final})}\n")

    def _connect(self, name: str) -> dist.Store:
        """Open a new connection to the store, since a call that hangs blocks its connection."""
        return dist.PrefixStore(f"{self._world.prefix}/{name}", stores.connect_store(self._config))

    def _attempt(self, work: Callable[..., Record | None], *arguments: object) -> Record:
        """Run `work` with a time limit, and return its result or its error.

        `waiting` marks an error that was caused by another rank.
        """

        def on_our_device() -> Record | None:
            devices.select(self._device)  # Each thread has its own current device.
            return work(*arguments)

        running = in_background(on_our_device)
        if not futures.wait([running], self._timeout_s + _MARGIN_S).done:
            return {"error": f"it hung for over {self._timeout_s:g} s"}
        if error := running.exception():
            first_line = str(error).strip().partition("\n")[0].rstrip(". ")
            text = _SOURCE_LINE.sub("", first_line) or type(error).__name__
            if isinstance(error, exit_record.MISTAKES):  # No GPU or network causes these.
                return {"error": f"{type(error).__name__}: {text}", "is_ours": True}
            return {"error": text, "waiting": exit_record.describe(error).kind == "communication"}
        return {"error": None, **(running.result() or {})}

    def _gather(self, name: str, mine: Any, patience_s: float = 0) -> dict[int, Any]:
        """Exchange a value among the ranks that answer, and return all values by rank.

        Rank 0 collects them, so that the number of requests stays linear.
        """
        patience_s = patience_s or self._timeout_s + 2 * _MARGIN_S
        store, silent = self._store, self._findings["silent_ranks"]

        def exchange() -> bytes:
            store.set(f"{name}/{self._config.rank}", json.dumps(mine))
            if self._config.rank == 0:
                deadline, values = time.monotonic() + patience_s, []
                for rank in sorted(set(range(self._config.world_size)) - set(silent)):
                    while (
                        not (came := store.check([f"{name}/{rank}"]))
                        and time.monotonic() < deadline
                    ):
                        time.sleep(0.02)
                    if came:
                        values.append((rank, json.loads(store.get(f"{name}/{rank}"))))
                store.set(name, json.dumps(values))
            return store.get(name)

        store.set_timeout(timedelta(seconds=4 * patience_s))
        try:
            values = dict(json.loads(in_background(exchange).result(3 * patience_s)))
        except futures.TimeoutError:
            raise LaunchError(
                f"rank 0, or the store at {self._config.master_addr}, stopped answering. "
                "Check that node's system log, and leave it out with --exclude."
            ) from None
        silent[:] = sorted(set(range(self._config.world_size)) - values.keys())
        return values

    def _describe(self, folder: str) -> None:
        config, token_file = self._config, None
        facts: Record = {"rank": config.rank, "node_rank": config.node_rank, "gpu": None}
        with contextlib.ExitStack() as cleanup:
            if config.rank == 0:
                with ignoring(OSError):
                    made = tempfile.NamedTemporaryFile(prefix=".ddplaunch-", dir=folder)  # noqa: SIM115
                    token_file = cleanup.enter_context(made).name
            place = (folder, token_file) if config.rank == 0 else None
            folder, token_file = self._gather("folder", place, _IMPORT_S)[0]
            facts["host"] = read_machine(os.environ, schedulers.detect(os.environ).grant()).host
            if config.local_rank == 0:
                facts["node"] = read_health(folder, token_file) | _versions()
                facts["node"]["interface"] = config.interface
            if config.gpu is not None:
                tried = self._attempt(_try_gpu, torch.device("cuda", config.gpu))
                facts["gpu"] = {"id": gpu_name(os.environ, config.gpu), "name": None, **tried}
            ranks = list(self._gather("facts", facts).values())
        self._findings |= {"folder": folder, "ranks": ranks}
        self._gpus_work = not any(each["gpu"] and each["gpu"]["error"] for each in ranks)
        if "nccl" in config.backend and not self._gpus_work:
            self._findings["backend"] = "gloo"  # The network can still be tested.
        elif "nccl" in config.backend and not config.no_nccl:
            self._device = self._world.device

    def _test_links(self) -> bool:
        firsts = [each for each in self._findings["ranks"] if "node" in each]
        links = self._findings["links"]
        for number, pairs in enumerate(ring_rounds(firsts)):
            result = None
            for pair in pairs:
                if self._config.rank in (ends := [end["rank"] for end in pair]):
                    store, side = self._connect(f"link/{ends}"), ends.index(self._config.rank)
                    result = self._attempt(_measure_link, store, side, self._device, self._timeout)
            results = self._gather(f"links/{number}", result)
            if self._findings["silent_ranks"]:
                return False
            for pair in pairs:
                first, second = (results[end["rank"]] for end in pair)
                worse = second if second["error"] and not second.get("waiting") else first
                worse = first if first.get("is_ours") else worse
                figures = {name: worse.get(name) for name in _LINK_FIELDS}
                links.append({"hosts": [end["host"] for end in pair], **figures})
        places = {each["host"]: each["node_rank"] for each in firsts}
        links.sort(key=lambda link: places[link["hosts"][0]])
        return not any(link["error"] for link in links)

    def _test_world(self) -> bool:
        rank, size = self._config.rank, self._config.world_size
        return self._test_step("group start", self._start_group) and all(
            self._test_step(name, test, rank, size, self._device)
            for name, test in _COLLECTIVES.items()
        )

    def _test_step(self, name: str, work: Callable[..., None], *arguments: object) -> bool:
        results = self._gather(name, self._attempt(work, *arguments))
        if self._findings["silent_ranks"]:
            return False
        failures = [{"rank": rank, **each} for rank, each in results.items() if each["error"]]
        self._findings["collectives"].append({"name": name, "failures": failures})
        return not failures

    def _start_group(self) -> None:
        device = None if self._gpus_work else "cpu"
        ddplaunch.init(self._findings["backend"], self._timeout, device)


def read_health(folder: str, token_file: str | None) -> dict[str, Any]:
    """Read this node's facts. Rank 0 has just made `token_file` in `folder`, if it could."""
    shm_bytes = None
    with ignoring(OSError):
        shm_bytes = shutil.disk_usage("/dev/shm").free
    memlock_bytes, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    sight = "present" if os.path.isdir(folder) else "missing"
    if token_file and sight == "present":
        sight = "shared" if os.path.exists(token_file) else "separate"
    return {
        "python": platform.python_version(),
        "interfaces": [each._asdict() for each in read_interfaces() if each.running],
        "shm_free_bytes": shm_bytes,
        "memlock_bytes": None if memlock_bytes == resource.RLIM_INFINITY else memlock_bytes,
        "working_directory": sight,
        "shared_triton_cache": _shared_triton_cache(),
    }


def _shared_triton_cache() -> str | None:
    """Return Triton's cache folder if it is on a network file system, where ranks race for it."""
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    folder = Path(os.environ.get("TRITON_CACHE_DIR") or f"{home}/.triton/cache").resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    # The last of the longest is the one that lies on top.
    kinds = [each.fstype for each in sorted(mounts, key=lambda each: len(each.mountpoint))]
    return str(folder) if kinds and re.search(_NETWORK_FILE_SYSTEM, kinds[-1]) else None


def _try_gpu(device: torch.device) -> Record:
    torch.ones(1024, device=device).sum().item()
    return {"name": torch.cuda.get_device_name(device)}


def _versions() -> Record:
    has_nccl = torch.backends.cuda.is_built() and dist.is_nccl_available()
    return {
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda or torch.version.hip,
        "nccl": ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else None,
    }


def _require(tensor: torch.Tensor, expected: torch.Tensor | int) -> None:
    if not bool((tensor == expected).all()):
        raise RuntimeError("a wrong value arrived")  # This text is the whole finding.


def _pair(store: dist.Store, side: int, device: torch.device, timeout: timedelta) -> Any:
    if device.type == "cpu":
        return dist.ProcessGroupGloo(store, side, 2, timeout)
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = timeout
    takes_device = nccl is getattr(dist, "ProcessGroupNCCL2", None)
    return nccl(store, side, 2, options, device) if takes_device else nccl(store, side, 2, options)


def _measure_link(
    store: dist.Store, side: int, device: torch.device, timeout: timedelta
) -> dict[str, float]:
    """Measure the latency and bandwidth between two ranks. Side 0 sends and side 1 echoes.

    They have a group of their own, so that a broken link spoils no other test.
    """
    group = _pair(store, side, device, timeout)

    def move(tensor: torch.Tensor, sender: int) -> None:
        (group.send if side == sender else group.recv)([tensor], 1 - side, 0).wait()
        tensor[0].item()  # This blocks until the data has arrived, which NCCL's wait does not.

    def round_trip_s(size: int) -> float:
        expected = torch.arange(1, size + 1, dtype=torch.int32, device=device)
        out = torch.zeros_like(expected) if side else expected.clone()
        back = torch.zeros_like(expected)
        move(torch.zeros(1, device=device), sender=1)  # Side 1 says that its buffers are ready.
        started = time.perf_counter()
        move(out, sender=0)
        move(out if side else back, sender=1)
        elapsed_s = time.perf_counter() - started
        _require(out if side else back, expected)
        return elapsed_s

    latency_s = statistics.median(round_trip_s(1) for _ in range(_PINGS)) / 2
    rates = []
    for size in _SIZES:
        elapsed_s = torch.tensor([round_trip_s(size)], device=device)
        move(elapsed_s, sender=0)  # Both sides must stop at the same size.
        rates.append(2 * 4 * size / elapsed_s.item())
        if elapsed_s.item() > _LONG_ENOUGH_S:
            break
    # Gloo resets a link that it closes, which loses the data in transit.
    stores.meet(store, "done", 2)
    return {"latency_s": latency_s, "bytes_per_s": max(rates)}


def _all_reduce(rank: int, size: int, device: torch.device) -> None:
    values = torch.full([_ALL_REDUCE_SIZE], rank + 1, dtype=torch.int32, device=device)
    dist.all_reduce(values)
    _require(values, size * (size + 1) // 2)


def _scatter(rank: int, size: int, device: torch.device) -> None:
    mine = torch.zeros(1, device=device)
    parts = list(torch.arange(1.0, size + 1, device=device).split(1)) if rank == 0 else None
    dist.scatter(mine, parts, src=0)
    _require(mine, rank + 1)


def _send_recv(rank: int, size: int, device: torch.device) -> None:
    """Pass each rank's number to the next. Even ranks send first, so that not all wait at once."""
    mine, theirs = torch.tensor([rank + 1], device=device), torch.tensor([0], device=device)
    if size > 1:
        if rank % 2 == 0:
            dist.send(mine, (rank + 1) % size)
        dist.recv(theirs, (rank - 1) % size)
        if rank % 2 == 1:
            dist.send(mine, (rank + 1) % size)
        _require(theirs, (rank - 1) % size + 1)


_COLLECTIVES: dict[str, Callable[[int, int, torch.device], None]] = {
    "all-reduce": _all_reduce,
    "scatter": _scatter,
    "send/recv": _send_recv,
}


def main() -> None:
    folder, *flags = sys.argv[1:]
    # Otherwise NCCL would abort this process before it has reported a hang.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    if not Checks(prints="--every-rank" in flags).run(folder):
        os._exit(1)  # Teardown would wait for what is stuck. The agents end the other ranks.


if __name__ == "__main__":
    main()
