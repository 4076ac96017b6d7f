"""`ddplaunch doctor` launches doctor/checks.py like any script, and judges what it prints."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

from ddplaunch import schedulers
from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import UsageError, cause_and_fix
from ddplaunch.base.options import OPTIONS, read_options, variable_name
from ddplaunch.base.processes import FRAMES_VARIABLE, RELAYED_SIGNALS, die_with_parent
from ddplaunch.cli import run
from ddplaunch.cli.parser import launcher_parser, parse
from ddplaunch.comms import framing
from ddplaunch.doctor.diagnosis import FINDINGS_MARK, Problem, Record, diagnose, nodes_of
from ddplaunch.doctor.table import render
from ddplaunch.launch.starters import agent_command
from ddplaunch.plan.shape import plan_launch
from ddplaunch.report.result import RunResult

FORMAT_VERSION = 1
_DESCRIPTION = "Check the nodes, the networks and real traffic, wherever a training would run."
_EXAMPLES = """\
It takes the training's own options, and passes over those about its script and its output.
--timeout bounds each test (default: 30).

examples:
  ddplaunch doctor                     in a batch script, in an salloc shell, or on this machine
  ddplaunch doctor --json > findings.json"""
_IGNORED_OPTIONS = """
    module no-python init max-restarts json stall-timeout requeue-on tag-output tee redirects
    local-ranks-filter
""".split()


def main(arguments: Sequence[str], env: Mapping[str, str]) -> int:
    usage = "ddplaunch doctor [options]"
    parser = launcher_parser("ddplaunch doctor", usage, _DESCRIPTION, _EXAMPLES)
    given, words = parse(parser, arguments)
    if words:
        raise UsageError(f"the doctor runs no script. Drop {words[0]!r}.")
    options = read_options(given, env)
    launch = plan_launch(options, env, schedulers.detect(env))
    command = [
        f"--{name}={text}" if OPTIONS[name].metavar else f"--{name}"
        for name, text in given.items()
        if name not in _IGNORED_OPTIONS
    ]
    command += ["-m", "ddplaunch.doctor.checks", os.getcwd()]
    if launch.shape != "shell":  # Each process then sees only its own ranks' output.
        command.append("--every-rank")
    unset = {variable_name(name, p) for p in ("DDPLAUNCH_", "PET_") for name in _IGNORED_OPTIONS}
    env = {name: value for name, value in env.items() if name not in {*unset, "PYTHON_EXEC"}}
    if options.logging.dry_run:
        return run.main(["--json", *command] if options.logging.json else command, env)
    status, findings, problems = _run_checks(command, env)
    # One process prints for all that share a log, while plain hosts each have a terminal.
    prints_report = launch.task.leads if launch.task else not launch.rank
    if not prints_report:
        # With a failure here, srun or torchrun might kill the one who is about to report it.
        sys.stderr.writelines(f"ddplaunch: error: {p.text} {p.fix}\n" for p in problems if p.fatal)
        return 0 if findings.get("final") else status
    if findings:
        problems += diagnose(findings, one_command=bool(launch.allocation.job_id))
    report = {
        "version": FORMAT_VERSION,
        "ok": not any(problem.fatal for problem in problems),
        "backend": findings.get("backend"),
        "interface": findings.get("interface"),
        "nodes": nodes_of(findings),
        **{part: findings.get(part, []) for part in ("networks", "links", "collectives")},
        "problems": [each._asdict() for each in sorted(problems, key=lambda each: each.fatal)],
    }
    print(json.dumps(report, indent=2) if options.logging.json else render(report))
    return 0 if report["ok"] else 1


def _run_checks(
    command: Sequence[str], env: Mapping[str, str]
) -> tuple[int, Record, list[Problem]]:
    """Run the checks, and return their status, their findings and the launch's problems.

    Any other output of the launch goes to standard error.
    """
    mark = os.urandom(4).hex()
    child = subprocess.Popen(
        agent_command((), command),
        env={**env, FRAMES_VARIABLE: mark},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        preexec_fn=die_with_parent,
    )
    for number in RELAYED_SIGNALS:
        signal.signal(number, lambda number, _: child.send_signal(number))
    findings: Record = {}
    result, unpacker = RunResult(), framing.Unpacker(mark)
    for _, piece in (each for line in child.stdout or () for each in unpacker.feed(line)):
        if isinstance(piece, RunResult):
            result = piece
        if not isinstance(piece, bytes):
            continue
        for line in piece.decode(errors="replace").splitlines(keepends=True):
            if findings.get("final"):
                break  # The ranks are being ended on purpose.
            if FINDINGS_MARK in line:
                with ignoring(ValueError):  # A rank that is killed may leave part of a line.
                    findings = json.loads(line.partition(FINDINGS_MARK)[2])
            else:
                sys.stderr.write(line)
    status = child.wait()
    problems = [
        Problem("launch", [], *cause_and_fix(each), fatal=False) for each in result.warnings
    ]
    if not findings.get("final"):
        problems.append(_launch_problem(result, status))
        status = status or 1
    return status, findings, problems


def _launch_problem(result: RunResult, status: int) -> Problem:
    """Explain why the launch ended early. Our errors bring a fix, but a rank's death has none."""
    failure = result.failure
    if result.error or (failure and failure.kind == "refused"):
        return Problem("launch", [], *cause_and_fix(failure.summary if failure else result.error))
    if failure and failure.trace:
        print(failure.trace.text, file=sys.stderr)
    text = (
        failure.summary.rstrip(".") if failure else f"the launch ended early, with status {status}"
    )
    fix = "See the lines above; if one node is at fault, leave it out with --exclude."
    return Problem("launch", failure.hosts if failure else [], f"{text}.", fix)
