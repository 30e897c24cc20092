"""The Triton version of the fused MoE sorts the pairs, runs two grouped GEMMs, and sums each token's rows.

Every pair could be this rank's, though few are. The sorted rows are therefore taken in rounds that
bound the workspace, and the launches of a round that has no rows end at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.kernels.common.triton_common import cdiv, only_if, padded, widened
from kimi_launch.kernels.moe.fused_moe import ExpertMatrices, SortedPairs
from kimi_launch.kernels.moe.fused_moe.triton_gemm import choose_tiling, grouped_gemm
from kimi_launch.kernels.moe.fused_moe.triton_sort import sort_pairs
from kimi_launch.kernels.registry.support import EXPERT_ROUND_ROWS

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

    rows = min(pairs, EXPERT_ROUND_ROWS)
    activated, results = x.new_empty(rows, width), x.new_empty(rows, hidden)
    carry = x.new_empty(tokens if pairs > rows else 1, hidden, dtype=torch.float32)
    tiling = choose_tiling(tokens, gate_up, x.dtype)
    block_d = min(padded(hidden), COMBINE_TILE)
    block_t = widened(COMBINE_TILE) // block_d
    for first_row in range(0, pairs, rows):
        grouped_gemm(x, gate_up, order, first_row, activated, tiling, activation)
        grouped_gemm(activated, down, order, first_row, results, tiling)
        _combine_kernel[cdiv(tokens, block_t), cdiv(hidden, block_d)](
            results,
            expert_ids,
            weights,
            order.bounds,
            order.row_of_pair,
            carry,
            out,
            tokens,
            first_row,
            first_row + rows,
            first,
            *(each.stride(0) for each in (expert_ids, weights, out)),
            EXPERTS=held,
            TOP_K=expert_ids.shape[1],
            HIDDEN=hidden,
            BLOCK_T=block_t,
            BLOCK_D=block_d,
        )
    return out


@triton.jit(do_not_specialize=["ids_ptr", "weights_ptr", "tokens", "first_row", "end_row", "first_expert"])
def _combine_kernel(
    results_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    row_of_pair_ptr: tl.tensor,
    carry_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: int,
    first_row: int,
    end_row: int,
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
    """Adds a round's rows to their tokens, in a fixed order. Sums wait in the carry until the last round."""
    rows = tl.load(bounds_ptr + EXPERTS)
    if (first_row > 0) & (first_row >= rows):
        return
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    column = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    is_token = token < tokens
    mask = is_token & (column < HIDDEN)

    acc = tl.load(carry_ptr + token * HIDDEN + column, only_if(first_row > 0, mask), 0.0)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        expert = tl.load(ids_ptr + token * ids_stride + choice, is_token, -1) - first_expert
        row = tl.load(row_of_pair_ptr + pair, (expert >= 0) & (expert < EXPERTS), -1)
        in_round = (row >= first_row) & (row < end_row)
        result = tl.load(results_ptr + (row - first_row).to(tl.int64) * HIDDEN + column, mask & in_round, 0.0)
        acc += tl.load(weights_ptr + token * weights_stride + choice, in_round, 0.0) * result.to(tl.float32)

    if end_row >= rows:
        tl.store(out_ptr + token * out_stride + column, acc, mask)
    else:
        tl.store(carry_ptr + token * HIDDEN + column, acc, mask)
