"""The launcher's options: one table behind the flags, their variables and the help."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ddplaunch import parsing
from ddplaunch.errors import UsageError


class Options(NamedTuple):
    sources: Mapping[str, str] = {}  # field -> the flag or variable that set it
    nproc_per_node: int | str | None = None
    device: str = "auto"
    devices: tuple[int | None, ...] | None = None
    virtual_local_rank: bool = False
    backend: str | None = None
    module: bool = False
    no_python: bool = False
    init: str = "auto"
    start: str = "auto"
    srun_args: tuple[str, ...] = ()
    interface: tuple[str, ...] = ()
    port_range: range | None = None
    join_timeout: float = 600
    timeout: float | None = None
    shutdown_timeout: float = 30
    max_restarts: int = 0
    max_requeues: int = 100
    log_dir: str | None = None
    tag_output: bool = False
    tee: Mapping[int | None, tuple[int, ...]] = {}
    redirects: Mapping[int | None, tuple[int, ...]] = {}
    local_ranks_filter: tuple[int, ...] | None = None
    quiet: bool = False
    debug: bool = False
    dry_run: bool = False
    json: bool = False
    nnodes: int | None = None
    node_rank: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    local_addr: str | None = None
    standalone: bool = False
    rdzv_endpoint: parsing.Endpoint | None = None
    rdzv_id: str = "none"
    role: str = "default"


class Option(NamedTuple):
    parse: Callable[[str], Any]
    metavar: str  # empty for a switch
    help: str
    torchrun: bool = False  # torchrun has it too, so PET_<NAME> sets it
    short: str | None = None
    field: str | None = None  # where it differs from the option's name


def _start_method(text: str) -> str:
    return parsing.one_of("spawn", "fork", "forkserver")(text).removesuffix("server")


_rdzv_backend = parsing.one_of(
    "c10d", "static", advice="; for another, run `torchrun ... -m ddplaunch train.py`"
)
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
        "srun-args": Option(parsing.words, "ARGS",
            "more arguments for the srun that we start, such as a container image"),
    },
    "network": {
        "interface": Option(parsing.several(parsing.nonempty), "NAME[,NAME]",
            "the interface to use; each node takes the first that it has"),
        "port-range": Option(parsing.port_range, "LO-HI", "keep our ports within this range"),
        "join-timeout": Option(parsing.seconds, "S", "timeout for the rendezvous (default: 600)"),
    },
    "failures and stopping": {
        "timeout": Option(parsing.seconds, "S",
            "timeout for a collective, unless the script sets one (default: torch's)"),
        "max-restarts": Option(parsing.index, "N",
            "start all ranks again after a failure (default: 0)", True),
        "max-requeues": Option(parsing.index, "N",
            "how often ctx.requeue() may queue the job again (default: 100)"),
        "shutdown-timeout": Option(parsing.seconds, "S",
            "time for handlers and leftovers when a job ends (default: 30)", True),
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
    "hosts without Slurm (torchrun's flags)": {
        "nnodes": Option(parsing.node_count, "N", "number of nodes", True),
        "node-rank": Option(parsing.index, "K", "this node's rank (default: assigned)", True),
        "rdzv-endpoint": Option(parsing.endpoint, "HOST[:PORT]",
            "where the nodes meet (default port: 29400)", True),
        "rdzv-id": Option(parsing.nonempty, "ID", "a name that only this launch has", True),
        "master-addr": Option(parsing.host, "HOST", "the lead's address, as MASTER_ADDR", True),
        "master-port": Option(parsing.port, "PORT", "the roll call's port, as MASTER_PORT", True),
        "local-addr": Option(parsing.host, "ADDRESS", "use the interface with this address", True),
        "standalone": Option(_switch, "", "run on this machine alone, even in a Slurm job", True),
    },
    "other flags of torchrun": {
        "role": Option(parsing.nonempty, "NAME", "sets ROLE_NAME", True),
        "start-method": Option(_start_method, "METHOD", "as --start", True, field="start"),
        "rdzv-conf": Option(parsing.rendezvous_timeout, "join_timeout=S",
            "as --join-timeout", True, field="join_timeout"),
        "rdzv-backend": Option(_rdzv_backend, "c10d|static", "accepted; has no effect", True),
        "monitor-interval": Option(parsing.seconds, "S",
            "has no effect: a rank's death is seen at once", True),
        "run-path": Option(_switch, "", "has no effect: the script runs in the rank itself", True),
    },
}
# fmt: on
OPTIONS = {name: option for group in GROUPS.values() for name, option in group.items()}

# torchrun's flags that we do not support, each with the way round.
REFUSED = {
    "duplicate-stdout-filters": "Use --log-dir, and grep its files",
    "duplicate-stderr-filters": "Use --log-dir, and grep its files",
    "logs-specs": "Use --log-dir, --tee and --redirects",
    "event-log-handler": "Use --log-dir, which writes report.json",
    "numa-binding": "Use `srun --cpu-bind=... ddplaunch` with one task for each GPU",
    "signals-to-handle": "Drop it: TERM, INT, HUP, QUIT, USR1 and USR2 are always passed on",
}

_PLAIN_VARIABLES = ("master-addr", "master-port")


def variable_name(option: str, prefix: str = "DDPLAUNCH_") -> str:
    return prefix + option.upper().replace("-", "_")


def _given(name: str, flags: Mapping[str, str], env: Mapping[str, str]) -> tuple[str, str] | None:
    """Where an option was set, and to what. A flag beats a variable."""
    if name in flags:
        return f"--{name}", flags[name]
    candidates = [variable_name(name)]
    if name in REFUSED or OPTIONS[name].torchrun:
        candidates.append(variable_name(name, "PET_"))
    if name in _PLAIN_VARIABLES:
        candidates.append(variable_name(name, ""))
    return next(((source, env[source]) for source in candidates if source in env), None)


def read_options(flags: Mapping[str, str], env: Mapping[str, str]) -> Options:
    """`flags` maps an option's name to its text, which is "1" for a switch."""
    for name, way_round in REFUSED.items():
        if given := _given(name, flags, env):
            raise UsageError(f"torchrun's {given[0]} is not supported. {way_round}.")
    fields: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for name in sorted(OPTIONS, key=flags.__contains__):  # flags last, as two may share a field
        if given := _given(name, flags, env):
            value = parsing.checked(*given, OPTIONS[name].parse)
            field = OPTIONS[name].field or name.replace("-", "_")
            if field in Options._fields:
                fields[field], sources[field] = value, given[0]
    options = Options(sources, **fields)
    _check_together(options)
    return options


def _check_together(options: Options) -> None:
    def refuse(first: str, second: str) -> UsageError:
        names = options.sources[first], options.sources[second]
        return UsageError(f"{names[0]} contradicts {names[1]}. Change or drop one of them.")

    nnodes, devices, nproc = options.nnodes, options.devices, options.nproc_per_node
    if options.module and options.no_python:
        raise refuse("module", "no_python")
    if options.no_python and options.init == "always":
        raise refuse("init", "no_python")
    if options.standalone and (nnodes or 1) > 1:
        raise refuse("standalone", "nnodes")
    if nnodes and (options.node_rank or 0) >= nnodes:
        raise UsageError(
            f"{options.sources['node_rank']}={options.node_rank} does not fit "
            f"{options.sources['nnodes']}={nnodes}. Number the nodes from 0 to {nnodes - 1}."
        )
    if devices and nproc not in (None, len(devices)):
        raise refuse("devices", "nproc_per_node")
    if nproc == "cpu" and options.device == "cuda":
        raise refuse("nproc_per_node", "device")
