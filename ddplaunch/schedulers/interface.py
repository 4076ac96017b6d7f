"""Define what the rest of ddplaunch may know of a scheduler. The defaults describe having none."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from ddplaunch.base.options import Placement, Recovery
from ddplaunch.detect.machine import Grant

Delivery = Literal["sent", "no agents", "try again"]
# This says why the scheduler has sent TERM. With "owed", it has promised the job a requeue.
Ending = Literal["out of time", "owed"]


class Task(NamedTuple):
    """One of several processes that a scheduler started together."""

    identity: str  # equal for all of them, and for no others
    name: str  # the name of the whole set, as in "Slurm step 812.0"
    rank: int
    rank_variable: str  # the variable that gives the rank
    size: int
    local_rank: int
    local_size: int
    one_per_node: bool
    leads: bool
    node_rank: int | None = None
    hosts: Mapping[str, int] = {}  # each node's tasks, the lead's first; empty if not known
    job_tasks: int = 0  # on this node, in a step that we started; 0 if none were asked for

    @property
    def on_one_host(self) -> bool:
        return self.local_size == self.size


class Nodes(NamedTuple):
    """The nodes of a job whose scheduler starts no tasks that we can join."""

    scheduler: str
    size: int
    hosts: Sequence[str]  # empty if they are not known
    place: int | None  # this node's, if it is known
    runs_everywhere: bool  # whether the command has been started on each of them
    job: str


class Shell(NamedTuple):
    """A process that holds an allocation, but is none of its tasks."""

    reason: str
    in_place: bool = False  # whether it runs the ranks itself, and starts no agents
    tasks: int = 0  # the tasks that were asked for, if it runs in place


class Starter(NamedTuple):
    """The command with which an outer launcher starts an agent on each node."""

    command: list[str]
    env: dict[str, str]
    tasks_per_node: list[int]  # zeros where each node's GPUs decide
    gpus: int
    carries_output: bool  # whether the agents' output comes back through it


class RankPlace(NamedTuple):
    """One rank's place in the run, from which the scheduler's variables are set."""

    rank: int
    local_rank: int
    world_size: int
    node_ranks: Sequence[int]
    ranks_per_node: str
    node_rank: int
    nodes: int
    hosts: str  # by node rank; empty if they are those that the scheduler started


class Advice(NamedTuple):
    """The parts of our hints that depend on the scheduler."""

    leave_out: str = "leave that host out"
    more_memory: str = "Load less, or run fewer ranks on it"
    more_cpus: str = "Give it more"
    who_kills: str = "a container's memory limit does so"
    who_terminates: str = "`kill`, `timeout` and container runtimes send it"
    find_lead: str = ""
    # This is for a run that may lose nodes, in tasks that we did not start.
    without_outer_launcher: str = ""


class WarningPlan(NamedTuple):
    """When we warn the ranks by our own clock, if no warning has come by then."""

    number: int = 0  # the signal that the job has asked for; with 0, only listeners are warned
    ahead_s: float = 0  # before the job's end; with 0, there is no warning
    cut_s: float = 0  # the job may be ended this long before its limit, by its own signal


class JobControl:
    """The calls to the scheduler's controller. Each may block, so use a thread."""

    def node_address(self, host: str) -> str:
        return ""

    def kill_wait_s(self) -> float | None:
        """After a TERM, return how long after it KILL will come, or None if it will not."""
        return None

    def seconds_left(self) -> float | None:
        """Return the time until the limit or the end of a grace time, if that is known."""
        return None

    def plan_warning(self) -> WarningPlan:
        return WarningPlan()

    def end_script(self) -> None:
        """After a requeue, see to it that nothing more of the job's script runs."""

    def may_be_requeued(self) -> bool:
        return False

    def is_preempted(self) -> bool:
        """Tell whether the job is in the grace time of a pre-emption."""
        return False

    def why_ending(self) -> Ending | None:
        """After a TERM, say whether the time limit or pre-emption has sent it."""
        return None

    def requeue(
        self, max_requeues: int, say: Callable[[str], None], leave_out: Sequence[str]
    ) -> int:
        """Requeue the job. Return the exit status, which is 0 only if the job will run again."""
        say("not requeued: this is no Slurm job. Run the same command again to resume.")
        return 1

    def cancel(self) -> None:
        pass

    def job_has_node(self, host: str, without: str = "") -> bool | None:
        """Tell whether the job runs on `host` but not on `without`; None if we cannot ask."""
        return None

    def has_lost(self, host: str) -> bool:
        """Tell whether the scheduler too gets no answer from this host."""
        return False

    def log_of_lost_script(self, host: str) -> str | None:
        """Return the job's log file, if the job's own script ran on `host`."""
        return None

    def drop_nodes(self, hosts: Sequence[str], say: Callable[[str], None]) -> None:
        """Take lost nodes out of the job, which is to go on."""


class StepStarter:
    """The means by which an outer launcher starts an agent on each node, and signals them."""

    def without_command(self) -> Shell | None:
        """Say what to do if the starting command is missing here, or return None if it is there."""
        return None

    def plan(self, placement: Placement, recovery: Recovery, agent: Sequence[str]) -> Starter:
        raise NotImplementedError

    def signal_agents(self, starter_pid: int, number: int) -> Delivery:
        """Have the scheduler deliver a signal. This may block."""
        raise NotImplementedError

    def filter_srun_errors(self, stderr: bytes) -> tuple[bytes, bytes]:
        """Split the starter's lines into those to show, and those that blame nodes at random."""
        return stderr, b""


class Allocation:
    """The facts of the job that this process runs in. None of its methods blocks."""

    job_id = ""  # empty unless this process runs in an allocation, whose GPUs alone are ours
    requeues = 0
    signals_every_process = False  # If so, ranks may have had a signal before we pass it on.
    stands_by = False  # whether another task runs this command for the whole node
    unjoinable: str | None = None  # the variable of a launcher whose processes we cannot join
    nodes: Nodes | None = None
    grace_s: float | None = None  # for ranks to stop after a TERM, in place of --shutdown-timeout
    lead_names: Sequence[str] = ()  # more names or addresses at which the lead may be
    advice = Advice()
    job = JobControl()
    steps = StepStarter()

    @property
    def task(self) -> Task | None:
        return None

    def shell(self) -> Shell | None:
        """Describe this process if it holds the allocation but is none of its tasks."""
        return None

    def grant(self) -> Grant:
        return Grant()

    def memory_bytes(self) -> int | None:
        """Return the job's memory on this node: 0 if that is not known, None if there is no job."""
        return None

    def job_words(self) -> list[str]:
        """Describe the job for the start-up line."""
        return []

    def job_name(self) -> str | None:
        """Name the job for a message, as in `job 812_3`."""
        return None

    def array_id(self) -> str | None:
        """Return an id that the tasks of one array share."""
        return None

    def array_task(self) -> str:
        return ""

    def run_id(self) -> str | None:
        """Return an id that outlasts requeues."""
        return None

    def log_folder(self, pattern: str) -> str:
        """Fill in the scheduler's placeholders in --log-dir."""
        return pattern

    def shares_folder(self, pattern: str) -> bool:
        """Tell whether sibling jobs with this --log-dir are likely to write there too."""
        return False

    def rank_variables(self, place: RankPlace, rewrite: bool) -> Mapping[str, object]:
        """Return the scheduler's variables for a rank, rewritten to agree with it if asked."""
        return {}

    def has_set(self, variable: str) -> bool:
        """Tell whether the variable came with the job, and so from no launcher inside it."""
        return False

    def idle_tasks_warning(self) -> str | None:
        """Return a warning for init() in a process that runs alone in a larger job."""
        return None
