"""Build the argparse parsers for the launcher's flags and for the commands that take a job."""

import argparse
from collections.abc import Sequence
from difflib import get_close_matches
from typing import NoReturn

from ddplaunch.base import parsing
from ddplaunch.base.errors import UsageError
from ddplaunch.base.options import GROUPS, OPTIONS


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        for name, option in OPTIONS.items():
            if option.parse is parsing.words and f"--{name}" in message.replace("_", "-"):
                words = "--mpi=none" if name == "srun-args" else option.metavar
                raise UsageError(f"--{name} needs a value. Write it as --{name}='{words}'.")
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def _formatter(prog: str) -> argparse.HelpFormatter:
    return argparse.RawDescriptionHelpFormatter(prog, max_help_position=32, width=100)


def command_parser(name: str, description: str, jobs: str | None = None) -> argparse.ArgumentParser:
    """Build the parser of a command that takes a job. `jobs` is "?" if it may be left out."""
    parser = _Parser(f"ddplaunch {name}", None, description, formatter_class=_formatter)
    meaning = "an id such as 812, an array's task such as 812_3, or a job's name"
    parser.add_argument("job", metavar="JOB", nargs=jobs, help=meaning)
    return parser


def launcher_parser(
    prog: str, usage: str, description: str, examples: str
) -> argparse.ArgumentParser:
    parser = _Parser(
        prog,
        usage,
        description,
        examples,
        formatter_class=_formatter,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    for title, options in GROUPS.items():
        group = parser.add_argument_group(title)
        for name, option in options.items():
            flags = [option.short, f"--{name}"] if option.short else [f"--{name}"]
            spellings = [(flags, option.help)]
            if "-" in name:
                spellings.append(([f"--{name.replace('-', '_')}"], argparse.SUPPRESS))
            for names, text in spellings:
                if option.metavar:
                    action = "append" if name == "sweep" else "store"
                    group.add_argument(
                        *names, dest=name, action=action, metavar=option.metavar, help=text
                    )
                else:
                    group.add_argument(
                        *names, dest=name, action="store_const", const="1", help=text
                    )
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _spelled_out(arguments: Sequence[str]) -> list[str]:
    """Expand shortened flags of torchrun, which takes any prefix that fits only one flag.

    Our own flags need their full name.
    """
    words, position = list(arguments), 0
    while position < len(words) and words[position].startswith("-") and words[position] != "--":
        flag, equals, value = words[position].partition("=")
        name = flag.removeprefix("--").replace("_", "-")
        fits = [n for n, option in OPTIONS.items() if option.torchrun and n.startswith(name)]
        if name in OPTIONS:
            fits = [name]
        elif not fits:
            fits = [n for n, option in OPTIONS.items() if option.short == flag]
        if len(fits) == 1:
            words[position] = f"--{fits[0]}{equals}{value}"
            if OPTIONS[fits[0]].metavar and not equals:
                position += 1  # The next word is this flag's value.
        position += 1
    return words


def parse(
    parser: argparse.ArgumentParser, arguments: Sequence[str]
) -> tuple[dict[str, str], list[str]]:
    """Return the flags' texts by option, and the words from the script's name on."""
    namespace, unknown = parser.parse_known_args(_spelled_out(arguments))
    if unknown:
        flag = unknown[0].partition("=")[0]
        close = get_close_matches(flag.lstrip("-").replace("_", "-"), OPTIONS, n=1)
        fix = f"Did you mean --{close[0]}?" if close else "The script's own go after its name."
        raise UsageError(f"{flag} is no option of {parser.prog}. {fix}")
    flags = vars(namespace)
    words = flags.pop("words", [])
    if "sweep" in flags:
        flags["sweep"] = "\0".join(flags["sweep"])
    return flags, words[1:] if words[:1] == ["--"] else words
