"""Combine the site file, the job's YAML and the flags into settings, and check their keys.

The flags are read into the same nodes as a file, so that both are checked alike. Each node keeps
the flag that it came from, so that an error can name it.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ddplaunch.base import parsing
from ddplaunch.base.errors import UsageError, say
from ddplaunch.base.options import OPTIONS
from ddplaunch.jobs.jobfile import directives, sweep
from ddplaunch.jobs.jobfile.source import Node, dashed, from_python, read_document, suggest

VERSION = "1"
TAKE_WORDS = tuple(name for name, option in OPTIONS.items() if option.parse is parsing.words)
_NOT_IN_A_JOB = {
    "dry-run": "the job would start nothing. To ask Slurm about it, use --check",
    "hosts": "Slurm gives the hosts. To choose them, use sbatch's nodelist",
    "json": "it goes with --dry-run. For a run's record, use log_dir",
    "sweep": "it is a key of its own. Write it at the top level",
    "sweep-file": "it is a flag. In a file, list the combinations under `sweep:`",
    "node-rank": "Slurm numbers the nodes. Drop it",
}
_NAMED_AS_IN_SBATCH = "nodes gpus-per-node cpus-per-gpu time mem partition account array"
DIRECTIVE_KEYS = {"name": "job-name"} | {key: key for key in _NAMED_AS_IN_SBATCH.split()}
WHOLE_KEYS = ("script", "args", "setup", "on-success", "python", "snapshot", "template")
# These are allowed under `launch:` too.
LAUNCH_KEYS = (
    "requeue-on", "stall-timeout", "node-timeout", "spare-nodes", "nnodes", "placeholders", "pack",
    *TAKE_WORDS,
)  # fmt: skip
KEYS = ("version", *DIRECTIVE_KEYS, *WHOLE_KEYS, *LAUNCH_KEYS, "env", "launch", "sbatch", "sweep")
_ACTIONS = ("check", "follow", "force", "help", "json", "submit")
_FILES = ("config", "write")
_OWN = tuple("drop env no-snapshot on-success python sbatch setup snapshot sweep template".split())
_SHORT = directives.SHORT | {"-h": "help", "-m": "module", "-o": "write"}


class Settings(NamedTuple):
    """This holds the winning node for each key. Only `sbatch` keeps a null, to drop a default."""

    whole: dict[str, Node]  # with `sweep`, if that is a list of combinations
    sbatch: dict[str, Node]
    env: dict[str, Node]
    launch: dict[str, Node]
    sweep: dict[str, Node]


def read_files(job_file: str | None, env: Mapping[str, str]) -> list[Node]:
    folder = env.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    site_file = os.path.join(folder, "ddplaunch", "site.yaml")
    paths = [site_file] if os.path.exists(site_file) else []
    if job_file is not None:
        paths.append(job_file)
    return [read_document(path) for path in paths]


def combine(layers: Iterable[Node]) -> Settings:
    """Merge the layers. A later one wins entry by entry in a mapping, and else as a whole."""
    merged = Settings(whole={}, sbatch={}, env={}, launch={}, sweep={})
    for layer in map(_read_layer, layers):
        asked = {name for name, node in layer.sbatch.items() if not node.null}
        for name in directives.rivals_of(asked):
            merged.sbatch.pop(name, None)
        for so_far, new in zip(merged, layer, strict=True):
            so_far.update(new)
    for entries in (merged.whole, merged.env, merged.launch, merged.sweep):
        for key in [key for key, node in entries.items() if node.null]:
            del entries[key]
    return merged


def _read_layer(layer: Node) -> Settings:
    fields = layer.fields("a job file", dashed)
    # The version comes first, or a later version's keys would be reported as misspelt.
    if (version := fields.get("version")) and version.text("version") != VERSION:
        raise version.error(
            f"this ddplaunch reads job files of version {VERSION}, not {version.value!r}. "
            f"Upgrade ddplaunch, or write `version: {VERSION}`."
        )
    for key, node in fields.items():
        if key not in KEYS:
            _refuse_in_a_job(key, node)
            raise node.error(f"unknown key {key.replace('-', '_')!r}. {_hint(key)}")

    nothing = Node(layer.where, ())
    sbatch = {name: fields[key] for key, name in DIRECTIVE_KEYS.items() if key in fields}
    for name, node in fields.get("sbatch", nothing).fields("sbatch", dashed).items():
        _check_directive(name, node)
        if name in sbatch and not node.null:
            raise node.error(f"{name} is also set at {sbatch[name].where}. Keep one of the two.")
        sbatch[name] = node
    options = fields.get("launch", nothing).fields("launch", dashed)
    for name, node in options.items():
        _refuse_in_a_job(name, node)
        if name not in OPTIONS:
            hint = suggest(name, OPTIONS, "See `ddplaunch --help`.")
            raise node.error(f"the launcher has no option {name!r}. {hint}")
        if name in fields and name in LAUNCH_KEYS:
            raise node.error(f"{name} is also set at {fields[name].where}. Keep one of the two.")
    options |= {key: fields[key] for key in LAUNCH_KEYS if key in fields}
    whole = {key: fields[key] for key in WHOLE_KEYS if key in fields}
    if isinstance(fields.get("sweep", nothing).value, list):
        whole["sweep"] = fields.pop("sweep")
    return Settings(
        whole=whole,
        sbatch=sbatch,
        env=fields.get("env", nothing).fields("env"),
        launch=options,
        sweep=fields.get("sweep", nothing).fields("sweep"),
    )


def _refuse_in_a_job(name: str, node: Node) -> None:
    if name in _NOT_IN_A_JOB:
        raise node.error(f"{name} cannot be used: {_NOT_IN_A_JOB[name]}.")


def _hint(key: str) -> str:
    meant = {"job-name": "name", "gpus": "gpus_per_node", "command": "script"}
    if key in meant:
        return f"Did you mean {meant[key]}?"
    if key in directives.KNOWN:
        return "It is an option of sbatch: put it under `sbatch:`."
    if key in OPTIONS:
        return "It is an option of the launcher: put it under `launch:`."
    keys = [known.replace("-", "_") for known in KEYS]
    return suggest(key.replace("-", "_"), keys, f"Use one of {', '.join(keys)}.")


def _check_directive(name: str, node: Node) -> None:
    if not re.fullmatch("[a-z][a-z0-9-]+", name):
        raise node.error(f"{name!r} is no option of sbatch. Give its long name, such as qos.")
    if instead := directives.COMMAND_ONLY.get(name):
        raise node.error(f"{name} does not belong in a job file. Use {instead}.")
    # Plugins and later releases add options, so a name that we do not know may still be right.
    if name not in directives.KNOWN and (hint := suggest(name, directives.KNOWN, cutoff=0.83)):
        say(f"warning: {node.where}: {name} is not one of sbatch's usual options. {hint}")


def read_flags(arguments: list[str]) -> tuple[dict[str, str], Node]:
    """Return what to do with the job, and the settings that beat its files."""
    actions: dict[str, str] = {}
    whole: dict[str, Node] = {}
    mappings: dict[str, dict[str, Node]] = {"env": {}, "launch": {}, "sbatch": {}, "sweep": {}}
    lines: dict[str, list[Node]] = {"setup": [], "on-success": []}
    words = iter(arguments)
    for name, node in _options(words):
        text = node.text(name)
        if name in _ACTIONS + _FILES:
            actions[name] = text
        elif name in ("python", "script", "snapshot", "template"):
            whole[name] = node
        elif name == "no-snapshot":
            whole["snapshot"] = Node(node.where, "false")
        elif name in lines:
            lines[name].append(node)
        elif name == "drop":
            mappings["sbatch"][_long_name(text)] = Node(node.where, "null", null=True)
        elif name == "sbatch":
            key, equals, value = text.partition("=")
            if not equals and _long_name(key) not in directives.WITH_VALUE:
                value = "true"
            mappings["sbatch"][_long_name(key)] = Node(node.where, value, null=value == "null")
        elif name == "sweep":
            mappings[name].update([sweep.read_flag(node)])
        elif name == "env":
            key, equals, value = text.partition("=")
            if not (key and equals):
                raise node.error(f"{text!r} has no name or no value. Write --env NAME=VALUE.")
            mappings[name][key] = Node(node.where, value)
        elif name == "sweep-file":
            whole["sweep"] = sweep.read_lines(text)
        else:
            mappings["sbatch" if name in directives.KNOWN else "launch"][name] = node
    whole |= {name: Node(f"--{name}", nodes) for name, nodes in lines.items() if nodes}
    if script_arguments := [Node("the command line", word) for word in words]:
        whole["args"] = Node("the command line", script_arguments)
    if "sweep" in whole and (axes := mappings.pop("sweep")):  # A file has only one such key.
        whole["sweep"] = from_python(sweep.expand(whole["sweep"], axes), "--sweep")
    whole |= {key: Node(f"--{key}", tuple(entries.items())) for key, entries in mappings.items()}
    return actions, Node("the command line", tuple(whole.items()))


def _options(words: Iterator[str]) -> Iterator[tuple[str, Node]]:
    """Yield each option's long name and value, then the script. The rest stays in `words`."""
    for word in words:
        if word == "--" or not word.startswith("-"):
            if script := next(words, "") if word == "--" else word:
                yield "script", Node("the command line", script)
            return
        if word.startswith("--"):
            flag, attached, value = word.partition("=")
        else:
            flag, attached, value = word[:2], word[2:], word[2:].removeprefix("=")
        name = _SHORT.get(flag) or _long_name(flag)
        if _takes_value(name, flag) and not attached:
            value = next(words, "--")
            if value == "--" or (value.startswith("--") and name not in TAKE_WORDS):
                raise UsageError(f"{flag} needs a value. Write it as --{name}=VALUE.")
        elif name in _ACTIONS and attached:
            raise UsageError(f"{flag} takes no value. Give it alone, or leave it out.")
        elif not attached:
            value = "true"
        yield name, Node(flag, value)


def _long_name(flag: str) -> str:
    name = flag.lstrip("-").replace("_", "-")
    return "job-name" if name == "name" else name


def _takes_value(name: str, flag: str) -> bool:
    if name in _ACTIONS + _FILES + _OWN:
        return name not in (*_ACTIONS, "snapshot", "no-snapshot")
    if name in directives.KNOWN:
        return name in directives.WITH_VALUE
    if name in OPTIONS:
        return bool(OPTIONS[name].metavar)
    if instead := directives.COMMAND_ONLY.get(name):
        raise UsageError(f"unknown option {flag}. Use {instead}.")
    known = (*_ACTIONS, *_FILES, *_OWN, *directives.KNOWN, *OPTIONS)
    other = "See --help; an option that your site adds to sbatch goes in --sbatch NAME=VALUE."
    hint = suggest(f"--{name}", [f"--{option}" for option in known], other, cutoff=0.8)
    raise UsageError(f"unknown option {flag}. {hint}")
