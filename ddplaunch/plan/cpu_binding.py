"""Decide each rank's CPUs under --numa-binding. All are among those that the job may use."""

from collections import Counter
from collections.abc import Callable, Sequence

from ddplaunch.detect.topology import Cpu, Topology


def plan_bindings(
    mode: str, topology: Topology, gpus: Sequence[Sequence[int]]
) -> tuple[list[tuple[int, ...]], str | None]:
    """Return each rank's CPUs (none if it stays unbound), and a warning if the choice is poor.

    `gpus` lists the GPUs that each rank may get: none on the CPU.
    """
    homes, problem = _numa_nodes(topology, gpus)
    chosen: list[tuple[int, ...]] = []
    for rank, home in enumerate(homes):
        cpus = [cpu for cpu in topology.cpus if cpu.node == home]
        place, among = homes[:rank].count(home), homes.count(home)
        if home is not None and mode == "socket":
            socket = topology.sockets[home]
            cpus = [cpu for cpu in topology.cpus if topology.sockets[cpu.node] == socket]
        elif cpus and mode == "core-complex":
            caches = sorted(_grouped(cpus, lambda cpu: cpu.cache), key=len, reverse=True)
            cpus = caches[place % len(caches)]
        elif cpus and mode == "exclusive":
            if len(cpus) < among:
                problem = f"{among} ranks share the job's {len(cpus)} CPUs on NUMA node {home}"
            cpus = _share(cpus, place, among)
        chosen.append(tuple(sorted(cpu.number for cpu in cpus)))
    return chosen, problem


def _numa_nodes(
    topology: Topology, gpus: Sequence[Sequence[int]]
) -> tuple[list[int | None], str | None]:
    """Choose each rank's NUMA node. One with no CPUs next to a GPU goes where most are free."""
    room = Counter(cpu.node for cpu in topology.cpus)
    near = [{topology.gpu_nodes[gpu] for gpu in candidates} for candidates in gpus]
    homes = [min(nodes) if len(nodes) == 1 and nodes <= room.keys() else None for nodes in near]  # type: ignore[type-var]
    problem = None
    for rank, nodes in enumerate(near):
        if len(nodes) > 1 or None in nodes:
            problem = f"local rank {rank} is not bound, as its GPU's NUMA node is unknown"
        elif homes[rank] is None:
            sockets = {topology.sockets.get(node) for node in nodes if node is not None}
            choice = [node for node in room if topology.sockets[node] in sockets] or list(room)
            homes[rank] = max(choice, key=lambda node: room[node] / (homes.count(node) + 1))
            if nodes:
                problem = f"the job has no CPU next to the GPU of local rank {rank}"
    return homes, problem


def _grouped(cpus: Sequence[Cpu], key: Callable[[Cpu], int]) -> list[list[Cpu]]:
    return [[cpu for cpu in cpus if key(cpu) == each] for each in sorted(set(map(key, cpus)))]


def _share(cpus: Sequence[Cpu], place: int, among: int) -> list[Cpu]:
    """Return one rank's share of `cpus`, in whole cores where there are enough.

    The first ranks each get one of those that remain.
    """
    units = _grouped(cpus, lambda cpu: cpu.core)
    if len(units) < among:
        units = [[cpu] for core in units for cpu in core]
    if len(units) < among:
        return units[place % len(units)]
    size, more = divmod(len(units), among)
    first = place * size + min(place, more)
    count = size + 1 if place < more else size
    return [cpu for unit in units[first : first + count] for cpu in unit]
