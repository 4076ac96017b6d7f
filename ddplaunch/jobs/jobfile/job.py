"""Turn settings into a job with our defaults, and check it so no mistake waits in the queue."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from typing import NamedTuple

from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import UsageError, say
from ddplaunch.base.options import OPTIONS, Options, Placement, read_options
from ddplaunch.detect.entry import Entry, check_exists, read_entry
from ddplaunch.jobs.jobfile import directives, log_paths, placeholders, setup_python, sweep, units
from ddplaunch.jobs.jobfile.directives import Directives
from ddplaunch.jobs.jobfile.settings import DIRECTIVE_KEYS, TAKE_WORDS, Settings
from ddplaunch.jobs.jobfile.snapshot_paths import Snapshot
from ddplaunch.jobs.jobfile.source import Node

_WARNING_S = 120
_READ_ONLY_IN_BASH = ("BASHOPTS", "BASH_VERSINFO", "EUID", "PPID", "SHELLOPTS", "UID")
_HEAD_BYTES = 1 << 16


class Job(NamedTuple):
    directives: Directives
    setup: str
    env: dict[str, str]
    sweep: list[sweep.Combination]
    packed: list[str]  # the tasks that share the job, if they are no array
    python: str | None  # None for the one that runs now
    flags: list[str]  # the launcher's
    entry: Entry
    template: str | None
    on_success: str
    snapshot: Snapshot | None = None

    @property
    def working_folder(self) -> str:
        return os.path.abspath(str(self.directives.get("chdir", ".")))

    @property
    def command(self) -> list[str]:
        target = ":".join(filter(None, [self.entry.target, self.entry.function]))
        launcher = [self.python or sys.executable, "-m", "ddplaunch", *self.flags]
        return [*launcher, target, *self.entry.arguments]

    @property
    def all_arguments(self) -> list[str]:
        """Return the arguments that any task gives the script, once each."""
        swept = (word for task in self.sweep for word in sweep.arguments(task))
        return list(dict.fromkeys([*self.entry.arguments, *swept]))


def build(settings: Settings) -> Job:
    whole = settings.whole
    if "script" not in whole:
        raise UsageError("there is no script to run. Name it after the flags, or as `script:`.")
    tasks = sweep.expand(whole.get("sweep"), settings.sweep)
    is_packed = "pack" in settings.launch
    sbatch = _directives(
        settings.sbatch, whole["script"].path("script"), 0 if is_packed else len(tasks)
    )
    on_success = "\n".join(whole["on-success"].texts("on_success")) if "on-success" in whole else ""
    if on_success and "signal" not in settings.sbatch:  # The shell has to outlive the warning.
        sbatch["signal"] = str(sbatch["signal"]).removeprefix("B:")
    options, flags = _launcher_options(settings.launch, sbatch)
    if is_packed:
        _check_pack(options.placement, sbatch, len(tasks), settings.launch["pack"])
    entry = _entry(whole["script"], options, str(sbatch.get("chdir", "")))
    arguments = _arguments(whole["args"]) if "args" in whole else []
    setup = "\n".join(whole["setup"].texts("setup")) if "setup" in whole else ""
    if options.startup.placeholders:
        _check_placeholders(arguments, tasks, whole.get("args", settings.launch["placeholders"]))
    if "python" not in whole:
        setup_python.warn_of_default(setup)
    if entry.kind == "script":
        script = os.path.join(str(sbatch.get("chdir", "")), entry.target)
        _warn_if_hydra_gets_flags(script, [key for task in tasks for key in task])
    return Job(
        directives=sbatch,
        setup=setup.rstrip(),
        env={name: _variable(name, node) for name, node in settings.env.items()},
        sweep=tasks,
        packed=sweep.chosen(tasks, options.startup.tasks) if is_packed else [],
        python=whole["python"].path("python") if "python" in whole else None,
        flags=flags,
        entry=entry._replace(arguments=arguments),
        template=whole["template"].path("template") if "template" in whole else None,
        on_success=on_success.rstrip(),
    )


def _check_placeholders(arguments: list[str], tasks: list[sweep.Combination], node: Node) -> None:
    # Tasks with the same keys pass or fail alike, unless their values hold placeholders too.
    kinds = {tuple((k, v if "{" in v else "") for k, v in task.items()): task for task in tasks}
    for task in kinds.values() or [{}]:
        words = [*arguments, *sweep.arguments(task)]
        try:
            placeholders.fill_in(words, str)
        except UsageError as error:
            raise node.error(str(error)) from None
        swept = set(map(sweep.bare_key, task)).intersection(placeholders.OF_THE_JOB)
        if swept and (clashes := swept & placeholders.names_in(words)):
            name = min(clashes)
            raise node.error(
                f"{{{name}}} is the job's own placeholder, and {name} is swept too. "
                f"Write {{--{name}}} for the swept value."
            )


def _directives(nodes: dict[str, Node], script: str, sweep_tasks: int) -> Directives:
    asked = {name: directives.read_value(name, node) for name, node in nodes.items()}
    array = asked.get("array", "")
    if sweep_tasks and isinstance(array, str):
        node = nodes.get("array", Node("array", ""))
        asked["array"] = sweep.array(array, sweep_tasks, node)
    elif str(array).startswith("%"):
        raise nodes["array"].error(f"array {array} names no tasks. Write it like 0-7{array}.")

    if not any(value for name, value in asked.items() if re.match("gpus|gres|tres-per", name)):
        for name in ("cpus-per-gpu", "mem-per-gpu"):
            if asked.pop(name, False):
                say(f"warning: {nodes[name].where}: {name} is left out, as the job has no GPUs.")

    displaced = directives.rivals_of({name for name, value in asked.items() if value})
    defaults = {k: v for k, v in _defaults(asked, script).items() if k not in displaced}
    order = [*DIRECTIVE_KEYS.values(), *asked, *defaults]
    merged = defaults | asked
    final: dict[str, str | bool] = {name: value for name in order if (value := merged.get(name))}

    log = str(final.get("output", "%a"))
    if sweep_tasks > 1 and not re.search("%[0-9]*[ajJ]", log.replace("%%", "")):
        raise nodes["output"].error(f"the sweep's tasks would share {log}. Put %A_%a in its name.")
    for name in {"output", "error"} & set(final):
        final[name] = log_paths.guard(str(final[name]), str(final.get("chdir", "")))
    return final


def _defaults(asked: Directives, script: str) -> Directives:
    stem = re.sub(r"\.py(:.*)?$|[\0-\x1f]", "", os.path.basename(script)) or "job"
    # A name may hold a slash, so %x is avoided. So is a folder, which older Slurm does not make.
    log_name = log_paths.file_stem(str(asked.get("job-name") or stem))
    # A short job must not be warned as soon as it starts.
    limit_s = units.seconds(str(asked.get("time") or 0))
    warning_s = min(_WARNING_S, max(limit_s // 4, 1)) if limit_s else _WARNING_S
    return {
        "job-name": stem,
        "output": f"{log_name}-{'%A_%a' if asked.get('array') else '%j'}.out",
        "open-mode": "append",
        "requeue": True,
        "signal": f"B:USR1@{warning_s}",
    }


def _variable(name: str, node: Node) -> str:
    if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name):
        raise node.error(f"{name!r} cannot name a variable. Use letters, digits and _.")
    if name in _READ_ONLY_IN_BASH:
        raise node.error(f"bash does not let a job set {name}. Use another name.")
    return node.text(f"env {name}")


def _arguments(node: Node) -> list[str]:
    if not isinstance(node.value, str):
        return node.texts("args")
    try:
        return shlex.split(node.text("args"))
    except ValueError as error:
        raise node.error(f"args: {str(error).lower()}. Write a list, like [--lr, 3e-4].") from None


def _launcher_options(options: dict[str, Node], sbatch: Directives) -> tuple[Options, list[str]]:
    """Return the launcher's options, and the flags that set them."""
    texts: dict[str, str] = {}
    parsed = read_options(texts, {})
    for name, node in options.items():
        if isinstance(node.value, list):
            texts[name] = (shlex.join if name in TAKE_WORDS else ",".join)(node.texts(name))
        else:
            texts[name] = units.path(node.text(name))
        try:  # Adding one at a time finds the line at which they stop fitting together.
            parsed = read_options(texts, {})
        except UsageError as error:
            raise node.error(str(error)) from None
    if "nnodes" in texts and ":" not in texts["nnodes"]:
        raise options["nnodes"].error(
            "nnodes takes only MIN:MAX here, as Slurm gives the nodes. "
            "Use nodes, among the job's own settings."
        )
    _check_nodes(parsed.placement, options, sbatch)

    flags = []
    for name, text in texts.items():
        if OPTIONS[name].metavar:
            flags.append(f"--{name}={text}")
        elif OPTIONS[name].parse(text.strip()):
            flags.append(f"--{name}")
    return parsed, flags


def _check_nodes(parsed: Placement, options: dict[str, Node], sbatch: Directives) -> None:
    """Check --nnodes and the spares against the fewest nodes that the job may get."""
    if "nodes" not in sbatch and sbatch.keys() & {"ntasks", "gpus", "nodelist", "nodefile"}:
        return  # Slurm works out the count.
    nodes, spares = int(str(sbatch.get("nodes", 1)).partition("-")[0]), parsed.spare_nodes
    has = f"the job {'may get only' if '-' in str(sbatch.get('nodes')) else 'has'} {nodes}"
    if spares >= nodes:
        raise options["spare-nodes"].error(
            f"spare-nodes {spares} leaves no node to work, as spares are among the job's nodes "
            f"and {has}. Raise nodes to {spares + 1} or more."
        )
    if (needed := (parsed.min_nodes or parsed.nnodes or 0) + spares) > nodes:
        with_spares = f" with {spares} spare" if spares else ""
        raise options["nnodes"].error(
            f"nnodes {options['nnodes'].text('nnodes')}{with_spares} "
            f"needs {needed} nodes, but {has}. Raise nodes to {needed}, or lower the range."
        )


def _check_pack(placement: Placement, sbatch: Directives, tasks: int, node: Node) -> None:
    if not tasks:
        raise node.error("pack has no tasks to share the job. Add a sweep, such as lr=0.1,0.3.")
    if "array" in sbatch:
        raise node.error("pack runs the sweep in one job, and not in an array. Drop one of them.")

    def count(name: str) -> int:
        found = re.search(
            r"gpu(?::[^,]*)?:(\d+)" if name == "gres" else r"(\d+)$", str(sbatch.get(name))
        )
        return int(found[1]) if found else 0

    # Where only the job's total is known, the largest share that a node can get is assumed.
    others = int(str(sbatch.get("nodes", 1)).partition("-")[0]) - 1
    gpus = count("gpus-per-node") or count("gres") or max(count("gpus") - others, 0)
    asked = len(placement.devices or ()) or placement.nproc_per_node
    ranks = asked or count("ntasks-per-node") or max(count("ntasks") - others, 0) or gpus
    if not ranks and not any(re.match("gpus|gres|tres|ntasks|exclusive", name) for name in sbatch):
        ranks = 1
    if isinstance(ranks, int) and 0 < ranks < placement.pack:
        raise node.error(
            f"a task of {placement.pack} ranks does not fit on a node that has {ranks}. "
            "Lower pack, or raise --gpus-per-node or --ntasks-per-node."
        )
    if 0 < gpus < placement.pack and not placement.devices and placement.device != "cpu":
        raise node.error(
            f"a task of {placement.pack} ranks needs as many GPUs, and a node has {gpus}. "
            "Lower pack, or raise --gpus-per-node."
        )


def _entry(script: Node, options: Options, working_folder: str) -> Entry:
    """Check and return what the job runs. A script's path starts at the working folder."""
    target = script.path("script")
    # A module or a program may be there only after the job's setup, so those are not looked for.
    if options.startup.no_python:
        _warn_of_directives(_head(os.path.join(working_folder, target)), script.text("script"))
    if options.startup.module or options.startup.no_python:
        return read_entry([target], options.startup.module, options.startup.no_python)
    found = read_entry([os.path.join(working_folder, target)])
    try:
        if not options.placement.run_in:  # Under --run-in, the script may be in the image.
            check_exists(found, {})
    except UsageError as error:
        raise script.error(str(error)) from None
    _require_python(found.target, script)
    target = target.removesuffix(f":{found.function}") if found.function else target
    if target.startswith("-") or target.isidentifier():  # It would pass for a flag or a command.
        target = f"./{target}"
    return found._replace(target=target)


def _head(path: str) -> bytes:
    if os.path.isfile(path):  # A pipe would block.
        with ignoring(OSError), open(path, "rb") as file:
            return file.read(_HEAD_BYTES).removeprefix(b"\xef\xbb\xbf")
    return b""


def _has_directives(head: bytes) -> bool:
    return bool(re.search(rb"(?m)^\s*#\s*SBATCH\s+-", head))


def _is_python(head: bytes, suffix: str) -> bool:
    return suffix == ".py" or bool(re.match(rb"#!.*(python|pypy|uv run)", head))


def is_job_file(path: str) -> bool:
    head, suffix = _head(path), os.path.splitext(path)[1].lower()
    if _is_python(head, suffix):
        return False
    launches = head.startswith(b"#!") and b"ddplaunch" in head
    return _has_directives(head) or launches or (bool(head) and suffix in (".sbatch", ".slurm"))


def _warn_of_directives(head: bytes, name: str) -> None:
    if _has_directives(head):
        say(f"warning: the #SBATCH lines in {name} have no effect on this job. Give them as flags.")


def _require_python(path: str, script: Node) -> None:
    """Refuse a script that Python could not run, such as a job file or YAML."""
    head, name = _head(path), script.text("script")
    suffix = os.path.splitext(path)[1].lower()
    if _is_python(head, suffix):
        _warn_of_directives(head, name)
    elif is_job_file(path):
        raise script.error(
            f"{name} is a job file already, not a Python script. "
            f"Submit it with `ddplaunch sbatch --submit {name}`, or name the script that it runs."
        )
    elif suffix in (".yaml", ".yml"):
        raise script.error(f"{name} is YAML, not a Python script. Give it as --config {name}.")
    elif suffix == ".ipynb":
        raise script.error(f"{name} is a notebook. Export it as a Python script first.")
    elif head.startswith((b"#!", b"\x7fELF")) or suffix in (".sh", ".bash"):
        raise script.error(f"{name} is not a Python script. To run a program, add --no-python.")


def _warn_if_hydra_gets_flags(path: str, swept: Sequence[str]) -> None:
    keys = [key for key in swept if not key.endswith("=") and not key.startswith("-")]
    if keys and re.search(rb"(?m)^@hydra\.main", _head(path)):
        say(
            f"warning: the sweep passes `--{keys[0]} VALUE`, which Hydra refuses. Write "
            f"`--sweep {keys[0]}==A,B`, or the key `{keys[0]}=` in a file."
        )
