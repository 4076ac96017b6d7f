"""How many of a job's nodes train, where --spare-nodes or a range in --nnodes lets that change."""

from typing import NamedTuple

from ddplaunch.errors import UsageError
from ddplaunch.options import Options


class NodeCount(NamedTuple):
    least: int
    most: int  # any others wait as spares


def plan_node_count(options: Options, nodes: int) -> NodeCount | None:
    """None if every node must train. The spares are among `nodes`."""
    if not options.spare_nodes and not options.min_nodes:
        return None
    left, has = nodes - options.spare_nodes, f"{nodes} node{'s' * (nodes > 1)}"
    if left < 1:
        raise UsageError(
            f"{options.sources['spare_nodes']}={options.spare_nodes} leaves none of the job's "
            f"{has} to train. Ask for more nodes: the spares are among them."
        )
    if not options.min_nodes or not options.nnodes:
        return NodeCount(left, left)
    if left < options.min_nodes:
        spares = f", {options.spare_nodes} of them spare" * bool(options.spare_nodes)
        raise UsageError(
            f"{options.sources['nnodes']}={options.min_nodes}:{options.nnodes}, but the job has "
            f"{has}{spares}. Lower that minimum, or ask for more nodes."
        )
    return NodeCount(options.min_nodes, min(left, options.nnodes))
