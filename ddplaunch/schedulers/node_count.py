"""Work out how many of a job's nodes train, under --spare-nodes or a range in --nnodes."""

from typing import NamedTuple

from ddplaunch.base.errors import UsageError
from ddplaunch.base.options import Placement
from ddplaunch.base.ranges import counted


class NodeCount(NamedTuple):
    least: int
    most: int  # Any other nodes wait as spares.


def plan_node_count(placement: Placement, nodes: int) -> NodeCount | None:
    """Return how many of `nodes` train and are not spares, or None if every node must train."""
    if not placement.spare_nodes and not placement.min_nodes:
        return None
    left, has = nodes - placement.spare_nodes, counted(nodes, "node")
    if left < 1:
        raise UsageError(
            f"{placement.sources['spare_nodes']}={placement.spare_nodes} leaves none of the job's "
            f"{has} to train. Ask for more nodes: the spares are among them."
        )
    if not placement.min_nodes or not placement.nnodes:
        return NodeCount(left, left)
    if left < placement.min_nodes:
        spares = f", {placement.spare_nodes} of them spare" if placement.spare_nodes else ""
        raise UsageError(
            f"{placement.sources['nnodes']}={placement.min_nodes}:{placement.nnodes}, but "
            f"the job has {has}{spares}. Lower that minimum, or ask for more nodes."
        )
    return NodeCount(placement.min_nodes, min(left, placement.nnodes))
