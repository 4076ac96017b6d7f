"""Define the launcher's options, in one table behind the flags, their variables and the help."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ddplaunch.base import debug, parsing
from ddplaunch.base.errors import UsageError
from ddplaunch.base.processes import OUTER_VARIABLE, WARNING_SIGNALS
from ddplaunch.base.wire import record

# In each part, `sources` has the flag or variable behind each field that was set.


class Placement(NamedTuple):
    """The options that say on which nodes and devices the ranks run, and how many of them."""

    sources: Mapping[str, str] = {}
    nproc_per_node: int | str | None = None
    device: str = "auto"
    devices: tuple[int | None, ...] | None = None
    virtual_local_rank: bool = False
    backend: str | None = None
    numa_binding: str | None = None
    nnodes: int | None = None  # the maximum, if --nnodes is a range
    min_nodes: int | None = None  # the minimum, if it is below the maximum
    spare_nodes: int = 0
    node_rank: int | None = None
    standalone: bool = False
    hosts: tuple[str, ...] = ()
    srun_args: tuple[str, ...] = ()
    run_in: tuple[str, ...] = ()
    pack: int = 0  # the ranks of each task of a sweep that shares the job


class Startup(NamedTuple):
    """The options that say how a rank's process starts the script."""

    sources: Mapping[str, str] = {}
    module: bool = False
    no_python: bool = False
    init: str = "auto"
    start: str = "auto"
    preload: tuple[str, ...] = ("auto",)
    placeholders: bool = False
    ignore_signals: tuple[int, ...] = WARNING_SIGNALS
    slurm_variables: str = "ranks"
    role: str = "default"
    sweep: str = ""  # with a NUL between the flags
    sweep_file: str = ""
    tasks: str = ""


class Network(NamedTuple):
    """The options that say how the nodes find and reach one another."""

    sources: Mapping[str, str] = {}
    interface: tuple[str, ...] = ()
    port_range: range | None = None
    join_timeout: float = 600
    master_addr: str | None = None
    master_port: int | None = None
    local_addr: str | None = None
    rdzv_endpoint: parsing.Endpoint | None = None
    rdzv_id: str = "none"
    rdzv_backend: str = "static"  # Any other backend may overrule --node-rank.
    last_call: float = 5  # seconds to wait for more hosts, once the minimum has joined


@record
class Recovery(NamedTuple):
    """The options that say when a run has failed, and what is done about it."""

    sources: Mapping[str, str] = {}
    watch: bool = True
    resume: bool = True
    save_every: float | None = None
    timeout: float | None = None
    shutdown_timeout: float = 30
    node_timeout: float = 40
    stall_timeout: float | None = None
    requeue_on: Sequence[str] = ()
    max_restarts: int = 0
    max_requeues: int = 100
    verify: bool = False
    verify_skip: Sequence[str] = ()
    outlives_nodes: bool = False  # whether a lost node's ranks may be started again elsewhere


class Logging(NamedTuple):
    """The options that say what is printed, and where."""

    sources: Mapping[str, str] = {}
    log_dir: str | None = None
    tag_output: bool = False
    tag_template: str | None = None
    tee: Mapping[int | None, tuple[int, ...]] = {}
    redirects: Mapping[int | None, tuple[int, ...]] = {}
    local_ranks_filter: tuple[int, ...] | None = None
    quiet: bool = False
    debug: bool = False
    dry_run: bool = False
    json: bool = False


class Options(NamedTuple):
    placement: Placement = Placement()
    startup: Startup = Startup()
    network: Network = Network()
    recovery: Recovery = Recovery()
    logging: Logging = Logging()
    idle: tuple[str, ...] = ()  # a warning for each setting that has no effect


_PARTS: tuple[Any, ...] = (Placement, Startup, Network, Recovery, Logging)


class Option(NamedTuple):
    parse: Callable[[str], Any]
    metavar: str  # empty for a switch
    help: str
    torchrun: bool = False  # whether torchrun has it too, so that PET_<NAME> sets it
    short: str | None = None
    field: str | None = None  # the field that it sets, if that differs from the option's name
    idle: bool = False  # whether it has no effect; its help is then printed as a warning


def _start_method(text: str) -> str:
    return parsing.one_of("spawn", "fork", "forkserver")(text).removesuffix("server")


def _idle(metavar: str, instead: str) -> Option:
    return Option(str, metavar, f"no effect. {instead}", torchrun=True, idle=True)


CHECKS = "replicas same-data same-order not-finite untrained stale-gradients lost-gradients".split()
_numa_modes = parsing.one_of("node", "socket", "exclusive", "core-complex")
_requeue_causes = parsing.several(parsing.one_of("time-limit", "hang", "lost-node"))
_switch, _streams = parsing.switch, parsing.streams

# fmt: off
GROUPS: dict[str, dict[str, Option]] = {
    "ranks and devices": {
        "nproc-per-node": Option(parsing.process_count, "N|gpu|cpu|auto",
            "ranks on each node (default: the job's tasks, else the GPUs, else 1)", True),
        "device": Option(parsing.one_of("auto", "cuda", "cpu"), "auto|cuda|cpu",
            "kind of device; cpu keeps the number of ranks"),
        "devices": Option(parsing.several(parsing.device), "0,0,1,cpu",
            "one device for each local rank"),
        "virtual-local-rank": Option(_switch, "",
            "show each rank its own GPU only, with LOCAL_RANK=0", True),
        "numa-binding": Option(_numa_modes, "node|socket|exclusive|core-complex",
            "run each rank on the CPUs next to its GPU", True),
        "backend": Option(parsing.nonempty, "NAME",
            "any backend that torch takes (default: nccl on GPUs, else gloo)"),
    },
    "starting the script": {
        "module": Option(_switch, "", "run a module, as python -m does", True, "-m"),
        "no-python": Option(_switch, "", "run any program", True),
        "init": Option(parsing.one_of("auto", "always", "never"), "auto|always|never",
            "start the process group before the script (auto: unless it starts its own)"),
        "start": Option(parsing.one_of("auto", "fork", "spawn"), "auto|fork|spawn",
            "fork ranks after one import of torch, or start each afresh"),
        "preload": Option(parsing.preload, "auto|none|MODULE,...",
            "more modules to import once on each node; none leaves torch alone"),
        "ignore-signals": Option(parsing.warning_signals, "USR1,USR2|none",
            "the warnings that do not kill a rank which has no handler (default: both)"),
        "slurm-variables": Option(parsing.one_of("ranks", "keep"), "ranks|keep",
            "rewrite Slurm's task variables to describe the ranks, or keep them"),
        "placeholders": Option(_switch, "",
            "fill in {job}, {task}, {name} and swept keys in the script's arguments"),
        "run-in": Option(parsing.words, "COMMAND",
            "run each node's agent inside this, such as 'apptainer exec --nv image.sif'"),
        "srun-args": Option(parsing.words, "ARGS",
            "more arguments for the srun that we start, such as a container image"),
    },
    "a sweep in one job": {
        "pack": Option(parsing.count, "RANKS", "run a sweep here, with so many ranks for a task"),
        "sweep": Option(parsing.nonempty, "KEY=A,B",
            "a task for each combination; adds --KEY A to the script's arguments"),
        "sweep-file": Option(parsing.nonempty, "FILE",
            "a task for each line, such as {\"lr\": 0.1}"),
        "tasks": Option(parsing.numbers, "0-3,7", "run only these tasks of the sweep"),
    },
    "network": {
        "interface": Option(parsing.several(parsing.nonempty), "NAME[,NAME]",
            "the interface to use; each node takes the first that it has"),
        "port-range": Option(parsing.port_range, "LO-HI", "keep our ports within this range"),
        "join-timeout": Option(parsing.seconds, "S", "timeout for the rendezvous (default: 600)"),
    },
    "failures and stopping": {
        "timeout": Option(parsing.seconds, "S",
            "timeout for a collective, in place of torch's default"),
        "watch": Option(_switch, "on|off",
            "look inside ranks for stalls, slow ranks and stacks (default: on)"),
        "stall-timeout": Option(parsing.seconds, "S",
            "fail when no rank has made progress for this long (default: only warn)"),
        "resume": Option(_switch, "on|off",
            "have Lightning and Trainer save for a requeue or a restart (default: on)"),
        "save-every": Option(parsing.seconds, "S",
            "also save this often, as in 30m (default: 30m with restarts or spares)"),
        "requeue-on": Option(_requeue_causes, "time-limit,hang,lost-node",
            "requeue the job then; time-limit covers pre-emption"),
        "node-timeout": Option(parsing.seconds, "S",
            "how long a node may be silent before it is lost (default: 40)"),
        "spare-nodes": Option(parsing.index, "N",
            "this many of the nodes wait, to take the place of one that is lost"),
        "max-restarts": Option(parsing.index, "N",
            "start all ranks again after a failure (default: 0)", True),
        "max-requeues": Option(parsing.index, "N",
            "how often the job may be queued again (default: 100)"),
        "shutdown-timeout": Option(parsing.seconds_or_zero, "S",
            "time for handlers and leftovers when a job ends (default: 30)", True),
    },
    "checking the training": {
        "verify": Option(_switch, "", "fail at the first sign of a silent training error"),
        "verify-skip": Option(parsing.several(parsing.one_of(*CHECKS)), "NAME,...",
            "turn off these checks of --verify"),
    },
    "output": {
        "log-dir": Option(parsing.nonempty, "DIR",
            "also write a file for each rank and attempt, and report.json", True),
        "tag-output": Option(_switch, "", "put the rank before each line"),
        "tee": Option(_streams, "0-3",
            "send stdout (1), stderr (2) or both (3) to files and, tagged, here", True, "-t"),
        "redirects": Option(_streams, "0-3", "send these streams to files only", True, "-r"),
        "local-ranks-filter": Option(parsing.several(parsing.index), "0,1",
            "show the output of these local ranks only", True),
        "quiet": Option(_switch, "", "print no start-up line"),
        "debug": Option(_switch, "", "check collectives and messages; log torch and the lead"),
        "dry-run": Option(_switch, "", "print the plan and its reasons, and start nothing"),
        "json": Option(_switch, "", "print the dry run, or the doctor's findings, as JSON"),
    },
    "hosts without Slurm": {
        "hosts": Option(parsing.ssh_hosts, "A,B", "start on these hosts over ssh; the first leads"),
        "nnodes": Option(parsing.node_count, "N|MIN:MAX",
            "number of nodes; with a range, the run goes on with fewer", True),
        "node-rank": Option(parsing.index, "K", "this node's rank (default: assigned)", True),
        "rdzv-endpoint": Option(parsing.endpoint, "HOST[:PORT]",
            "where the nodes meet (default port: 29400)", True),
        "rdzv-id": Option(parsing.nonempty, "ID", "a name that only this launch has", True),
        "master-addr": Option(parsing.host, "HOST", "the lead's address, as MASTER_ADDR", True),
        "master-port": Option(parsing.port_or_any, "PORT",
            "the rendezvous port, as MASTER_PORT", True),
        "local-addr": Option(parsing.host, "ADDRESS", "use the interface with this address", True),
        "standalone": Option(_switch, "", "run on this machine alone, even in a Slurm job", True),
    },
    "other flags of torchrun": {
        "role": Option(parsing.nonempty, "NAME", "sets ROLE_NAME", True),
        "start-method": Option(_start_method, "METHOD", "as --start", True, field="start"),
        "rdzv-conf": Option(parsing.rendezvous_settings, "join_timeout=S",
            "as --join-timeout; also last_call_timeout", True, field="join_timeout"),
        "rdzv-backend": Option(str, "NAME", "with c10d, --node-rank may be overruled", True),
        "monitor-interval": Option(str, "S", "not needed: a rank's death is seen at once", True),
        "run-path": Option(_switch, "", "not needed: the script runs in the rank itself", True),
        "signals-to-handle": _idle("LIST",
            "TERM, INT, HUP, QUIT, USR1 and USR2 are always passed on"),
        "logs-specs": _idle("NAME", "Use --log-dir, --tee and --redirects"),
        "event-log-handler": _idle("NAME", "--log-dir writes report.json"),
        "duplicate-stdout-filters": _idle("LIST", "Search --log-dir"),
        "duplicate-stderr-filters": _idle("LIST", "Search --log-dir"),
    },
}
# fmt: on
OPTIONS = {name: option for group in GROUPS.values() for name, option in group.items()}

# These variables of torchrun have no effect here.
_IDLE_VARIABLES = (
    "TORCHELASTIC_ENABLE_FILE_TIMER", "TORCHELASTIC_HEALTH_CHECK_PORT",
    "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT", "TORCH_ELASTIC_WORKER_IDENTICAL",
)  # fmt: skip
_TAG_VARIABLE = "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"
TORCHRUN_SETTINGS = (*_IDLE_VARIABLES, _TAG_VARIABLE)
TASKS_VARIABLE = "DDPLAUNCH_TASKS"  # A resubmission sets it, for its own job alone.
_PLAIN_VARIABLES = {
    "master-addr": "MASTER_ADDR",
    "master-port": "MASTER_PORT",
    "shutdown-timeout": "TORCH_ELASTIC_SHUTDOWN_TIMEOUT",
}


def variable_name(option: str, prefix: str = "DDPLAUNCH_") -> str:
    return prefix + option.upper().replace("-", "_")


def _given(name: str, flags: Mapping[str, str], env: Mapping[str, str]) -> tuple[str, str] | None:
    """Return the flag or variable that set an option, and its text. A flag beats a variable."""
    found = [(f"--{name}", flags[name])] if name in flags else []
    candidates = [variable_name(name)]
    if OPTIONS[name].torchrun:
        candidates.append(variable_name(name, "PET_"))
    if name in _PLAIN_VARIABLES:
        candidates.append(_PLAIN_VARIABLES[name])
    found += [(source, env[source]) for source in candidates if source in env]
    # torchrun takes an empty value as unset, as when a job script's variable is missing.
    return found[0] if found and (found[0][1].strip() or not OPTIONS[name].torchrun) else None


def _torchrun_ignores(name: str, flags: Mapping[str, str], env: Mapping[str, str]) -> bool:
    """Tell whether torchrun would ignore this option, given the other options."""
    _, standalone = _given("standalone", flags, env) or ("", "0")
    _, backend = _given("rdzv-backend", flags, env) or ("", "static")
    if name.startswith("master-"):
        return standalone == "1" or backend != "static"
    return standalone == "1" and name.startswith("rdzv-")


def read_options(flags: Mapping[str, str], env: Mapping[str, str]) -> Options:
    """Build the options from the flags and the environment.

    `flags` maps an option's name to its text, which is "1" for a switch.
    """
    fields: dict[str, Any] = {"tag_template": env.get(_TAG_VARIABLE)}
    sources: dict[str, str] = {}
    idle = [f"{name} has no effect. Unset it." for name in _IDLE_VARIABLES if env.get(name)]
    # Flags come last, since two options may share a field.
    for name in sorted(OPTIONS, key=flags.__contains__):
        if not (given := _given(name, flags, env)):
            continue
        option, source = OPTIONS[name], given[0]
        try:
            value = parsing.checked(*given, option.parse)
        except UsageError as error:
            if source != _PLAIN_VARIABLES.get(name) and not _torchrun_ignores(name, flags, env):
                raise
            # The value may be meant for another program.
            idle.append(f"{source} has no effect: {error}")
            continue
        if isinstance(value, parsing.RendezvousSettings):
            idle += [f"{key} in {source} has no effect. Drop it." for key in value.others]
            if value.last_call_s is not None:
                fields["last_call"], sources["last_call"] = value.last_call_s, source
            value = value.timeout_s
        if isinstance(value, range) and name == "nnodes":
            fields["min_nodes"] = value[0] if len(value) > 1 else None
            value = value[-1]
        if option.idle:
            idle.append(f"{source} has {option.help}.")
        field = option.field or name.replace("-", "_")
        if any(field in part._fields for part in _PARTS) and value is not None:
            fields[field], sources[field] = value, source
    if (backend := fields.get("rdzv_backend", "static")) not in ("static", "c10d"):
        idle.append(f"{sources['rdzv_backend']}={backend} has no effect. Drop it.")
    if backend != "static" and fields.get("node_rank", 0) >= fields.get("nnodes", 1):
        idle.append(f"{sources.pop('node_rank')}={fields.pop('node_rank')} has no effect. Drop it.")
    if "last_call" in fields and not fields.get("min_nodes"):
        idle.append(f"last_call_timeout in {sources['last_call']} has no effect. Drop it.")
    if "verify_skip" in fields and not fields.get("verify"):
        idle.append(f"{sources['verify_skip']} has no effect. Add --verify.")
    if OUTER_VARIABLE in env:
        # This process is an agent that these two options have already started.
        fields |= {"hosts": (), "run_in": ()}
    if fields.get("pack"):
        fields["requeue_on"] = (*fields.get("requeue_on", ()), "time-limit")
    may_change_nodes = any(map(fields.get, ("spare_nodes", "min_nodes", "pack")))
    fields["outlives_nodes"] = bool(may_change_nodes or "lost-node" in fields.get("requeue_on", ()))
    placement, startup, network, recovery, logging = (
        part(_select(sources, part), **_select(fields, part)) for part in _PARTS
    )
    options = Options(placement, startup, network, recovery, logging, tuple(idle))
    _check_together(options, sources)
    if logging.debug:
        debug.enable()
    return options


def _select(values: Mapping[str, Any], part: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in part._fields}


def _check_together(options: Options, sources: Mapping[str, str]) -> None:
    """Raise UsageError if two options contradict each other."""
    placement, startup = options.placement, options.startup
    nnodes, nproc, hosts = placement.nnodes, placement.nproc_per_node, placement.hosts
    if nnodes and (placement.node_rank or 0) >= nnodes:
        raise UsageError(
            f"{sources['node_rank']}={placement.node_rank} does not fit "
            f"{sources['nnodes']}={nnodes}. Number the nodes from 0 to {nnodes - 1}."
        )
    for name in () if placement.pack else sources.keys() & {"sweep", "sweep_file"}:
        raise UsageError(
            f"{sources[name]}=... needs a place for its tasks. Add --pack 1 to run them here, or "
            "write `ddplaunch sbatch --sweep` for a job array."
        )
    devices, standalone = placement.devices, placement.standalone
    contradictions = {
        ("module", "no_python"): startup.module and startup.no_python,
        ("init", "no_python"): startup.no_python and startup.init == "always",
        ("stall_timeout", "watch"): options.recovery.stall_timeout and not options.recovery.watch,
        ("verify", "no_python"): options.recovery.verify and startup.no_python,
        ("pack", "spare_nodes"): placement.pack and placement.spare_nodes,
        ("pack", "nnodes"): placement.pack and placement.min_nodes,
        ("standalone", "nnodes"): standalone and (placement.min_nodes or nnodes or 1) > 1,
        ("standalone", "spare_nodes"): standalone and placement.spare_nodes,
        ("hosts", "standalone"): hosts and standalone,
        ("hosts", "rdzv_endpoint"): hosts and options.network.rdzv_endpoint,
        ("hosts", "node_rank"): hosts and placement.node_rank is not None,
        ("hosts", "nnodes"): hosts and nnodes not in (None, len(hosts)),
        ("devices", "nproc_per_node"): devices and nproc not in (None, len(devices)),
        ("nproc_per_node", "device"): nproc == "cpu" and placement.device == "cuda",
    }
    for (first, second), holds in contradictions.items():
        if holds:
            raise UsageError(
                f"{sources[first]} contradicts {sources[second]}. Change or drop one of them."
            )
