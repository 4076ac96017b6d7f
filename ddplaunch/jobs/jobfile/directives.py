"""Check sbatch's options, and write and read them as `#SBATCH` lines."""

import re
from collections.abc import Callable, Set

from ddplaunch.jobs.jobfile import units
from ddplaunch.jobs.jobfile.source import Node

# The value True stands for an option that takes no value.
Directives = dict[str, "str | bool"]

_WITH_VALUE = """
    account acctg-freq array batch bb bbf begin chdir cluster-constraint clusters comment constraint
    container core-spec cores-per-socket cpu-freq cpus-per-gpu cpus-per-task deadline
    delay-boot dependency distribution error exclude export export-file extra extra-node-info gid
    gpu-bind gpu-freq gpus gpus-per-node gpus-per-socket gpus-per-task gres gres-flags hint input
    job-name kill-on-invalid-dep licenses mail-type mail-user mcs-label mem mem-bind mem-per-cpu
    mem-per-gpu mincpus network nodefile nodelist nodes ntasks ntasks-per-core ntasks-per-gpu
    ntasks-per-node ntasks-per-socket open-mode output partition prefer priority profile qos
    reservation segment signal sockets-per-node switches thread-spec threads-per-core time time-min
    tmp tres-bind tres-per-task uid wait-all-nodes wckey
"""
_SWITCHES = """
    contiguous exclusive get-user-env hold ignore-pbs nice no-kill no-requeue oom-kill-step
    overcommit oversubscribe propagate reboot requeue resv-ports spread-job stepmgr use-min-nodes
"""
WITH_VALUE = frozenset(_WITH_VALUE.split())
KNOWN = WITH_VALUE | frozenset(_SWITCHES.split())
SHORT = {
    "-A": "account", "-a": "array", "-C": "constraint", "-c": "cpus-per-task", "-D": "chdir",
    "-d": "dependency", "-e": "error", "-G": "gpus", "-J": "job-name", "-N": "nodes",
    "-n": "ntasks", "-p": "partition", "-q": "qos", "-t": "time", "-w": "nodelist", "-x": "exclude",
}  # fmt: skip
# These mean something else to `ddplaunch sbatch`, or nothing.
ALL_SHORT = SHORT | {
    "-B": "extra-node-info", "-b": "begin", "-F": "nodefile", "-H": "hold", "-i": "input",
    "-k": "no-kill", "-L": "licenses", "-M": "clusters", "-m": "distribution", "-O": "overcommit",
    "-o": "output", "-Q": "quiet", "-S": "core-spec", "-s": "oversubscribe", "-v": "verbose",
    "-W": "wait",
}  # fmt: skip
# sbatch takes one of each group, so asking for one withdraws a default for another.
_RIVALS = (
    {"mem", "mem-per-cpu", "mem-per-gpu"},
    {"cpus-per-gpu", "cpus-per-task"},
    {"requeue", "no-requeue"},
)
# These change what the sbatch command does, not the job.
COMMAND_ONLY = {
    "parsable": "--submit --json",
    "quiet": "--submit",
    "test-only": "--check",
    "wait": "--follow",
    "wrap": "--no-python",
}

_CONVERTERS: dict[str, Callable[[str], str]] = {
    "array": units.array, "nodes": units.nodes,
    "time": units.duration, "time-min": units.duration,
    "mem": units.memory, "mem-per-cpu": units.memory, "mem-per-gpu": units.memory,
    "tmp": units.memory,
    "cpus-per-gpu": units.count, "cpus-per-task": units.count,
    "ntasks": units.count, "ntasks-per-node": units.count,
    "gpus": units.gpus, "gpus-per-node": units.gpus, "gpus-per-task": units.gpus,
    "chdir": units.path, "error": units.path, "input": units.path, "output": units.path,
}  # fmt: skip
TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def rivals_of(names: Set[str]) -> set[str]:
    """Return the options that sbatch would refuse together with `names`."""
    return {rival for group in _RIVALS if group & names for rival in group} - set(names)


def read_value(name: str, node: Node) -> str | bool:
    """Return the checked value of the directive `name`. False drops the line."""
    text = node.text(name)
    if not text.strip():
        wanted = "a value" if name in WITH_VALUE else "a value or true"
        raise node.error(f"{name} is empty. Give it {wanted}, or null to drop it.")
    if node.null:
        return False
    if name not in WITH_VALUE and text.lower() in TRUTH:
        return TRUTH[text.lower()]
    if control := re.search("[\0-\x08\n-\x1f]", text):
        raise node.error(f"{name} holds {control[0]!r}, which a #SBATCH line cannot. Remove it.")
    if name not in _CONVERTERS:
        return text
    try:
        value = _CONVERTERS[name](text.strip())
    except ValueError as error:
        raise node.error(f"{name} {text!r} {error}") from None
    return False if name.startswith("gpus") and value == "0" else value


def spell(name: str, value: str | bool) -> str:
    """Return what follows `#SBATCH`. In its quotes, only `"` and `\\` are special."""
    if isinstance(value, bool):
        return f"--{name}"
    if re.fullmatch(r"[\w%@+=:,./-]+", value, re.ASCII):
        return f"--{name}={value}"
    escaped = re.sub(r'["\\]', r"\\\g<0>", value)
    return f'--{name}="{escaped}"'
