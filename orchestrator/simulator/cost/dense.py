"""These functions count the dense products and activations that several kinds of block have."""

from kimi_launch.orchestrator.simulator.cost.operators import (
    product,
)
from kimi_launch.orchestrator.simulator.cost.rank import Block, Rank
from kimi_launch.orchestrator.simulator.cost.work import Counts, Work


def projections(rank: Rank, block: Block, rows: int, *names: str) -> Counts:
    """Counts the products with those of these matrices that the block has."""
    return (product(rows, block.weights[name], rank.value_bytes) for name in names if name in block.weights)


def gated_activation(rank: Rank, rows: int, width: int) -> Work:
    return Work("gated_activation", "elementwise", 1, 3 * rows * width * rank.value_bytes)
