"""What the rest of ddplaunch may know of a scheduler. The defaults describe having none."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from ddplaunch.detect.machine import Grant
from ddplaunch.options import Options

Delivery = Literal["sent", "no agents", "try again"]


class Task(NamedTuple):
    """One of several processes that a scheduler started together."""

    identity: str  # equal for all of them, and for no others
    name: str  # of them all, as in "Slurm step 812.0"
    rank: int
    rank_variable: str  # the one that says so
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


class Shell(NamedTuple):
    """A process that holds an allocation, but is none of its tasks."""

    reason: str
    in_place: bool = False  # it runs the ranks itself; else it starts an agent on each node
    tasks: int = 0  # that were asked for, if in place


class Starter(NamedTuple):
    """The command with which a shell starts an agent on each node."""

    command: list[str]
    env: dict[str, str]
    tasks_per_node: list[int]  # zeros where each node's GPUs decide
    gpus: int
    carries_output: bool  # the agents' output comes back through it
    passes_signals: bool = False  # to every agent


class RankPlace(NamedTuple):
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
    without_shell: str = ""  # for a run that may lose nodes, in tasks that we did not start


# The members of Scheduler that are about the allocation, whoever has started the tasks in it.
JOB_MEMBERS = (
    *("job_id", "requeues", "run_id", "log_folder", "shares_folder", "rank_variables"),
    *("grace_s", "kill_wait_s", "requeue", "is_preempted", "seconds_left", "is_requeue_due"),
    *("holds", "has_lost", "log_of_lost_shell", "cancel", "job_words"),
)


class Scheduler:
    job_id = ""  # empty unless this process runs in an allocation, whose GPUs alone are ours
    requeues = 0
    signals_every_process = False  # so ranks may have had a signal before we pass it on
    stands_by = False  # another task runs this command for the whole node
    unjoinable: str | None = None  # the variable of a launcher whose processes we cannot join
    advice = Advice()

    @property
    def task(self) -> Task | None:
        return None

    def grant(self) -> Grant:
        return Grant()

    def job_words(self) -> list[str]:
        """For the start-up line."""
        return []

    def run_id(self) -> str | None:
        """An id that outlasts requeues."""
        return None

    def log_folder(self, pattern: str) -> str:
        """--log-dir, with the scheduler's placeholders filled in."""
        return pattern

    def shares_folder(self, pattern: str) -> bool:
        """Whether sibling jobs that were given this --log-dir are likely to write there too."""
        return False

    def rank_variables(self, place: RankPlace, rewrite: bool) -> Mapping[str, object]:
        """Its own variables, rewritten to agree with the rank that we have given."""
        return {}

    def has_set(self, variable: str) -> bool:
        """Whether the variable came with the job, and so from no launcher inside it."""
        return False

    def lead_names(self) -> Iterable[str]:
        """More names or addresses at which the lead may be. It may block."""
        return ()

    def idle_tasks_warning(self) -> str | None:
        """For init() in a process that runs alone."""
        return None

    def grace_s(self, options: Options) -> float:
        """How long ranks may go on after a TERM from outside, once one of them has failed."""
        return options.shutdown_timeout

    def kill_wait_s(self) -> float | None:
        """Asked after a TERM: how long after it KILL will come, if it will. It may block."""
        return None

    def requeue(
        self, max_requeues: int, say: Callable[[str], None], leave_out: Sequence[str] = ()
    ) -> int:
        """Returns the exit status, which is 0 only if the job will run again. It may block."""
        say("not requeued: this is no Slurm job. Run the same command again to resume.")
        return 1

    def is_preempted(self) -> bool:
        """Whether the job is in the grace time of a pre-emption. It may block."""
        return False

    def seconds_left(self) -> float | None:
        """Until the time limit, or the end of a grace time; None if not known. It may block."""
        return None

    def is_requeue_due(self, at_time_limit: bool) -> bool:
        """Asked after a TERM: whether the scheduler owes the job a requeue, or else, given
        `at_time_limit`, whether the time limit or pre-emption sent it. It may block.
        """
        return False

    # When a node is lost. Each of these may block.

    def holds(self, host: str, without: str = "") -> bool | None:
        """Whether the scheduler answers, and says that the job runs on `host` but not `without`.

        None if there is no way to ask.
        """
        return None

    def has_lost(self, host: str) -> bool:
        """Whether the scheduler too gets no answer from it."""
        return False

    def log_of_lost_shell(self, host: str) -> str | None:
        """The job's log file, if the job's own script ran on `host`."""
        return None

    def cancel(self) -> None:
        pass

    # For a shell. A scheduler that returns none needs none of the methods after this one.

    def shell(self) -> Shell | None:
        return None

    def shell_warning(self) -> str | None:
        return None

    def without_starter(self) -> Shell | None:
        """What a shell does if the starting command is missing here; None if it is there."""
        return None

    def starter(self, options: Options, agent: Sequence[str]) -> Starter:
        raise NotImplementedError

    def signal_agents(self, starter_pid: int, number: int) -> Delivery:
        """It may block."""
        raise NotImplementedError

    def drop_nodes(self, hosts: Sequence[str], say: Callable[[str], None]) -> None:
        """Take lost nodes out of the job, which is to go on. It may block."""

    def sift(self, stderr: bytes) -> tuple[bytes, bytes]:
        """Split the starter's lines into those to show, and those that blame nodes at random."""
        return stderr, b""
