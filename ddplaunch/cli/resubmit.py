"""`ddplaunch resubmit JOB [--failed]` submits a job again."""

from collections.abc import Mapping, Sequence

from ddplaunch.base.errors import UsageError
from ddplaunch.cli.parser import command_parser
from ddplaunch.cli.sbatch import announce
from ddplaunch.jobs.history.resubmission import resubmit
from ddplaunch.jobs.jobfile import directives
from ddplaunch.jobs.jobfile.settings import combine, read_flags


def main(arguments: Sequence[str], env: Mapping[str, str]) -> int:
    parser = command_parser("resubmit", "Submit a job again, with the same job file and code.")
    parser.allow_abbrev = False
    parser.epilog = "sbatch's options, such as --time 4h or --mem 64G, change the new job."
    parser.add_argument("--failed", action="store_true", help="only the tasks that have failed")
    new_code = "run today's code, and the job file as it is now"
    parser.add_argument("--new-code", action="store_true", help=new_code)
    then = parser.add_mutually_exclusive_group()
    then.add_argument("--follow", action="store_true", help="stream the log, as sbatch --follow")
    then.add_argument("--json", action="store_true", help="print the new id as JSON")
    ours, theirs = _divide(arguments)
    parsed, flags = parser.parse_args(ours), combine([read_flags(theirs)[1]])
    if "array" in flags.sbatch:
        raise UsageError(f"--array would change the tasks. Name some, as in '{parsed.job}_[0-3]'.")
    job, sent = resubmit(parsed.job, parsed.failed, parsed.new_code, flags, env)
    return announce(job, sent, env, parsed.follow, parsed.json)


def _divide(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return our own words, and those for sbatch, which may stand before the job or after it."""
    ours, theirs, words = list[str](), list[str](), iter(arguments)
    for word in words:
        flag, equals, _ = word.partition("=")
        name = flag[2:].replace("_", "-") if flag[:2] == "--" else directives.SHORT.get(flag[:2])
        if name not in (*directives.KNOWN, "sbatch", "drop"):
            ours.append(word)
            continue
        is_whole = (
            equals
            or (flag[:2] != "--" and flag[2:])
            or name in directives.KNOWN - directives.WITH_VALUE
        )
        theirs += [word] if is_whole else [word, next(words, "--")]
    return ours, theirs
