"""These kernels sum each token's results by weight: in a launch of their own, or at the end of the second GEMM.

There the last program to finish a block of columns sums it. The only atomic counts finished tiles, and the order of the
sum is fixed, so whichever program is last, the result is the same.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.triton_common import await_inputs, cdiv, padded, uniform, widened
from kimi_launch.kernels.moe.fused_moe import ExpertMatrices, SortedPairs
from kimi_launch.kernels.moe.fused_moe.triton_gemm import (
    BLOCK_N,
    Tiling,
    count_row_blocks,
    find_tile,
    matrix_pointers,
    plain_tile,
    tile_launch,
)
from kimi_launch.kernels.moe.fused_moe.triton_mxfp8 import Rows, store_rows

COMBINE_TILE = 1024  # elements


def combine(
    results: Tensor, expert_ids: Tensor, weights: Tensor, order: SortedPairs, first_expert: int, out: Tensor
) -> None:
    tokens, hidden = out.shape
    block_d = min(padded(hidden), COMBINE_TILE)
    block_t = widened(COMBINE_TILE) // block_d
    _combine_kernel[cdiv(tokens, block_t), cdiv(hidden, block_d)](
        results,
        expert_ids,
        weights,
        order.row_of_pair,
        out,
        tokens,
        len(results),
        first_expert,
        *(each.stride(0) for each in (expert_ids, weights, out)),
        EXPERTS=len(order.bounds) - 1,
        TOP_K=expert_ids.shape[1],
        HIDDEN=hidden,
        BLOCK_T=block_t,
        BLOCK_D=block_d,
        launch_pdl=True,
    )


def combining_gemm(
    x: Rows,
    down: ExpertMatrices,
    results: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    order: SortedPairs,
    first_expert: int,
    out: Tensor,
    tiling: Tiling,
) -> None:
    """Does the work of the second `grouped_gemm` and of `combine`. One program sums all tokens, so they must be few."""
    tokens, hidden = out.shape
    programs, options = tile_launch(x, down, len(results), tiling)
    _combining_gemm_kernel[(programs,)](
        *x,
        *matrix_pointers(down),
        order.bounds,
        results,
        _finished_tiles(out.device, cdiv(hidden, BLOCK_N)),
        expert_ids,
        weights,
        order.row_of_pair,
        out,
        tokens,
        len(results),
        first_expert,
        *(each.stride(0) for each in (expert_ids, weights, out)),
        TOP_K=expert_ids.shape[1],
        BLOCK_T=COMBINE_TILE // BLOCK_N,
        **options,
    )


@cache
def _finished_tiles(device: torch.device, column_blocks: int) -> Tensor:
    """Returns a counter of finished tiles for each block of columns.

    Each launch leaves them at zero, so that none needs a memset. Launches on two streams must not overlap.
    """
    return torch.zeros(column_blocks, dtype=torch.int32, device=device)


@triton.jit
def _sum_results(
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
    token: tl.tensor,
    column: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
) -> None:
    """Fills a tile of `out`. The results are loaded from L2, since other multiprocessors wrote them."""
    is_token = token < tokens
    mask = is_token & (column < HIDDEN)
    acc = tl.full(mask.shape, 0.0, tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        expert = tl.load(ids_ptr + token * ids_stride + choice, is_token, -1) - first_expert
        row = tl.load(row_of_pair_ptr + pair, (expert >= 0) & (expert < EXPERTS), -1)
        has_result = (row >= 0) & (row < rows)
        result = tl.load(results_ptr + row.to(tl.int64) * HIDDEN + column, mask & has_result, 0.0, cache_modifier=".cg")
        acc += tl.load(weights_ptr + token * weights_stride + choice, has_result, 0.0) * result.to(tl.float32)
    tl.store(out_ptr + token * out_stride + column, acc, mask)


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
    await_inputs()
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    column = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    pointers = results_ptr, ids_ptr, weights_ptr, row_of_pair_ptr, out_ptr
    sizes = tokens, rows, first_expert, ids_stride, weights_stride, out_stride
    _sum_results(*pointers, *sizes, token, column, EXPERTS, TOP_K, HIDDEN)


@triton.jit(do_not_specialize=["ids_ptr", "weights_ptr", "tokens", "rows", "first_expert"])
def _combining_gemm_kernel(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    global_scales_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    results_ptr: tl.tensor,
    finished_ptr: tl.tensor,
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
    TOP_K: tl.constexpr,
    BLOCK_T: tl.constexpr,
    FORMAT: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    WAIT: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    COLUMN_BLOCKS: tl.constexpr = (OUTPUTS + BLOCK_N - 1) // BLOCK_N
    pointers = results_ptr, ids_ptr, weights_ptr, row_of_pair_ptr, out_ptr
    sizes = tokens, rows, first_expert, ids_stride, weights_stride, out_stride
    await_inputs()
    row_blocks = count_row_blocks(bounds_ptr, rows, EXPERTS, BLOCK_E, BLOCK_M)
    tiles_a_column = uniform(tl.sum(row_blocks))

    # A rank with no pair has no tile, but must still write its zeros.
    for tile in range(tl.program_id(0), tl.maximum(tiles_a_column, 1) * COLUMN_BLOCKS, tl.num_programs(0)):
        column_block, is_last = tile, tiles_a_column == 0
        if tiles_a_column > 0:
            expert, row, end, column_block = find_tile(tile, row_blocks, bounds_ptr, rows, COLUMN_BLOCKS, BLOCK_M)
            x_row = tl.minimum(row, end - 1).to(tl.int64)
            at = x_ptr + x_row * INPUTS, x_scales_ptr, x_row, values_ptr, scales_ptr, global_scales_ptr, expert
            result = plain_tile(*at, column_block * BLOCK_N, FORMAT, OUTPUTS, INPUTS, WAIT, BLOCK_N, BLOCK_K, OPERAND)
            store_rows(results_ptr, None, row.to(tl.int64), row < end, column_block * BLOCK_N, result, OUTPUTS)
            tl.debug_barrier()  # one thread counts for the program, and must publish every thread's stores
            is_last = tl.atomic_add(finished_ptr + column_block, 1, sem="acq_rel", scope="gpu") == tiles_a_column - 1
        if is_last:
            tl.store(finished_ptr + column_block, 0)
            column = column_block * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
            for first_token in range(0, tokens, BLOCK_T):
                token = first_token + tl.arange(0, BLOCK_T)[:, None].to(tl.int64)
                _sum_results(*pointers, *sizes, token, column, EXPERTS, TOP_K, OUTPUTS)
