"""Keep a job alive when one of its nodes is lost. Its owner may do all of this."""

import contextlib
import re
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from ddplaunch.errors import LaunchError
from ddplaunch.ranges import compress_hosts, expand_hosts
from ddplaunch.schedulers.slurm import commands
from ddplaunch.schedulers.slurm.commands import ControllerAway, Record

_RETRY_S = 2


def hosts_in(record: Mapping[str, str], field: str = "NodeList") -> Sequence[str]:
    with contextlib.suppress(ValueError):  # (null), if there are none
        return expand_hosts(record.get(field, ""))
    return ()


def shrink(job_id: str, hosts: Collection[str], env: Mapping[str, str]) -> None:
    """Without these nodes, the job is not ended when Slurm marks them DOWN."""
    for part in commands.show_job(job_id, env):
        held = hosts_in(part)
        kept = [host for host in held if host not in hosts]
        if part["JobState"] in commands.RUNNING and len(kept) < len(held):
            name = part["JobId"] if "HetJobId" in part else job_id
            update = ["scontrol", "update", f"JobId={name}", f"NodeList={compress_hosts(kept)}"]
            with tempfile.TemporaryDirectory() as folder:  # it writes two scripts where it runs
                commands.call(update, env, folder=folder)


def drop(
    job_id: str, hosts: Sequence[str], env: Mapping[str, str], say: Callable[[str], None]
) -> None:
    while True:
        try:
            return shrink(job_id, hosts, env)
        except ControllerAway:  # meanwhile it marks no node DOWN either
            time.sleep(_RETRY_S)
        except LaunchError as error:
            return say(
                f"warning: Slurm does not let job {job_id} give up {compress_hosts(hosts)} "
                f"({str(error).splitlines()[-1].rstrip('.')}). The run goes on, but once that node "
                "is DOWN, Slurm requeues or ends the job. Submit with --no-kill to keep it."
            )


def held_hosts(parts: Sequence[Record], requeues: int) -> set[str]:
    """Empty unless this start of the job is still running."""
    running = (p for p in parts if p["JobState"] in commands.RUNNING)
    return {
        host for part in running if int(part["Restarts"]) <= requeues for host in hosts_in(part)
    }


def has_stopped_answering(host: str, env: Mapping[str, str]) -> bool:
    with contextlib.suppress(LaunchError):
        return bool(re.search(r"\bState=\S*(DOWN|NOT_RESP|\*)", commands.show("node", host, env)))
    return False


def log_of_lost_shell(job_id: str, host: str, env: Mapping[str, str]) -> str | None:
    """The job's log, if its batch script ran on `host`, so that nothing else can write there."""
    with contextlib.suppress(LaunchError):
        shown = commands.show("job", job_id, env)
        if any(job.get("BatchHost") == host for job in commands.parse_jobs(shown, job_id)[:1]):
            return next(iter(re.findall(r"(?m)^   StdErr=(/.*)$", shown)), None)
    return None
