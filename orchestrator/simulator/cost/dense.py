"""These functions count the dense products and activations that several kinds of block have."""

from kimi_launch.kernels.registry import fusion
from kimi_launch.orchestrator.simulator.cost.operators import FP32, product
from kimi_launch.orchestrator.simulator.cost.rank import Block, Held, Rank
from kimi_launch.orchestrator.simulator.cost.work import Counts, Work


def projections(rank: Rank, block: Block, rows: int, *names: str) -> Counts:
    """Counts the products with those of these matrices that the block has."""
    return (product(rows, block.weights[name], rank.value_bytes) for name in names if name in block.weights)


def own_inputs(rank: Rank, width: int) -> int:
    """Counts the inputs of the first rank's slice, which no other's exceeds."""
    return len(fusion.own_inputs(width, rank.layout.attn_tp_size, 0))


def sliced_product(rank: Rank, rows: int, *matrices: Held, result_bytes: int, normed: bool, adds: bool) -> Work:
    width, outputs = matrices[0].shape[1], sum(matrix.shape[0] for matrix in matrices)
    inputs = own_inputs(rank, width)
    weights = sum(each.shape[0] * (inputs + FP32 if each.fp8 else inputs * rank.value_bytes) for each in matrices)
    read = rows * width + inputs if normed else rows * inputs
    moved = weights + (read + adds * rows * outputs) * rank.value_bytes + rows * outputs * result_bytes
    return Work(
        "sliced_linear", "gemm", 1 + (normed and rows > fusion.MAX_FUSED_ROWS), moved, 2 * rows * inputs * outputs
    )


def row_norm(rank: Rank, rows: int, width: int) -> Work:
    return Work("row_norm", "elementwise", 1, (2 * rows + 1) * width * rank.value_bytes)


def gated_activation(rank: Rank, rows: int, width: int) -> Work:
    return Work("gated_activation", "elementwise", 1, 3 * rows * width * rank.value_bytes)
