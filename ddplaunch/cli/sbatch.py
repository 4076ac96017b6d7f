"""`ddplaunch sbatch` writes a job file, and submits it if asked."""

import json
import os
import sys
from collections.abc import Mapping

from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError, UsageError, say
from ddplaunch.jobs.history import drafts, submission
from ddplaunch.jobs.history.follow import follow
from ddplaunch.jobs.history.job_index import JobIndex
from ddplaunch.jobs.history.records import JobRecord
from ddplaunch.jobs.jobfile.settings import read_flags
from ddplaunch.jobs.jobfile.submit import Submission, check

HELP = """\
usage: ddplaunch sbatch [options] [script [args]]
       ddplaunch sbatch --submit [sbatch's options] job.sbatch [args]

Print a Slurm job file that runs the script on every GPU of the job:

  ddplaunch sbatch --nodes 2 --gpus-per-node 4 --time 12h train.py --lr 3e-4

what to do with it:
  -o, --write FILE     write it to FILE; with --force, over a different file too
  --check              ask Slurm whether it would accept the job
  --submit             submit it, and keep a copy beside the log; --json prints the id as JSON
  --follow             submit it, stream the log, and exit with the job's status

the job:
  --config FILE        read settings from a YAML file; flags beat it
  -N, --nodes N        --gpus-per-node N    --cpus-per-gpu N    --mem 64G
  -t, --time 1h30m     -p, --partition P    -A, --account A     -J, --job-name NAME
  -a, --array 0-7      --output LOG         and sbatch's other long options
  --sbatch NAME[=V]    any other #SBATCH line, such as one that your site adds
  --drop NAME          leave a #SBATCH line out, such as signal or requeue
  --sweep KEY=A,B      one array task for each combination; adds --KEY A to the script's arguments
  --pack RANKS         run the sweep inside this one job, with so many ranks for each task
  --placeholders       fill in {job}, {task}, {name} and swept keys in the script's arguments
  --no-snapshot        run the code as it is at the job's start, and not as it was submitted
  --snapshot[=SIZE]    freeze the code for a file that is only written too; the limit is 100M
  --requeue-on time-limit,hang,lost-node    --spare-nodes N    --nnodes MIN:MAX    --node-timeout S
  --setup LINE         a line of shell to run first, such as 'module load cuda'
  --on-success LINE    a line of shell to run once, after the run has succeeded
  --env NAME=VALUE     a variable for the job
  --python PATH        the job's Python (default: this one)
  --template FILE      your own Jinja template
  --device cpu         and the launcher's other options (see ddplaunch --help)

Defaults for your site go in ~/.config/ddplaunch/site.yaml, which takes the keys of --config.
"""


def main(arguments: list[str], env: Mapping[str, str]) -> int:
    actions, flags = read_flags(arguments)
    if "help" in actions:
        print(HELP, end="")
        return 0
    if "json" in actions and ("submit" not in actions or "follow" in actions):
        raise UsageError("--json describes a submission. Give it with --submit, and no --follow.")
    is_sent = "submit" in actions or "follow" in actions
    draft = drafts.from_layers(flags, actions.get("config"), is_sent, "check" in actions, env)
    data, target = draft.text.encode(errors="surrogateescape"), actions.get("write")
    try:
        if target is not None and "force" not in actions:
            _require_no_other_file(target, data)
        if "check" in actions:
            check(draft.text, env)
            say("Slurm would accept this job.")
        if target is not None:
            _write(target, data)
            draft = draft._replace(new_snapshot=None)  # The file needs it, whatever Slurm says.
    except BaseException:
        draft.discard()
        raise
    if is_sent:
        job, sent = submission.send(draft, env)
        return announce(job, sent, env, "follow" in actions, "json" in actions)
    if "check" in actions:
        draft.discard()
    elif target is None:
        sys.stdout.buffer.write(data)
    return 0


def _require_no_other_file(path: str, data: bytes) -> None:
    if not os.path.isfile(path):
        return
    with ignoring(OSError), open(path, "rb") as file:
        if file.read(len(data) + 1) == data:
            return
    raise UsageError(f"{path} exists, with other contents. Add --force to replace it.")


def _write(path: str, data: bytes) -> None:
    try:
        with open(path, "wb") as file:
            file.write(data)
    except OSError as error:
        raise LaunchError(f"cannot write {path}: {error.strerror}. Give -o another path.") from None


def announce(
    record: JobRecord, job: Submission, env: Mapping[str, str], following: bool, as_json: bool
) -> int:
    """Print a new job's id and paths, follow it if asked, and return the command's status."""
    logs = [log.path(job.placeholders) for log in job.logs]
    kept = str(job.kept_file) if job.kept_file else None
    lines = [f"Submitted batch job {job.job_id}"] + [f"Log: {log}" for log in logs]
    if kept:
        lines.append(f"Job file: {kept}")
    if as_json:
        lines = [json.dumps({"version": 1, "job_id": job.job_id, "logs": logs, "job_file": kept})]
    try:
        # While following, standard output is the log alone.
        out = sys.stderr if following else sys.stdout
        out.buffer.write(os.fsencode("\n".join(lines) + "\n"))
        out.flush()
        return follow(record, JobIndex(env)) if following else 0
    except (KeyboardInterrupt, BrokenPipeError) as reason:
        # Python flushes standard output again at exit, which a closed pipe would fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        say(f"detached; job {job.job_id} goes on. To cancel it: scancel {job.job_id}")
        return 130 if isinstance(reason, KeyboardInterrupt) else 141
