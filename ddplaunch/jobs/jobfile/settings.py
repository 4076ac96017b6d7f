"""Check the keys of a job's YAML, and combine the site file, that file and the flags."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ddplaunch.base.errors import say
from ddplaunch.base.options import OPTIONS
from ddplaunch.jobs.jobfile import directives, launcher_options
from ddplaunch.jobs.jobfile.document import read_document
from ddplaunch.jobs.jobfile.source import Node, dashed, suggest

VERSION = "1"
_NAMED_AS_IN_SBATCH = "nodes gpus-per-node cpus-per-gpu time mem partition account array"
DIRECTIVE_KEYS = {"name": "job-name"} | {key: key for key in _NAMED_AS_IN_SBATCH.split()}
WHOLE_KEYS = ("script", "args", "setup", "python", "snapshot", "template")
# These are allowed under `launch:` too.
LAUNCH_KEYS = (
    "requeue-on", "stall-timeout", "node-timeout", "spare-nodes", "nnodes", "placeholders",
    *launcher_options.TAKE_WORDS,
)  # fmt: skip
KEYS = ("version", *DIRECTIVE_KEYS, *WHOLE_KEYS, *LAUNCH_KEYS, "env", "launch", "sbatch", "sweep")


class Settings(NamedTuple):
    """This holds the winning node for each key. Only `sbatch` keeps a null, to drop a default."""

    whole: dict[str, Node]  # with `sweep`, if that is a list of combinations
    sbatch: dict[str, Node]
    env: dict[str, Node]
    launch: dict[str, Node]
    sweep: dict[str, Node]


def read_files(job_file: str | None, env: Mapping[str, str]) -> list[Node]:
    """Read the site file, if there is one, and then the job's own file."""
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
            launcher_options.refuse_in_a_job(key, node)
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
        launcher_options.check_name(name, node)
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
