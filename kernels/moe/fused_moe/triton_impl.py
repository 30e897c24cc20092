"""The Triton version of the fused MoE sorts the pairs, runs two grouped GEMMs, and sums each token's rows.

Every pair could be this rank's, though few are. So the workspace has room for somewhat more than the rank's share, and
one more launch takes whatever a lopsided routing brings beyond that.
"""

import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.kernels.common.triton_common import cdiv, padded, widened
from kimi_launch.kernels.moe.fused_moe import ExpertMatrices, SortedPairs
from kimi_launch.kernels.moe.fused_moe.triton_gemm import choose_tiling, grouped_gemm
from kimi_launch.kernels.moe.fused_moe.triton_overflow import add_overflow
from kimi_launch.kernels.moe.fused_moe.triton_sort import sort_pairs
from kimi_launch.kernels.registry.support import expert_workspace_rows

COMBINE_TILE = 1024  # elements


def experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: ExpertMatrices,
    down: ExpertMatrices,
    activation: Activation,
    *,
    first: int = 0,
    num_experts: int | None = None,
    order: SortedPairs | None = None,
    out: Tensor | None = None,
) -> Tensor:
    tokens, hidden = x.shape
    out = x.new_empty(tokens, hidden) if out is None else out
    if tokens == 0:
        return out
    held, width = len(gate_up.values), gate_up.values.shape[1] // 2
    pairs = expert_ids.numel()
    order = order or sort_pairs(expert_ids, held, first)

    rows = expert_workspace_rows(pairs, held, num_experts or held)
    activated, results = x.new_empty(rows, width), x.new_empty(rows, hidden)
    tiling = choose_tiling(tokens, gate_up, x.dtype)
    block_d = min(padded(hidden), COMBINE_TILE)
    block_t = widened(COMBINE_TILE) // block_d
    grouped_gemm(x, gate_up, order, activated, tiling, activation)
    grouped_gemm(activated, down, order, results, tiling)
    _combine_kernel[cdiv(tokens, block_t), cdiv(hidden, block_d)](
        results,
        expert_ids,
        weights,
        order.row_of_pair,
        out,
        tokens,
        rows,
        first,
        *(each.stride(0) for each in (expert_ids, weights, out)),
        EXPERTS=held,
        TOP_K=expert_ids.shape[1],
        HIDDEN=hidden,
        BLOCK_T=block_t,
        BLOCK_D=block_d,
    )
    if rows < pairs:
        add_overflow(x, expert_ids, weights, gate_up, down, activation, order, first, activated, out, tiling)
    return out


@triton.jit(do_not_specialize=["ids_ptr", "weights_ptr", "tokens", "rows", "first_expert"])
def _combine_kernel(
    results_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    row_of_pair_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: int,
    rows: int,
    first_expert: int,
    ids_stride: int,
    weights_stride: int,
    out_stride: int,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Adds the rows of the workspace to their tokens, in a fixed order."""
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    column = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    is_token = token < tokens
    mask = is_token & (column < HIDDEN)

    acc = tl.full((BLOCK_T, BLOCK_D), 0.0, tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        expert = tl.load(ids_ptr + token * ids_stride + choice, is_token, -1) - first_expert
        row = tl.load(row_of_pair_ptr + pair, (expert >= 0) & (expert < EXPERTS), -1)
        has_result = (row >= 0) & (row < rows)
        result = tl.load(results_ptr + row.to(tl.int64) * HIDDEN + column, mask & has_result, 0.0)
        acc += tl.load(weights_ptr + token * weights_stride + choice, has_result, 0.0) * result.to(tl.float32)
    tl.store(out_ptr + token * out_stride + column, acc, mask)
