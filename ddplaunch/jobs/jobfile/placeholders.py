"""Fill in {job}, {task}, {name} and swept keys in a script's arguments, for `--placeholders`.

A swept key is read from the arguments themselves, so a job file written by hand has them too.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence

from ddplaunch.base.errors import UsageError
from ddplaunch.detect.entry import Entry
from ddplaunch.schedulers.slurm.env import JobIdentity

OF_THE_JOB = ("job", "task", "name", "code", "first_job")
FIRST_JOB_VARIABLE = "DDPLAUNCH_FIRST_JOB"  # set in a resubmission
_KEY = r"-{0,2}[^\W\d][\w./@-]*"
# Hydra's ${...}, JSON and format specifications such as {loss:.2f} are none of ours.
_PLACEHOLDER = re.compile(rf"\{{(\{{{_KEY}\}})\}}|(?<!\$)\{{({_KEY})\}}")


def values_in(arguments: Sequence[str]) -> dict[str, str]:
    """Return the last value of each `--key VALUE`, `--key=VALUE` and `key=VALUE`."""
    flags, assignments = dict[str, str](), dict[str, str]()
    for word, following in zip(arguments, [*arguments[1:], None], strict=False):
        key, equals, value = word.partition("=")
        if not re.fullmatch(_KEY, key.lstrip("+")):
            continue
        if equals:
            (flags if key.startswith("-") else assignments)[key.lstrip("-+")] = value
        elif key.startswith("-") and following is not None and not re.match(r"-[^\d.]", following):
            flags[key.lstrip("-")] = following
    return assignments | flags


def names_in(arguments: Sequence[str]) -> set[str]:
    return {match[2] for word in arguments for match in _PLACEHOLDER.finditer(word) if match[2]}


def fill_in(arguments: Sequence[str], of_the_job: Callable[[str], str]) -> list[str]:
    """Fill in each placeholder from the other arguments, or by calling `of_the_job`."""
    values = {key.replace("-", "_"): value for key, value in values_in(arguments).items()}

    def fill(text: str, within: tuple[str, ...] = ()) -> str:
        return _PLACEHOLDER.sub(lambda match: match[1] or value_of(match[2], within), text)

    def value_of(name: str, within: tuple[str, ...]) -> str:
        if name in OF_THE_JOB:
            return of_the_job(name)
        key = name.lstrip("-").replace("-", "_")
        if key not in values or key in within:
            known = [*OF_THE_JOB, *(each for each in values if each not in (key, *within))]
            raise UsageError(
                f"--placeholders has no value for {{{name}}}. Use one of "
                f"{', '.join(f'{{{each}}}' for each in dict.fromkeys(known))}, "
                f"or write {{{{{name}}}}} to pass the braces on."
            )
        return fill(values[key], (*within, key))

    return [fill(word) for word in arguments]


def name_of(entry: Entry) -> str:
    """Name a run after its script, for when it is in no Slurm job."""
    return os.path.basename(entry.target.rstrip("/")).removesuffix(".py")


def of_slurm_job(env: Mapping[str, str]) -> dict[str, str]:
    """Return the values that a Slurm job gives. In an array, {job} is the array's id."""
    job = JobIdentity.of(env)
    known = {"job": job.job_id, "task": job.task, "name": job.name.replace(os.sep, "_")}
    known["first_job"] = env.get(FIRST_JOB_VARIABLE) or job.job_id
    return {name: value for name, value in known.items() if value}
