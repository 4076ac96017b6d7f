"""Define `ddplaunch.submit`."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ddplaunch.base import calls
from ddplaunch.base.errors import LaunchError, UsageError, unsaid
from ddplaunch.base.options import OPTIONS
from ddplaunch.jobs.api.job import Job
from ddplaunch.jobs.api.watcher import WATCHER
from ddplaunch.jobs.history import drafts, submission
from ddplaunch.jobs.jobfile import directives, settings, snapshot, sweep
from ddplaunch.jobs.jobfile.source import dashed, from_python
from ddplaunch.schedulers.slurm.commands import ControllerAway

_WHERE = "ddplaunch.submit"
_LONGEST_LABEL = 60

Fields = dict[str, Any]


def submit(
    target: "str | os.PathLike[str] | Callable[..., object]",
    /,
    *args: object,
    after: Job | str | int | Iterable[Job | str | int] = (),
    config: "str | os.PathLike[str] | None" = None,
    **keys: Any,
) -> Job:
    """Submit a script with its arguments, or a function to be called as `target(rank, *args)`.

    `keys` are those of a job's YAML file, or options of sbatch or of the launcher. The job starts
    once the jobs in `after` have succeeded.
    """
    fields, call, token = _fields(keys), "", unsaid.set(warnings := list[str]())
    try:
        waits_for = _await_success(after or (), fields["sbatch"])
        if callable(target):
            call = _store_call(target, args, fields)
        else:
            fields |= {"script": target} | ({"args": list(map(str, args))} if args else {})
        env, path = WATCHER.env, None if config is None else os.fspath(config)
        draft = drafts.from_layers(from_python(fields, _WHERE), path, True, False, env)
        draft = draft._replace(job=draft.job._replace(call=call, waits_for=waits_for))
        return Job._of(submission.send(draft, env)[0], warnings=warnings)
    except LaunchError as error:
        if call and not isinstance(error, ControllerAway):  # Otherwise the job may be queued.
            shutil.rmtree(call, ignore_errors=True)
        raise
    finally:
        unsaid.reset(token)


def _fields(keys: Mapping[str, Any]) -> Fields:
    """Put each key where a job's YAML file would have it."""
    fields = {dashed(key): value for key, value in keys.items()}
    for part, known in (("sbatch", directives.KNOWN), ("launch", OPTIONS)):
        if not isinstance(given := fields.get(part) or {}, Mapping):
            raise UsageError(f"{_WHERE}: {part} takes a mapping. Write {part}={{'key': 'value'}}.")
        own = [key for key in fields if key in known and key not in settings.KEYS]
        fields[part] = {dashed(k): v for k, v in given.items()} | {k: fields.pop(k) for k in own}
    return fields


def _await_success(after: Job | str | int | Iterable[Job | str | int], sbatch: Fields) -> list[str]:
    names = []
    for each in [after] if isinstance(after, Job | str | int) else after:
        job = each if isinstance(each, Job) else Job(each)
        (first, *_), has_ended = job._look()
        if has_ended and job.state == "completed":
            continue
        # Slurm takes a job that it has forgotten for one that has succeeded.
        queued = {row["ArrayJobID"] for row in WATCHER.index.rows_on(first.job.cluster)}
        if has_ended and first.job.job_id not in queued:
            raise LaunchError(
                f"nothing was submitted, since job {job.id} has ended ({job.state}) and can no "
                f"longer succeed. Run `ddplaunch resubmit {job.id}`, and wait for the new job."
            )
        if not first.job.cluster or (first.job.packed and job.id != first.job.job_id):
            raise UsageError(
                f"Slurm cannot wait for {job.id}, which is no job of its own. Name one that is."
            )
        names += [task.id for task in job.tasks] if "[" in job.id else [job.id]
    if names:
        conditions = [sbatch.get("dependency"), ":".join(["afterok", *names])]
        sbatch["dependency"] = ",".join(filter(None, conditions))
        sbatch.setdefault("kill-on-invalid-dep", "yes")
    return names


def _store_call(function: Callable[..., object], args: Sequence[object], fields: Fields) -> str:
    """Write the call into a new folder, and make `fields` describe the job that runs it."""
    tasks = _combinations(fields.get("sweep") or [])
    packed = calls.pack(function, args, tasks)
    working_folder = os.fspath(fields["sbatch"].get("chdir") or ".")
    try:
        folder = tempfile.mkdtemp(dir=snapshot.own_folder(working_folder, "calls"))
        calls.write(Path(folder), "call", packed)
    except OSError as error:
        raise LaunchError(
            f"cannot store the call in {os.path.abspath(working_folder)}: {error.strerror}. "
            "Submit from a folder that you can write to."
        ) from None
    # The ranks get the values from the pickle. These words are for `status`.
    labels = [{key: _label(value) for key, value in task.items()} for task in tasks]
    fields |= {"script": calls.RUNNER, "args": [folder], "sweep": labels or None}
    fields["launch"] = {"init": "always", **fields["launch"], "module": True}
    if "job-name" not in fields["sbatch"]:
        fields.setdefault("name", getattr(function, "__name__", "call").strip("<>"))
    return folder


def _combinations(given: Any) -> list[dict[str, object]]:
    """Expand a sweep as a job file's is, but keep its values as they are."""
    if isinstance(given, Mapping):
        if all(isinstance(v, Iterable) and not isinstance(v, str) for v in given.values()):
            every = itertools.islice(itertools.product(*given.values()), sweep.MAX_TASKS + 1)
            if tasks := [dict(zip(given, each, strict=True)) for each in every]:
                return tasks
    elif isinstance(given, Sequence) and all(each and isinstance(each, Mapping) for each in given):
        return list(map(dict, given))
    raise UsageError(f"{_WHERE}: this is no sweep. Write it like {{'lr': [0.1, 0.3]}}.")


def _label(value: object) -> str:
    return " ".join(str(value).replace("\0", "").split())[:_LONGEST_LABEL]
