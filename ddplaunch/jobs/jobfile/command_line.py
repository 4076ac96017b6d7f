"""Read the command line into the same nodes as a job file, so that both are checked alike.

Each node keeps the flag that it came from, so that an error can name it.
"""

import re
from collections.abc import Iterator

from ddplaunch.base.errors import UsageError
from ddplaunch.base.options import OPTIONS
from ddplaunch.jobs.jobfile import directives, sweep
from ddplaunch.jobs.jobfile.launcher_options import TAKE_WORDS
from ddplaunch.jobs.jobfile.source import Node, suggest

_ACTIONS = ("check", "follow", "force", "help", "json", "submit")
_FILES = ("config", "write")
_OWN = ("drop", "env", "python", "sbatch", "setup", "snapshot", "sweep", "template")
_SHORT = directives.SHORT | {"-h": "help", "-m": "module", "-o": "write"}


def read_flags(arguments: list[str]) -> tuple[dict[str, str], Node]:
    """Return what to do with the job, and the settings that beat its files."""
    actions: dict[str, str] = {}
    whole: dict[str, Node] = {}
    mappings: dict[str, dict[str, Node]] = {"env": {}, "launch": {}, "sbatch": {}, "sweep": {}}
    setup: list[Node] = []
    words = iter(arguments)
    for name, node in _options(words):
        text = node.text(name)
        if name in _ACTIONS + _FILES:
            actions[name] = text
        elif name in ("python", "script", "snapshot", "template"):
            whole[name] = node
        elif name == "setup":
            setup.append(node)
        elif name == "drop":
            mappings["sbatch"][_long_name(text)] = Node(node.where, "null", null=True)
        elif name == "sbatch":
            key, equals, value = text.partition("=")
            if not equals and _long_name(key) not in directives.WITH_VALUE:
                value = "true"
            mappings["sbatch"][_long_name(key)] = Node(node.where, value, null=value == "null")
        elif name in ("env", "sweep"):
            key, value = _assignment(name, node)
            items = sweep.split_values(Node(node.where, value)) if name == "sweep" else value
            mappings[name][key] = Node(node.where, items)
        else:
            mappings["sbatch" if name in directives.KNOWN else "launch"][name] = node
    if setup:
        whole["setup"] = Node("--setup", setup)
    if script_arguments := [Node("the command line", word) for word in words]:
        whole["args"] = Node("the command line", script_arguments)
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
        return name not in (*_ACTIONS, "snapshot")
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


def _assignment(name: str, node: Node) -> tuple[str, str]:
    # A sweep's key may end in "=" itself, for a script that takes `lr=0.1`.
    pattern = "([^=]+=?)=(.+)" if name == "sweep" else "([^=]+)=(.*)"
    if not (match := re.fullmatch(pattern, node.text(name), re.DOTALL)):
        example = "lr=0.1,0.3" if name == "sweep" else "NAME=VALUE"
        raise node.error(f"{node.value!r} has no name or no value. Write --{name} {example}.")
    return match[1], match[2]
