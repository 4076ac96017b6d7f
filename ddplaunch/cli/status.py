"""`ddplaunch status [JOB]` shows recent runs, or one job."""

import json
import sys
from collections.abc import Mapping, Sequence

from ddplaunch.base.errors import say
from ddplaunch.cli.parser import command_parser
from ddplaunch.jobs.history import table
from ddplaunch.jobs.history.job_index import RECENT_JOBS, JobIndex


def main(arguments: Sequence[str], env: Mapping[str, str]) -> int:
    parser = command_parser("status", "Show your recent runs, and why those that failed did.", "?")
    parser.add_argument("--all", action="store_true", help=f"not only the last {RECENT_JOBS} jobs")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parsed = parser.parse_args(arguments)
    index = JobIndex(env)
    if parsed.job is None:
        tasks, details = index.tasks(index.recent(parsed.all)), []
    else:
        job, tasks = index.find(parsed.job)
        details = ["", *table.details(job, tasks)]
    for cluster in sorted({task.job.cluster for task in tasks} & index.silent.keys() - {""}):
        cause = str(index.silent[cluster]).splitlines()[-1]
        say(f"warning: the jobs on {cluster} are shown from their records alone: {cause}")
    if parsed.json:
        print(json.dumps(table.as_json(tasks)))
    elif tasks:
        text = "\n".join([table.table(tasks), *details, ""])
        sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "replace"))
    else:
        say("no runs are recorded yet. Start one with `ddplaunch sbatch --submit train.py`.")
    return 0
