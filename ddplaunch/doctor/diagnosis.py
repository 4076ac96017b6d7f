"""Decide what is wrong with an allocation, from what the doctor's ranks recorded."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from ddplaunch.base.ranges import compress_hosts, ranks_named
from ddplaunch.detect.torch_facts import GPU_FAULT, GPU_MISSING, NEWEST_TESTED

T = TypeVar("T")
Record = dict[str, Any]

FINDINGS_MARK = "ddplaunch-findings:"  # the start of the line that holds the ranks' findings
_SMALL_BYTES = 1 << 30
_SLOWER_THAN_BEST, _SLOWER_THAN_CARD = 4, 100
_EXCLUDE = "leave it out with --exclude"


class Problem(NamedTuple):
    kind: str
    hosts: Sequence[str]
    text: str
    fix: str
    fatal: bool = True  # False for a warning


def ring_rounds(nodes: Sequence[T]) -> list[list[tuple[T, T]]]:
    """Pair each node with the next, in rounds in which no node is in two pairs."""
    pairs = list(itertools.pairwise(nodes))
    closing = [(nodes[-1], nodes[0])] if len(nodes) > 2 else []
    return [each for each in (pairs[::2], pairs[1::2], closing) if each]


def nodes_of(findings: Record) -> list[Record]:
    nodes: dict[int, Record] = {}
    for rank in findings.get("ranks", ()):
        node = nodes.setdefault(rank["node_rank"], {"host": rank["host"], "ranks": [], "gpus": []})
        node["ranks"].append(rank["rank"])
        node["gpus"] += [rank["gpu"]] if rank["gpu"] else []
        node |= rank.get("node", {})
    return [node for _, node in sorted(nodes.items()) if "python" in node]


def diagnose(findings: Record, one_command: bool) -> list[Problem]:
    nodes = nodes_of(findings)
    hosts = {rank["rank"]: rank["host"] for rank in findings["ranks"]}
    return [
        *_our_errors(findings, nodes),
        *_torch_release(findings["features_off"], nodes),
        *_gpus(nodes),
        *_resources(nodes, findings["folder"], one_command),
        *_differences(nodes),
        *_networks(findings["networks"], nodes),
        *_links([link for link in findings["links"] if not link["is_ours"]], nodes),
        *_collectives(findings["collectives"], hosts),
        *_silent_ranks(findings["silent_ranks"], hosts),
    ]


def _problem_on(
    kind: str, hosts: Iterable[str], text: str, fix: str, fatal: bool = True
) -> list[Problem]:
    """Return one problem for all `hosts`, or no problem if there are no hosts."""
    names = sorted(set(hosts))
    return [Problem(kind, names, f"{compress_hosts(names)}: {text}", fix, fatal)] if names else []


def _our_errors(findings: Record, nodes: Sequence[Record]) -> Iterator[Problem]:
    """Report the checks that our own code could not make, which says nothing about the nodes."""
    results = [gpu for node in nodes for gpu in node["gpus"]] + findings["links"]
    results += [failure for step in findings["collectives"] for failure in step["failures"]]
    for error in sorted({each["error"] for each in results if each.get("is_ours")}):
        text = f"the doctor's own code failed, so not all was checked: {error}."
        yield Problem("doctor", [], text, "That is a bug in ddplaunch: please report it.", False)


def _torch_release(features_off: Sequence[str], nodes: Sequence[Record]) -> Iterator[Problem]:
    for node in nodes[:1]:
        fix = f"Upgrade ddplaunch, or use torch {NEWEST_TESTED[0]}.{NEWEST_TESTED[1]}."
        if tuple(map(int, re.findall(r"\d+", node["torch"])[:2])) > NEWEST_TESTED:
            text = f"torch {node['torch']} is newer than any that ddplaunch was tested with."
            yield Problem("torch", [], text, fix, fatal=False)
        for loss in features_off:
            yield Problem("torch", [], f"with torch {node['torch']}, {loss}.", fix, fatal=False)


def _gpus(nodes: Sequence[Record]) -> Iterator[Problem]:
    broken: dict[str, list[tuple[str, str]]] = {}
    for node in nodes:
        for gpu in node["gpus"]:
            if gpu["error"] and not gpu.get("is_ours"):
                broken.setdefault(gpu["error"], []).append((node["host"], gpu["id"]))
    for error, places in broken.items():
        if re.search(f"{GPU_FAULT}|{GPU_MISSING}", error):
            fix = f"Check the node with nvidia-smi, and {_EXCLUDE}."
        else:
            fix = "Install a build of torch that suits the driver, or run with --device cpu."
        text = f"torch cannot use GPU {', '.join(sorted({gpu for _, gpu in places}))}: {error}."
        yield from _problem_on("gpu", (host for host, _ in places), text, fix)


def _resources(nodes: Sequence[Record], folder: str, one_command: bool) -> Iterator[Problem]:
    def is_small(size: int | None) -> bool:
        return size is not None and size < _SMALL_BYTES

    def uses_rdma(node: Record) -> bool:
        return len(nodes) > 1 and node["gpus"] and any(i["infiniband"] for i in node["interfaces"])

    local = "Start from a folder on a file system that all nodes share."
    yield from _problem_on(
        "working directory",
        (node["host"] for node in nodes if node["working_directory"] == "missing"),
        f"{folder} does not exist there.",
        local,
        fatal=one_command,  # Plain hosts each have a command line of their own.
    )
    yield from _problem_on(
        "working directory",
        (node["host"] for node in nodes if node["working_directory"] == "separate"),
        f"{folder} is not the folder that rank 0 sees, so its checkpoints will not be found.",
        local,
        fatal=False,
    )
    yield from _problem_on(
        "shared memory",
        (node["host"] for node in nodes if is_small(node["shm_free_bytes"])),
        "/dev/shm has under 1 GiB free, and DataLoader workers and NCCL both need it.",
        "Clear it, or enlarge it (Docker: --shm-size).",
        fatal=False,
    )
    yield from _problem_on(
        "compile cache",
        (node["host"] for node in nodes if node["gpus"] and node["shared_triton_cache"]),
        "Triton's cache is on a network file system, where ranks that compile kernels can fail.",
        "Set TRITON_CACHE_DIR to a folder on the node's own disk.",
        fatal=False,
    )
    yield from _problem_on(
        "locked memory",
        (node["host"] for node in nodes if uses_rdma(node) and is_small(node["memlock_bytes"])),
        "under 1 GiB of memory may be locked, and NCCL locks its InfiniBand buffers.",
        "Submit with --propagate=NONE, or have the limit raised (ulimit -l unlimited).",
        fatal=False,
    )


def _card(node: Record) -> Record:
    """Return the interface that the node's ranks use."""
    return next((card for card in node["interfaces"] if card["name"] == node["interface"]), {})


def _differences(nodes: Sequence[Record]) -> Iterator[Problem]:
    same_environment = "Use the same Python environment on every node."
    for what, values, fix in (
        ("python", [node["python"] for node in nodes], same_environment),
        ("torch", [node["torch"] for node in nodes], same_environment),
        ("MTU", [_card(node).get("mtu") for node in nodes], "Have it set alike on all nodes."),
    ):
        for usual, _ in Counter(values).most_common(1):
            odd = {n["host"]: str(v) for n, v in zip(nodes, values, strict=True) if v != usual}
            text = f"{what} is {', '.join(sorted(set(odd.values())))}, but {usual} elsewhere."
            yield from _problem_on("difference", odd, text, fix, fatal=False)


def _networks(networks: Sequence[Record], nodes: Sequence[Record]) -> Iterator[Problem]:
    """Report the networks that failed a test. An untried one, such as a bridge, is no fault."""
    kinds = {
        card["addresses"][0]: (card["infiniband"], card["speed_mbps"])
        for node in nodes
        for card in node["interfaces"]
    }
    unknown = (False, 0)
    working = [kinds.get(each["address"], unknown) for each in networks if not each["error"]]
    for network in networks:
        if network["failed_test"]:
            is_loss = kinds.get(network["address"], unknown) > max(working, default=unknown)
            effect = ", so jobs fall back on a slower network" if is_loss else ""
            text = f"{network['interface']} failed its test{effect}: {network['error']}."
            fix = "Have the link repaired, or give a firewall's open ports with --port-range."
            yield Problem("network", [], text, fix, is_loss)


def _suspects(bad: Sequence[Record], links: Sequence[Record]) -> set[str]:
    """Return the hosts to blame: one whose links are all bad, or else both ends of a bad link."""
    cleared = {host for link in links if link not in bad for host in link["hosts"]}
    ends = [set(link["hosts"]) for link in bad]
    return {host for pair in ends for host in pair - cleared or pair}


def _links(links: Sequence[Record], nodes: Sequence[Record]) -> Iterator[Problem]:
    if broken := [link for link in links if link["error"]]:
        yield from _problem_on(
            "broken link",
            _suspects(broken, links),
            f"traffic between {' and '.join(broken[0]['hosts'])} failed: {broken[0]['error']}.",
            "Check that the MTU is the same everywhere and that the firewall lets the nodes reach "
            f"each other on all ports; if one node is at fault, {_EXCLUDE}.",
        )
    if not (working := [link for link in links if not link["error"]]):
        return
    best = max(link["bytes_per_s"] for link in working)
    stated = min(_card(node).get("speed_mbps", 0) for node in nodes) * 1e6 / 8
    floor = max(best / _SLOWER_THAN_BEST, stated / _SLOWER_THAN_CARD)
    if slow := [link for link in working if link["bytes_per_s"] < floor]:
        rate = gigabits(min(link["bytes_per_s"] for link in slow))
        usual = (
            f"others reach {gigabits(best)}"
            if best >= floor
            else f"the cards are rated {gigabits(stated)}"
        )
        yield from _problem_on(
            "slow link",
            _suspects(slow, working),
            f"traffic runs at {rate}, where {usual}.",
            f"Check its cable, its switch port and what else runs there, or {_EXCLUDE}.",
        )


def gigabits(bytes_per_s: float) -> str:
    return f"{float(f'{bytes_per_s * 8 / 1e9:.3g}'):g} Gb/s"


def _collectives(steps: Sequence[Record], hosts: dict[int, str]) -> Iterator[Problem]:
    for step in steps:
        failures = step["failures"]
        if any(each.get("is_ours") for each in failures):
            continue
        if causes := [each for each in failures if not each.get("waiting")] or failures:
            ranks = [each["rank"] for each in causes]
            yield from _problem_on(
                "collective",
                (hosts[rank] for rank in ranks),
                f"{step['name']} failed on {ranks_named(ranks)}: {causes[0]['error']}.",
                f"Add --debug for the backend's log; if one node is at fault, {_EXCLUDE}.",
            )


def _silent_ranks(ranks: Sequence[int], hosts: dict[int, str]) -> Iterator[Problem]:
    if ranks:
        names = sorted({hosts[rank] for rank in ranks if rank in hosts})
        where = f" on {compress_hosts(names)}" if names else ""
        text = f"{ranks_named(ranks)}{where} stopped answering."
        fix = f"Check that node's system log, and that its MTU suits its switch; or {_EXCLUDE}."
        yield Problem("silent rank", names, text, fix)
