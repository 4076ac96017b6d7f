"""Format the doctor's report as tables."""

from collections import Counter
from collections.abc import Sequence

from ddplaunch.base.ranges import compress_numbers
from ddplaunch.doctor.diagnosis import Record, gigabits
from ddplaunch.plan.network import is_routable


def render(report: Record) -> str:
    """Format the report with the verdict last, since people read the end of a log."""
    networks = [
        (each["interface"], each["address"], each["error"] or "works")
        for each in report["networks"]
    ]
    collectives = [
        (each["name"], _outcome(each["failures"]) if each["failures"] else "correct")
        for each in report["collectives"]
    ]
    problems = [
        f"{'problem' if each['fatal'] else 'warning'}: {each['text']} {each['fix']}"
        for each in report["problems"]
    ]
    if report["ok"]:
        problems.append("No problem found.")
    node_titles = ("node", "ranks", "GPUs", "versions", "interfaces", "/dev/shm", "memlock", "cwd")
    parts = [
        _table(node_titles, [_node(each) for each in report["nodes"]]),
        _table(("network", "lead's address", "test"), networks),
        _table(("neighbours", "latency", "bandwidth"), [_link(each) for each in report["links"]]),
        _table(("all ranks", f"{report['backend']} on {report['interface']}"), collectives),
        "\n".join(problems),
    ]
    return "\n\n".join(filter(None, parts))


def _node(node: Record) -> Sequence[str]:
    gpus = Counter(gpu["name"] or "unusable" for gpu in node["gpus"])
    cards = [card for card in node["interfaces"] if is_routable(card["addresses"][0])]
    return (
        node["host"],
        compress_numbers(node["ranks"]),
        ", ".join(f"{count} x {name}" for name, count in gpus.items()) or "none",
        ", ".join(f"{n} {node[n]}" for n in ("python", "torch", "cuda", "nccl") if node[n]),
        ", ".join(card["name"] + _speed(card["speed_mbps"]) for card in cards) or "none",
        _size(node["shm_free_bytes"], "none"),
        _size(node["memlock_bytes"], "unlimited"),
        node["working_directory"],
    )


def _link(link: Record) -> Sequence[str]:
    hosts = " - ".join(link["hosts"])
    if link["error"]:
        return hosts, _outcome([link]), _outcome([link])
    return hosts, f"{link['latency_s'] * 1e6:.0f} us", gigabits(link["bytes_per_s"])


def _outcome(failures: Sequence[Record]) -> str:
    return "not checked" if any(each.get("is_ours") for each in failures) else "failed"


def _speed(mbps: int) -> str:
    return f" {mbps / 1000:g}G" if mbps else ""


def _size(size: int | None, otherwise: str) -> str:
    if size is None:
        return otherwise
    return f"{size / 2**30:.0f} GiB" if size >= 2**30 else f"{size / 2**20:.3g} MiB"


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(titles, *rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in (titles, *rows))
    return "\n".join(lines) if rows else ""
