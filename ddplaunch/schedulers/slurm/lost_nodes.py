"""Keep a job alive when one of its nodes is lost. This needs no more than its owner's rights."""

import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from ddplaunch.base.debug import debug, ignoring
from ddplaunch.base.errors import LaunchError
from ddplaunch.base.ranges import compress_hosts, expand_hosts
from ddplaunch.schedulers.slurm import commands
from ddplaunch.schedulers.slurm.commands import ControllerAway

_RETRY_S = 2


def hosts_in(record: Mapping[str, str], field: str = "NodeList") -> Sequence[str]:
    with ignoring(ValueError):  # Slurm writes (null) if there are none.
        return expand_hosts(record.get(field, ""))
    return ()


def shrink(job_id: str, hosts: Collection[str], env: Mapping[str, str]) -> None:
    """Take nodes out of the job, so that it is not ended when Slurm marks them DOWN."""
    for part in commands.show_job(job_id, env):
        held = hosts_in(part)
        kept = [host for host in held if host not in hosts]
        if part["JobState"] in commands.RUNNING and len(kept) < len(held):
            name = part["JobId"] if "HetJobId" in part else job_id
            update = ["scontrol", "update", f"JobId={name}", f"NodeList={compress_hosts(kept)}"]
            with tempfile.TemporaryDirectory() as folder:
                # scontrol writes two scripts where it runs.
                commands.call(update, env, folder=folder)


def drop(
    job_id: str, hosts: Sequence[str], env: Mapping[str, str], say: Callable[[str], None]
) -> None:
    """Shrink the job, retrying while the controller is away, and warn if Slurm refuses."""
    while True:
        try:
            return shrink(job_id, hosts, env)
        except ControllerAway as error:  # While it is away, it marks no node DOWN either.
            debug(f"cannot shrink the job yet: {error}")
            time.sleep(_RETRY_S)
        except LaunchError as error:
            return say(
                f"warning: Slurm does not let job {job_id} give up {compress_hosts(hosts)} "
                f"({str(error).splitlines()[-1].rstrip('.')}). The run goes on, but once that node "
                "is DOWN, Slurm requeues or ends the job. Submit with --no-kill to keep it."
            )
