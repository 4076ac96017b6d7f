"""Turn a job into the text of its job file."""

import os
import re
from collections.abc import Iterable

import jinja2

from ddplaunch import __version__
from ddplaunch.base.errors import UsageError
from ddplaunch.base.processes import OUR_FOLDER
from ddplaunch.jobs.jobfile import directives, sweep
from ddplaunch.jobs.jobfile.job import Job
from ddplaunch.jobs.jobfile.job_text import found_in, with_first_lines
from ddplaunch.jobs.jobfile.snapshot_paths import SNAPSHOT_VARIABLE, Snapshot

# A wheel holds the templates inside the package; a checkout holds them beside it.
TEMPLATE_FOLDERS = [f"{OUR_FOLDER}templates", os.path.abspath(f"{OUR_FOLDER}../templates")]
_SUFFIX = ".sbatch.j2"
_WIDTH = 100


def render(job: Job) -> str:
    if not job.packed:
        return _render(job)
    lines = [f"  {quote(sweep.as_line(task))}" for task in job.sweep]
    return with_first_lines(_render(job), ["sweep=(", *lines, ")"])


def _render(job: Job) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATE_FOLDERS),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    environment.filters["quote"] = quote
    exports = [f"{name}={quote(value)}" for name, value in job.env.items()]
    exports += snapshot_exports(job.snapshot) if job.snapshot else []
    command = [quote(word) for word in job.command]
    if job.packed:  # printf is built into bash, so no limit on a command's length applies.
        command.insert(
            command.index("ddplaunch") + 1, """--sweep-file <(printf '%s\\n' "${sweep[@]}")"""
        )
    elif job.sweep:
        command.append('"$@"')
    variables: dict[str, object] = {
        "version": __version__,
        "sbatch": job.directives,
        "directives": [directives.spell(name, value) for name, value in job.directives.items()],
        "setup": job.setup,
        "exports": exports,
        "sweep": [
            " ".join(map(quote, sweep.arguments(task))) for task in job.sweep if not job.packed
        ],
        "command": _fold(command),
        "on_success": job.on_success,
    }
    if not job.template:
        return environment.get_template(_shape(job.directives) + _SUFFIX).render(variables)
    text = _render_own(job.template, environment, variables)
    if job.on_success and not re.search(
        rf"(?s)(?<!exec ){re.escape(_fold(command))}.*{re.escape(job.on_success)}", text
    ):
        raise UsageError(
            f"template {job.template} would not run on_success. "
            "Write the command with no `exec`, and `{{ on_success }}` after it."
        )
    return text


def snapshot_exports(snapshot: Snapshot) -> list[str]:
    exports = [f"{SNAPSHOT_VARIABLE}={quote(snapshot.folder)}"]
    if os.pathsep not in snapshot.startup:
        exports.append(f'PYTHONPATH={quote(snapshot.startup)}"${{PYTHONPATH:+:$PYTHONPATH}}"')
    return exports


def quote(text: str) -> str:
    """Quote a bash word on one line, as sbatch obeys a `#PBS` line even inside a string."""
    if re.fullmatch(r"[\w%@+=:,./-]+", text, re.ASCII):
        return text
    # Plain quotes would do for the punctuation, but shellcheck takes it there for a mistake.
    if text.isprintable() and not re.search(r"['$`\\\u2018\u2019]|^~", text):
        return f"'{text}'"
    return "$'" + "".join(map(_escape, text)) + "'"


def _escape(character: str) -> str:
    if named := {"\\": r"\\", "'": r"\'", "\n": r"\n", "\t": r"\t"}.get(character):
        return named
    if character.isprintable():
        return character
    return "".join(f"\\x{byte:02x}" for byte in character.encode(errors="surrogateescape"))


def _fold(words: Iterable[str]) -> str:
    """Join words into one command, with a long one broken before an option."""
    lines = [""]
    for phrase in re.split("\n(?=-)", "\n".join(words)):
        if lines[-1] and len(lines[-1]) + len(phrase) > _WIDTH - len("exec  \\"):
            lines.append("")
        lines[-1] += phrase.replace("\n", " ") + " "
    return "\\\n  ".join(lines).rstrip(" ")


def _shape(sbatch: directives.Directives) -> str:
    one_node = sbatch.get("nodes", "1") == "1"
    gpus = str(sbatch.get("gpus-per-node", "0")).rpartition(":")[2]
    if one_node and int(gpus) > 1:
        return "one-node-many-gpus"
    if not one_node and gpus == "1":
        return "many-nodes-one-gpu"
    return "base"


def _render_own(path: str, environment: jinja2.Environment, variables: dict[str, object]) -> str:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = environment.from_string(file.read()).render(variables)
        found_in(text)
    except jinja2.TemplateNotFound as error:
        raise UsageError(
            f"template {path}: there is no built-in template {error.name}. Use base{_SUFFIX}."
        ) from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except Exception as error:  # A template's expressions can raise anything.
        line = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise UsageError(
            f"template {path}{line}: {str(error).rstrip('.')}. "
            f"Correct it; its variables are {', '.join(variables)}."
        ) from None
    if not text.startswith("#!"):
        raise UsageError(f"template {path}: sbatch needs `#!` first. Start it with #!/bin/bash.")
    return text
