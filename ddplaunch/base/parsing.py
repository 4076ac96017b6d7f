"""Turn typed text into values. A parser's ValueError says what it expected."""

import re
import shlex
import signal
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from ddplaunch.base.errors import UsageError
from ddplaunch.base.ranges import expand_hosts

T = TypeVar("T")

_DURATION_UNITS_S = {"": 1, "s": 1, "m": 60, "h": 3600}
_STREAMS = {"0": (), "1": (1,), "2": (2,), "3": (1, 2)}


class Endpoint(NamedTuple):
    host: str
    port: int | None


def checked(source: str, text: str, parse: Callable[[str], T]) -> T:
    """Parse `text`, which came from the flag or variable `source`."""
    try:
        return parse(text.strip())
    except ValueError as expected:
        shown = text if len(text) <= 60 else text[:57] + "..."
        fix = "Use" if source.startswith("-") else "Unset it, or use"
        raise UsageError(f"{source}={shown!r} is not valid. {fix} {expected}.") from None


def variable(env: Mapping[str, str], name: str, parse: Callable[[str], T]) -> T | None:
    """Parse an environment variable, or return None if it is not set."""
    return checked(name, env[name], parse) if name in env else None


def whole(low: int, high: int = 10**9) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if re.fullmatch(r"[-+]?[0-9]{1,18}", text) and low <= int(text) <= high:
            return int(text)
        raise ValueError(f"a whole number from {low}" + (f" to {high}" if high < 10**9 else ""))

    return parse


index, count, port = whole(0), whole(1), whole(1, 65535)


def one_of(*choices: str, advice: str = "") -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(" or ".join(choices) + advice)
        return text.lower()

    return parse


def switch(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("1 or 0")
    return text.lower() in ("1", "true", "yes", "on")


def nonempty(text: str) -> str:
    if not text:
        raise ValueError("a value that is not empty")
    return text


def host(text: str) -> str:
    if not re.fullmatch(r"[\w.-]+|\[?[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*\]?", text):
        raise ValueError("one host name or address, with no port")
    return text.strip("[]")


def ssh_hosts(text: str) -> tuple[str, ...]:
    hosts = []
    for item in re.findall(r"(?:\[[^]]*\]|[^,\s])+", text):
        user, at, names = item.rpartition("@")
        hosts += [user + at + name for name in (expand_hosts(names) if "[" in names else [names])]
    are_names = all(re.fullmatch(r"(\w[\w.@-]*@)?[\w:][\w.:%-]*", host) for host in hosts)
    if not hosts or not are_names or len(set(hosts)) < len(hosts):
        raise ValueError("hosts as ssh takes them, each once, such as a,me@b,gpu[08-11]")
    return tuple(hosts)


def seconds(text: str) -> float:
    match = re.fullmatch(r"([0-9]{1,7}(?:\.[0-9]*)?|\.[0-9]+) ?([smh]?)", text)
    if not match or float(match[1]) == 0:
        raise ValueError("a number of seconds above 0, such as 90, 10m or 2h")
    return float(match[1]) * _DURATION_UNITS_S[match[2]]


def seconds_or_zero(text: str) -> float:
    return 0 if text == "0" else seconds(text)


def port_or_any(text: str) -> int | None:
    return None if text == "0" else port(text)


def numbers(text: str) -> str:
    if re.fullmatch(r"[0-9]{1,9}([-,][0-9]{1,9})*", text):
        return text
    raise ValueError("numbers such as 0-3,7")


def words(text: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(text))
    except ValueError:
        raise ValueError("words as a shell splits them, with every quote closed") from None


def several(parse: Callable[[str], T]) -> Callable[[str], tuple[T, ...]]:
    """Return a parser for a list of values that are separated by commas."""
    return lambda text: tuple(parse(part.strip()) for part in text.split(","))


def process_count(text: str) -> int | str:
    if text.lower() in ("gpu", "cpu", "auto"):
        return text.lower()
    try:
        return whole(1, 4096)(text)
    except ValueError as expected:
        raise ValueError(f"gpu, cpu, auto or {expected}") from None


def node_count(text: str) -> range:
    bounds = re.fullmatch(r"\+?([0-9]{1,9})(?: ?: ?([0-9]{1,9}))?", text)
    if not bounds or not 1 <= int(bounds[1]) <= int(bounds[2] or bounds[1]):
        raise ValueError("a whole number from 1, or MIN:MAX such as 2:4")
    return range(int(bounds[1]), int(bounds[2] or bounds[1]) + 1)


def preload(text: str) -> tuple[str, ...]:
    names = tuple(name.strip() for name in text.split(","))
    are_modules = all(part.isidentifier() for name in names for part in name.split("."))
    if not are_modules or (names[1:] and {"auto", "none"} & set(names)):
        raise ValueError("auto, none, or modules such as transformers,datasets")
    return names


def warning_signals(text: str) -> tuple[int, ...]:
    if text.lower() == "none":
        return ()
    names = several(one_of("usr1", "usr2", advice=", both, or none"))(
        text.lower().replace("sig", "")
    )
    return tuple(signal.Signals[f"SIG{name.upper()}"] for name in names)


def device(text: str) -> int | None:
    """Parse a device into a GPU's index, or None for the CPU."""
    match = re.fullmatch(r"cpu|(?:cuda:)?([0-9]{1,4})", text.lower())
    if not match:
        raise ValueError("a GPU index or cpu for each local rank, such as 0,0,1,cpu")
    return int(match[1]) if match[1] else None


def port_range(text: str) -> range:
    match = re.fullmatch(r"([0-9]{1,5}) ?[-:] ?([0-9]{1,5})", text)
    if not match or not 1 <= int(match[1]) < int(match[2]) <= 65535:
        raise ValueError("LO-HI with at least two ports, such as 50000-50100")
    return range(int(match[1]), int(match[2]) + 1)


def endpoint(text: str) -> Endpoint:
    match = re.fullmatch(r"(\[[^\]]+\]|[^:]+)(?::([0-9]+))?", text)
    if not match:
        raise ValueError("HOST or HOST:PORT, with an IPv6 address in brackets")
    # Port 0 is torchrun's way to say "any".
    return Endpoint(host(match[1]), whole(0, 65535)(match[2] or "0") or None)


def streams(text: str) -> dict[int | None, tuple[int, ...]]:
    """Parse torchrun's `3` or `0:1,1:2` into descriptors by local rank, or None for all."""
    if not re.fullmatch(r"[0-3]|[0-9]+:[0-3](,[0-9]+:[0-3])*", text):
        raise ValueError("0, 1 (stdout), 2 (stderr) or 3 (both), or pairs such as 0:3,1:2")
    pairs = (part.rpartition(":") for part in text.split(","))
    return {int(rank) if rank else None: _STREAMS[code] for rank, _, code in pairs}


class RendezvousSettings(NamedTuple):
    timeout_s: float | None
    last_call_s: float | None
    others: list[str]


def rendezvous_settings(text: str) -> RendezvousSettings:
    """Parse torchrun's --rdzv-conf, of which only the timeouts have a meaning here."""
    parts = (part.partition("=") for part in re.split("[,;]", text))
    values = {key.strip(): value.strip() for key, _, value in parts if key.strip()}
    keys = values.keys() & {"timeout", "join_timeout", "read_timeout"}
    timeouts = [seconds_or_zero(values.pop(key)) for key in keys]
    last_call = values.pop("last_call_timeout", None)
    last_call_s = seconds_or_zero(last_call) if last_call else None
    return RendezvousSettings(max(timeouts, default=0) or None, last_call_s, list(values))
