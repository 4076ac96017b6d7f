"""Convert values as people type them to the form that sbatch takes.

Each function raises ValueError with the rest of a sentence that starts with the value.
"""

import os
import re

from ddplaunch.base.errors import UsageError

MAX_TASKS = 1_000_000
_NUMBER = r"[0-9]{1,15}(?:\.[0-9]{1,15})?"
_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_SPAN = rf"({_NUMBER})\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"
_MEMORY_UNITS = "KMGT"


def seconds(text: str) -> int:
    """Return the length of a time limit. As in Slurm, 0 means that there is none."""
    text = text.lower()
    if text in ("unlimited", "infinite"):
        return 0
    if re.fullmatch("[0-9]{1,9}", text):
        return int(text) * 60
    if match := re.fullmatch("([0-9]{1,9}):([0-5][0-9])", text):
        first, second = map(int, match.groups())
        raise ValueError(
            f"is ambiguous. Write {_clock(first * 3600 + second * 60)} for hours and minutes, "
            f"or {_clock(first * 60 + second)} for minutes and seconds."
        )
    sixty = ":([0-5]?[0-9])"
    with_days = re.fullmatch(f"([0-9]{{1,9}})-([0-9]{{1,9}})(?:{sixty}(?:{sixty})?)?", text)
    if match := with_days or re.fullmatch("()([0-9]{1,9}):([0-9]{1,9}):([0-9]{1,9})", text):
        parts = zip(match.groups(), _UNIT_SECONDS.values(), strict=True)
        return sum(int(amount or 0) * unit for amount, unit in parts)
    if re.fullmatch(f"(?:{_SPAN})+", text):
        total = sum(float(n) * _UNIT_SECONDS[unit[0]] for n, unit in re.findall(_SPAN, text))
        if total >= 1:  # Less would come out as 0, which lifts the limit.
            return round(total)
    raise ValueError("is not a time. Write it like 12:00:00, 2-00:00:00, 90m, 1h30m or 2d.")


def _clock(total_s: int) -> str:
    days, rest = divmod(total_s, 86400)
    clock = f"{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"
    return f"{days}-{clock}" if days else clock


def duration(text: str) -> str:
    total_s = seconds(text)
    return _clock(total_s) if total_s else "UNLIMITED"


def memory(text: str) -> str:
    """Write an amount as a whole number of the largest unit that fits, rounded up to 1M."""
    match = re.fullmatch(rf"({_NUMBER})\s*(?:([{_MEMORY_UNITS}])(?:I?B)?)?", text.upper())
    if not match:
        raise ValueError("is not an amount of memory. Write it like 512M, 1.5G or 64GB.")
    if not match[2] and "." in match[1]:
        raise ValueError(f"has no unit. Write {text}G for gigabytes.")
    kilobytes = float(match[1]) * 1024 ** _MEMORY_UNITS.index(match[2] or "M")
    amount, unit = int(-(-kilobytes // 1024)), 1
    while amount and amount % 1024 == 0 and unit < len(_MEMORY_UNITS) - 1:
        amount, unit = amount // 1024, unit + 1
    return f"{amount}{_MEMORY_UNITS[unit]}" if amount else "0"


def size_bytes(text: str) -> int:
    whole = memory(text)
    return 0 if whole == "0" else int(whole[:-1]) << 10 * (1 + _MEMORY_UNITS.index(whole[-1]))


def count(text: str) -> str:
    if not (match := re.fullmatch("0*([1-9][0-9]{0,8})", text)):
        raise ValueError("is not a count. Write a whole number from 1.")
    return match[1]


def nodes(text: str) -> str:
    """Check a count of nodes, or sbatch's range of counts."""
    counts = [count(part) for part in text.split("-", 1)]
    if int(counts[0]) > int(counts[-1]):
        raise ValueError(f"runs backwards. Write {counts[1]}-{counts[0]}.")
    return "-".join(counts)


def gpus(text: str) -> str:
    """Check a count of GPUs, or a list of `type:count`."""
    if re.fullmatch("[0-9]{1,9}", text):
        return str(int(text))
    if not all(re.fullmatch(r"[\w.:+-]+:[0-9]+", part) for part in text.split(",")):
        raise ValueError("is not a number of GPUs. Write it like 4 or a100:4.")
    return text


def array(text: str) -> str:
    """Check task numbers and a bound on how many run at once. A sweep needs only the bound."""
    text = re.sub(r"\s*([,%-])\s*", r"\1", text)
    span = "[0-9]{1,9}(?:-[0-9]{1,9}(?::[0-9]{1,9})?)?"
    if not re.fullmatch(f"(?:{span}(?:,{span})*)?(?:%[0-9]{{1,9}})?", text):
        raise ValueError("is not a set of array tasks. Write it like 0-7, 1,3,5 or 0-99%4.")
    array_tasks(text)  # This is called for its error.
    return text


def array_tasks(text: str) -> list[str]:
    """Return the numbers in an `--array`, or in Slurm's own `[0-3,7%2]`."""
    spans = re.findall(
        "([0-9]{1,18})(?:-([0-9]{1,18})(?::([0-9]{1,18}))?)?", text.partition("%")[0]
    )
    ranges = [range(int(a), int(b or a) + 1, int(step or 1) or 1) for a, b, step in spans]
    if sum(len(each[: MAX_TASKS + 1]) for each in ranges) > MAX_TASKS:
        raise UsageError(f"{text[:60]} has over {MAX_TASKS:,} tasks. Name fewer.")
    return list(map(str, sorted({number for each in ranges for number in each})))


def path(text: str) -> str:
    """Expand a leading `~/`, which neither sbatch nor a quoted shell word does."""
    return os.path.expanduser(text) if text.startswith("~/") else text
