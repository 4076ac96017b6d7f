"""`--dry-run` prints the plan that a real run would follow, with the reason for each value."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence

from ddplaunch import schedulers
from ddplaunch.agent.node_plan import try_preload
from ddplaunch.base.errors import say
from ddplaunch.base.options import Options, Placement
from ddplaunch.base.ranges import compress_counts, compress_numbers
from ddplaunch.comms.preloading import Order
from ddplaunch.comms.rendezvous.member import describe_member
from ddplaunch.detect.entry import Entry, check_exists
from ddplaunch.detect.script import scan
from ddplaunch.launch.main import through_python_exec
from ddplaunch.launch.starters import plan_starter
from ddplaunch.plan.assign import plan_ranks
from ddplaunch.plan.network import choose_on_one_machine
from ddplaunch.plan.prepare import Setup, node_environment, prepare
from ddplaunch.plan.shape import Launch, plan_launch, where_starter_is_missing
from ddplaunch.plan.start import Preload, plan_start
from ddplaunch.schedulers.interface import Starter
from ddplaunch.schedulers.node_count import NodeCount, plan_node_count

# A row is a name, a value and a reason. A value is None if only the rendezvous can know it.
Row = tuple[str, object, str]
_LATER = "the rendezvous decides"
_NOT_PRELOADED = "not_preloaded"  # This row's reason has a line for each module.


def print_plan(
    options: Options, entry: Entry, arguments: Sequence[str], env: Mapping[str, str]
) -> None:
    if not options.placement.run_in:  # With --run-in, the script may exist only in the container.
        check_exists(entry, env)
    entry = through_python_exec(entry, options.startup, env)
    for warning in options.idle:
        say(f"warning: {warning}")
    allocation = schedulers.detect(env)
    launch = where_starter_is_missing(plan_launch(options, env, allocation), options.placement)
    start = plan_start(options.startup, entry, scan(entry), env)
    if launch.shape == "shell":
        starter = plan_starter(launch, options, arguments, env)
        local, own = None, _starter_rows(launch, starter, options.placement)
    else:
        setup = prepare(launch, options, env).checked()
        local, own = setup.local, _node_rows(setup)
    preload = Preload((), "another launcher starts the ranks") if launch.given else start.preload
    their_env = node_environment(env, local, options.logging) if local else env
    preload = try_preload(
        Order.of(entry, start, options.startup, options.recovery.watch), preload, their_env
    )
    rows: list[Row] = [
        ("shape", launch.shape, launch.reason),
        *own,
        *_start_rows(preload),
        ("group", start.group, start.group_reason),
    ]
    if options.logging.json:
        print(json.dumps({name: {"value": value, "reason": why} for name, value, why in rows}))
        return
    for name, value, why in rows:
        text = shlex.join(value) if isinstance(value, list) else "?" if value is None else value
        lines = why.splitlines() if name == _NOT_PRELOADED and why else None
        for shown, reason in (line.split(": ", 1) for line in lines) if lines else [(text, why)]:
            print(f"{name:<17}{shown!s:<24}  {reason}".rstrip())


def _start_rows(preload: Preload) -> Iterator[Row]:
    yield "start", "fork" if preload.imports else "spawn", preload.reason
    packages = (
        each.module if each.early else each.module.split(".")[0]
        for each in preload.imports
        if not each.is_standard
    )
    yield "preload", list(dict.fromkeys(packages)), ""
    reasons = "\n".join(f"{module}: {why}" for module, why in preload.left.items())
    yield _NOT_PRELOADED, list(preload.left), reasons


def _node_count_rows(count: NodeCount | None, nodes: int) -> Iterator[Row]:
    if count:
        yield "training_nodes", count.most, f"the run needs {count.least}"
        yield "spare_nodes", nodes - count.most, "the last ones"


def _starter_rows(launch: Launch, step: Starter, placement: Placement) -> Iterator[Row]:
    """Yield the rows for an outer launcher, which starts an agent on each node."""
    nodes = len(step.tasks_per_node)
    if launch.agents == "by scheduler":
        yield step.command[0], step.command, ""
        yield "nodes", nodes, "the job's"
        yield "gpus", step.gpus, "the job's, on all nodes"
    elif launch.agents == "over ssh":
        yield "hosts", list(placement.hosts), "over ssh; the first leads"
    if launch.agents != "here":
        yield from _node_count_rows(plan_node_count(placement, nodes), nodes)
    if placement.run_in:
        yield "run_in", list(placement.run_in), "the rows below are for this Python, outside it"
    if placement.devices or placement.nproc_per_node:
        field = "devices" if placement.devices else "nproc_per_node"
        count = len(placement.devices) if placement.devices else placement.nproc_per_node
        yield "ranks_per_node", count, placement.sources[field]
    elif all(step.tasks_per_node):
        yield "ranks_per_node", compress_counts(step.tasks_per_node), "the job's tasks"
    else:
        yield "ranks_per_node", None, "each node runs one rank for each of its GPUs, or one"
    for name in ("world_size", "backend", "interface", "master_addr"):
        yield name, None, _LATER


def _node_rows(setup: Setup) -> Iterator[Row]:
    """Yield the rows for a process that runs this node's ranks."""
    launch, options, env, local = setup.launch, setup.options, setup.env, setup.local
    devices = ["cpu" if device.gpu is None else f"cuda:{device.gpu}" for device in local.devices]
    threads = node_environment(env, local, options.logging)["OMP_NUM_THREADS"]
    yield from _node_count_rows(launch.node_count, launch.size)
    yield "ranks_here", len(local.devices), local.count_reason
    yield "devices", devices, local.device_reason
    own_threads = "1 for GPU ranks, an equal share for CPU ranks"
    yield "threads", threads, "OMP_NUM_THREADS" if "OMP_NUM_THREADS" in env else own_threads
    if options.placement.numa_binding:
        cpus = [compress_numbers(device.cpus) or "any" for device in local.devices]
        asked = f"{options.placement.sources['numa_binding']}={options.placement.numa_binding}"
        yield "cpus", cpus, local.warning or asked
    if launch.size > 1 or launch.given:
        later = "the launcher that set RANK decides" if launch.shape == "given" else _LATER
        ports = ",".join(map(str, launch.ports[:3])) + (",..." if len(launch.ports) > 3 else "")
        yield "lead", launch.lead_host, "the step's first node" if launch.task else "the endpoint"
        yield "ports", ports, launch.port_source or "derived from cluster, job, step and restart"
        known = None if launch.whole_node else launch.size
        yield "world_size", known, later if known is None else launch.reason
        for name in ("backend", "interface", "master_addr"):
            yield name, None, later
        return
    me = describe_member(setup)
    (layout,), choice = plan_ranks([me]), choose_on_one_machine([me])
    yield "world_size", layout.world_size, "one node"
    why = options.placement.sources.get("backend") or layout.no_nccl or "each rank has its own GPU"
    yield "backend", layout.backend, why
    why = me.interface_choice.source if me.interface_choice else "one node"
    yield "interface", choice.settings[0].interface, why
    yield "master_addr", choice.address, "one node listens on loopback only"
