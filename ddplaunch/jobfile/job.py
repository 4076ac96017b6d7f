"""From settings to a checked job, with our defaults filled in."""

import os
import re
import shlex
import sys
from typing import NamedTuple

from ddplaunch.errors import UsageError, say
from ddplaunch.jobfile import directives, launcher_options, log_paths, sweep, units
from ddplaunch.jobfile.directives import Directives
from ddplaunch.jobfile.settings import DIRECTIVE_KEYS, Settings
from ddplaunch.jobfile.source import Node

_WARNING_S = 120
_READ_ONLY_IN_BASH = ("BASHOPTS", "BASH_VERSINFO", "EUID", "PPID", "SHELLOPTS", "UID")


class Job(NamedTuple):
    directives: Directives
    setup: str
    env: dict[str, str]
    sweep: list[list[str]]
    command: list[str]
    template: str | None


def build(settings: Settings) -> Job:
    whole = settings.whole
    if "script" not in whole:
        raise UsageError("there is no script to run. Name it after the flags, or as `script:`.")
    tasks = sweep.expand(settings.sweep)
    sbatch = _directives(settings.sbatch, whole["script"].path("script"), len(tasks))
    python = whole["python"].path("python") if "python" in whole else sys.executable
    launcher = launcher_options.arguments(
        settings.launch, whole["script"], str(sbatch.get("chdir", ""))
    )
    arguments = _arguments(whole["args"]) if "args" in whole else []
    setup = "\n".join(whole["setup"].texts("setup")) if "setup" in whole else ""
    return Job(
        directives=sbatch,
        setup=setup.rstrip(),
        env={name: _variable(name, node) for name, node in settings.env.items()},
        sweep=tasks,
        command=[python, "-m", "ddplaunch", *launcher, *arguments],
        template=whole["template"].path("template") if "template" in whole else None,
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
    # Not %x: a name may hold a slash. And in no folder, which older Slurm would need made first.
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
