"""Read the sweep that `--pack` is to run."""

import os
from collections.abc import Callable, Mapping

from ddplaunch import schedulers
from ddplaunch.base.errors import UsageError
from ddplaunch.base.options import Options
from ddplaunch.base.processes import OUTER_VARIABLE
from ddplaunch.cli.table import printable
from ddplaunch.detect.entry import Entry
from ddplaunch.jobs.history.recorder import Recorder
from ddplaunch.jobs.jobfile import placeholders, sweep
from ddplaunch.jobs.jobfile.log_paths import file_stem
from ddplaunch.jobs.jobfile.source import Node
from ddplaunch.plan.sweep import Sweep

_LONGEST_LABEL = 80


def read_sweep(
    entry: Entry,
    options: Options,
    env: Mapping[str, str],
    recorder: Recorder,
    of_the_job: Callable[[str], str],
) -> tuple[Sweep, list[str]]:
    """Return the sweep, and the flags that its agents need beside this command's."""
    startup, allocation = options.startup, schedulers.detect(env)
    flags = [Node("--sweep", text) for text in startup.sweep.split("\0") if text]
    listed = sweep.read_lines(startup.sweep_file) if startup.sweep_file else None
    if not (combinations := sweep.expand(listed, dict(map(sweep.read_flag, flags)))):
        raise UsageError("--pack has no tasks to run. Add a sweep, such as --sweep lr=0.1,0.3.")
    if not (tasks := sweep.chosen(combinations, startup.tasks)) and not allocation.job_id:
        raise UsageError(f"--tasks names none of the sweep's. Pick from 0-{len(combinations) - 1}.")

    def arguments_of(task: str) -> list[str]:
        words = [*entry.arguments, *sweep.arguments(combinations[int(task)])]
        if not startup.placeholders:
            return words
        return placeholders.fill_in(words, lambda n: task if n == "task" else of_the_job(n))

    values = sweep.values_of(combinations)
    recorder.note_tasks({task: values[task] for task in tasks})
    labels = {int(n): " ".join(map("=".join, values[n].items()))[:_LONGEST_LABEL] for n in tasks}
    folder = allocation.log_folder(options.logging.log_dir or "")
    folder = os.path.abspath(folder or f"{file_stem(of_the_job('name'))}-{recorder.name}")
    found = Sweep(
        name=recorder.name,
        folder=folder,
        arguments={int(task): arguments_of(task) for task in tasks},
        labels={task: printable(label) for task, label in labels.items()},
    )
    if not startup.sweep_file or OUTER_VARIABLE in env or options.logging.dry_run:
        return found, []
    if not allocation.job_id and not _is_lost_to_agents(startup.sweep_file, options):
        return found, []
    # The file may be a pipe or on this node's own disk, so the agents get a copy.
    lines = "".join(f"{sweep.as_line(each)}\n" for each in sweep.expand(listed, {}))
    copy = os.path.join(folder, f".sweep-{os.urandom(4).hex()}")
    try:
        os.makedirs(folder, exist_ok=True)
        with open(copy, "w", encoding="utf-8", errors="surrogateescape") as file:
            file.write(lines)
    except OSError as error:
        raise UsageError(f"cannot write in {folder}: {error.strerror}. Change --log-dir.") from None
    return found, [f"--sweep-file={copy}"]


def _is_lost_to_agents(path: str, options: Options) -> bool:
    """Say whether agents outside Slurm need a copy. A plain file is at its path on each host."""
    is_stream = path.startswith("/dev/") or not os.path.isfile(path)
    return is_stream and bool(options.placement.hosts or options.placement.run_in)
