"""`ddplaunch resubmit JOB [--failed]` submits a job again."""

from collections.abc import Mapping, Sequence

from ddplaunch.base.errors import LaunchError
from ddplaunch.cli.parser import command_parser
from ddplaunch.cli.sbatch import announce
from ddplaunch.jobs.history.submission import resubmit


def main(arguments: Sequence[str], env: Mapping[str, str]) -> int:
    parser = command_parser("resubmit", "Submit a job again, with the same job file and code.")
    failed = "only the tasks that ended without completing"
    parser.add_argument("--failed", action="store_true", help=failed)
    then = parser.add_mutually_exclusive_group()
    then.add_argument("--follow", action="store_true", help="stream the log, as sbatch --follow")
    then.add_argument("--json", action="store_true", help="print the new id as JSON")
    parsed = parser.parse_args(arguments)
    if not (sent := resubmit(parsed.job, parsed.failed, env)):
        raise LaunchError(
            f"nothing was submitted: all of job {parsed.job} has completed, is still to end, or "
            "has been resubmitted. See `ddplaunch status`."
        )
    return announce(sent, env, parsed.follow, parsed.json)
