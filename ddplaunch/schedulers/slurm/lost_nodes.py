"""Take lost nodes out of a job, and keep it off them after a requeue if it can do without them.

This needs no more than the rights of the job's owner.
"""

import re
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError
from ddplaunch.base.ranges import compress_hosts, expand_hosts
from ddplaunch.schedulers.slurm import commands
from ddplaunch.schedulers.slurm.commands import Record

_IN_SERVICE = re.compile(r"(idle|alloc\w*|mix\w*|comp\w*|reserved|planned)[-+~#%]?")
_EXCLUDES_AFTER_SHRINKING = 24  # Slurm 22.05 refuses to exclude a node after shrinking.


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


class Node(NamedTuple):
    name: str
    gres: str
    features: str
    cpus: int
    memory: int
    in_service: bool


def parse_nodes(output: str) -> list[Node]:
    rows = (line.split("|") for line in output.splitlines() if line.count("|") == 5)
    return [
        Node(
            name=name,
            gres=re.sub(r"\(S:[^)]*\)", "", gres),
            features=features,
            cpus=int(cpus),
            memory=int(memory),
            in_service=bool(_IN_SERVICE.fullmatch(state)),
        )
        for name, gres, features, cpus, memory, state in rows
    ]


def why_needed(
    job: Record, had: Collection[str], lost: Collection[str], nodes: Sequence[Node]
) -> str | None:
    """Return why the job needs the `lost` nodes, or None if it can do without them.

    Only nodes that are like those it `had` count as replacements.
    """
    if "HetJobId" in job:
        return "the job is heterogeneous"
    if set(lost) & set(hosts_in(job, "ReqNodeList")):
        return "the job asks for it by name"
    own, barred = [n for n in nodes if n.name in had], {*lost, *hosts_in(job, "ExcNodeList")}
    any_features = job.get("Features", "(null)") == "(null)"

    def will_do(node: Node) -> bool:
        return any(
            (node.gres == each.gres and (any_features or node.features == each.features))
            and (node.cpus >= each.cpus and node.memory >= each.memory)
            for each in kinds
        )

    kinds = {each._replace(name="") for each in own}
    size = len(had)
    left = sum(n.in_service and n.name not in barred and will_do(n) for n in nodes)
    return f"the job needs {size} nodes, and only {left} others would do" if left < size else None


class Exclusion:
    """The steps before and after a requeue that keep the job off its lost nodes.

    Slurm takes a new ExcNodeList only right after the requeue. A job that keeps its dead node stays
    COMPLETING until that is DOWN, and so cannot start on it again.
    """

    def __init__(
        self, job_id: str, lost: Sequence[str], env: Mapping[str, str], say: Callable[[str], None]
    ) -> None:
        self._job_id, self._lost, self._env, self._say = job_id, lost, env, say
        self._excluded: list[str] = []

    def before_requeue(self, job: Record) -> None:
        if not self._lost:
            return
        # Take the nodes with which the job started, since it comes back at that size.
        had = hosts_in(self._env, "SLURM_JOB_NODELIST") or hosts_in(job)
        try:
            reason = why_needed(job, had, self._lost, self._nodes(job))
        except LaunchError as error:
            reason = str(error).rstrip(".")
        if reason:
            self._say(f"{compress_hosts(self._lost)} is not excluded: {reason}")
            return
        self._excluded = [*hosts_in(job, "ExcNodeList"), *self._lost]
        with ignoring(LaunchError):
            found = re.search(r"\d+", commands.call(["scontrol", "--version"], self._env))
            if found and int(found[0]) >= _EXCLUDES_AFTER_SHRINKING:
                shrink(self._job_id, self._lost, self._env)

    @property
    def words(self) -> str:
        return f", without {compress_hosts(self._lost)}" if self._excluded else ""

    def after_requeue(self) -> None:
        if not self._excluded:
            return
        update = [f"JobId={self._job_id}", f"ExcNodeList={compress_hosts(self._excluded)}"]
        try:
            commands.insist(["scontrol", "update", *update], self._env)
        except LaunchError as error:
            self._say(
                f"warning: Slurm did not exclude {compress_hosts(self._lost)} "
                f"({str(error).rstrip('.')}). Run `scontrol update {' '.join(update)}`."
            )

    def _nodes(self, job: Record) -> list[Node]:
        listing = ["sinfo", "-hN", f"--partition={job['Partition']}", "-o", "%N|%G|%f|%c|%m|%T"]
        env = {name: value for name, value in self._env.items() if not name.startswith("SINFO_")}
        nodes = parse_nodes(commands.call(listing, env))
        if reservation := job.get("Reservation"):
            found = re.search(r"\bNodes=([^\s(]+)", commands.show("reservation", reservation, env))
            reserved = set(expand_hosts(found[1]) if found else ())
            return [node for node in nodes if node.name in reserved]
        return nodes
