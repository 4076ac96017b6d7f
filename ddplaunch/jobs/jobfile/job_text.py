"""Read and change the `#SBATCH` lines of a job file, whoever wrote it."""

import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence

from ddplaunch.base.errors import UsageError
from ddplaunch.jobs.jobfile.directives import ALL_SHORT, KNOWN, WITH_VALUE, rivals_of, spell

_HEADER = re.compile(r"(?:[ \t\r]*(?:#.*)?\n)*")  # sbatch reads no further.


def options_in(words: Iterable[str]) -> dict[str, str]:
    """Return sbatch's options by their long names. A switch's value is empty.

    Slurm's record of a command line has no quotes, so a stray word belongs to the last value.
    """
    found, name, awaits_value = dict[str, str](), "", False
    for word in words:
        if awaits_value or not word.startswith("-"):
            if name in WITH_VALUE:
                found[name] = word if awaits_value else f"{found[name]} {word}"
            awaits_value = False
            continue
        if word.startswith("--"):
            name, attached, value = word[2:].partition("=")
            fits = [known for known in KNOWN if known.startswith(name)]
            name = fits[0] if len(fits) == 1 else name
        else:
            name, attached, value = ALL_SHORT.get(word[:2], word[:2]), word[2:], word[2:]
        found[name], awaits_value = value, name in WITH_VALUE and not attached
    return found


def _words(line: str) -> list[str]:
    try:
        return shlex.split(line[7:], comments=True) if line.startswith("#SBATCH") else []
    except ValueError:
        raise UsageError(f"`{line.strip()}` has an open quote. Close it.") from None


def _split(text: str) -> tuple[list[str], str]:
    end = _HEADER.match(text + "\n").end()  # type: ignore[union-attr]
    return (text + "\n")[:end].split("\n")[:-1], text[end:]


def found_in(text: str) -> dict[str, str]:
    """Return the options that sbatch will see in a job file, or in its first part."""
    found: dict[str, str] = {}
    for words in map(_words, _split(text)[0]):
        if words in (["hetjob"], ["packjob"]):
            break
        found |= options_in(words)
    return found


def with_options(text: str, new: Mapping[str, str], dropped: Collection[str] = ()) -> str:
    """Return a job file with `new` options in place of those that they contradict."""

    def spelled(options: Mapping[str, str]) -> list[str]:
        return [f"#SBATCH {spell(name, value or True)}" for name, value in options.items()]

    gone, (header, body) = {*new, *dropped, *rivals_of(new.keys())}, _split(text)
    parts = [n for n, line in enumerate(header) if _words(line) in (["hetjob"], ["packjob"])]
    directives = [n + 1 for n, line in enumerate(header) if _words(line)]
    end, lines = min(parts, default=max(directives, default=1)), []
    for line in header[:end]:
        options = options_in(_words(line))
        kept = {name: value for name, value in options.items() if name not in gone}
        lines += [line] if kept == options else spelled(kept)
    return "\n".join([*lines, *spelled(new), *header[end:], body])


def is_shell(text: str) -> bool:
    return bool(re.match(r"#!.*\b(ba|da|k|z)?sh\b", text))


def with_first_lines(text: str, lines: Sequence[str]) -> str:
    """Return a shell's job file in which these lines run first."""
    header, body = _split(text)
    return "\n".join([*header, *lines, body])
