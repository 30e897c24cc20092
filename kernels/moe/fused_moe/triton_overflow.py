"""This kernel runs the sorted rows that did not fit the workspace, however many they are, in one launch.

Only a routing that favours this rank's experts has any. A program takes a range of tokens through both GEMMs and adds
the results to those tokens alone, so it needs no other program. That reads an expert's weights once in each program,
which makes it slower than the grouped GEMMs.
"""

import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.kernels.common.triton_common import INTERPRETED, operand_type, padded, widened
from kimi_launch.kernels.moe.fused_moe import ExpertMatrices, SortedPairs
from kimi_launch.kernels.moe.fused_moe.triton_gemm import (
    BLOCK_N,
    Tiling,
    block_k,
    gated_tile,
    matrix_pointers,
    plain_tile,
)
from kimi_launch.kernels.moe.fused_moe.triton_mxfp8 import Rows, store_rows

MAX_PROGRAMS = 128  # about one for each SM
MAX_BLOCK_M, MAX_BLOCK_K = 64, 128  # With both GEMMs in one kernel, larger tiles would spill.


def add_overflow(
    x: Rows,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: ExpertMatrices,
    down: ExpertMatrices,
    activation: Activation,
    order: SortedPairs,
    first_expert: int,
    workspace: Rows,
    out: Tensor,
    tiling: Tiling,
) -> None:
    """Adds to `out` the rows past those that `workspace` has room for. It overwrites the activations there."""
    (tokens, hidden), (rows, width) = out.shape, workspace.values.shape
    block_m = min(widened(tiling.rows), MAX_BLOCK_M)
    gate_cap, up_cap = activation.soft_caps or (None, None)
    _overflow_kernel[(min(rows // block_m, MAX_PROGRAMS),)](
        *x,
        expert_ids,
        weights,
        *matrix_pointers(gate_up),
        *matrix_pointers(down),
        order.bounds,
        order.token_of_row,
        *workspace,
        out,
        tokens,
        rows,
        first_expert,
        *(each.stride(0) for each in (x.values, expert_ids, weights, out)),
        GATE_CAP=gate_cap,
        UP_CAP=up_cap,
        FORMAT=gate_up.format,
        EXPERTS=len(gate_up.values),
        TOP_K=expert_ids.shape[1],
        HIDDEN=hidden,
        WIDTH=width,
        WAIT=not (tiling.overlap or INTERPRETED),
        BLOCK_CHOICES=padded(expert_ids.shape[1], 1),
        BLOCK_M=block_m,
        BLOCK_N=BLOCK_N,
        BLOCK_HIDDEN=min(block_k(hidden, tiling), widened(MAX_BLOCK_K)),
        BLOCK_WIDTH=min(block_k(width, tiling), widened(MAX_BLOCK_K)),
        OPERAND=operand_type(x.values.dtype),
        num_warps=8,
        num_stages=min(tiling.stages, 2),  # The tiling may have one, to avoid a fault of the compiler.
    )


@triton.jit
def _first_row_from(token_of_row_ptr: tl.tensor, begin: tl.tensor, end: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Bisects one expert's rows for the first that belongs to `token` or to a later one."""
    while begin < end:
        middle = (begin + end) // 2
        is_before = tl.load(token_of_row_ptr + middle) < token
        begin, end = tl.where(is_before, middle + 1, begin), tl.where(is_before, end, middle)
    return begin


@triton.jit(do_not_specialize=["ids_ptr", "weights_ptr", "tokens", "first_row", "first_expert"])
def _overflow_kernel(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    gate_up_ptr: tl.tensor,
    gate_up_scales_ptr: tl.tensor,
    gate_up_global_scales_ptr: tl.tensor,
    down_ptr: tl.tensor,
    down_scales_ptr: tl.tensor,
    down_global_scales_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    token_of_row_ptr: tl.tensor,
    workspace_ptr: tl.tensor,
    workspace_scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: int,
    first_row: int,
    first_expert: int,
    x_stride: int,
    ids_stride: int,
    weights_stride: int,
    out_stride: int,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    FORMAT: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    WAIT: tl.constexpr,
    BLOCK_CHOICES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    if tl.load(bounds_ptr + EXPERTS) <= first_row:
        return
    own_tokens = (tokens + tl.num_programs(0) - 1) // tl.num_programs(0)
    first_token = tl.program_id(0) * own_tokens
    own_row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    choice = tl.arange(0, BLOCK_CHOICES)[None, :]

    for expert in range(EXPERTS):
        begin, end = tl.maximum(tl.load(bounds_ptr + expert), first_row), tl.load(bounds_ptr + expert + 1)
        begin = _first_row_from(token_of_row_ptr, begin, end, first_token)
        end = _first_row_from(token_of_row_ptr, begin, end, first_token + own_tokens)
        for first in range(begin, end, BLOCK_M):
            row = first + tl.arange(0, BLOCK_M)[:, None]
            token = tl.load(token_of_row_ptr + tl.minimum(row, end - 1)).to(tl.int64)
            for first_column in range(0, WIDTH, BLOCK_N // 2):
                tile = gated_tile(
                    x_ptr + token * x_stride,
                    x_scales_ptr,
                    token,
                    gate_up_ptr,
                    gate_up_scales_ptr,
                    gate_up_global_scales_ptr,
                    expert,
                    first_column,
                    FORMAT,
                    GATE_CAP,
                    UP_CAP,
                    WIDTH,
                    HIDDEN,
                    WAIT,
                    BLOCK_N,
                    BLOCK_HIDDEN,
                    OPERAND,
                )
                store_rows(workspace_ptr, workspace_scales_ptr, own_row, own_row < first_row, first_column, tile, WIDTH)
            tl.debug_barrier()

            is_chosen = tl.load(ids_ptr + token * ids_stride + choice, choice < TOP_K, -1) == first_expert + expert
            weight = tl.sum(tl.load(weights_ptr + token * weights_stride + choice, is_chosen, 0.0), 1, keep_dims=True)
            for first_column in range(0, HIDDEN, BLOCK_N):
                result = plain_tile(
                    workspace_ptr + own_row * WIDTH,
                    workspace_scales_ptr,
                    own_row,
                    down_ptr,
                    down_scales_ptr,
                    down_global_scales_ptr,
                    expert,
                    first_column,
                    FORMAT,
                    HIDDEN,
                    WIDTH,
                    WAIT,
                    BLOCK_N,
                    BLOCK_WIDTH,
                    OPERAND,
                )
                column = first_column + tl.arange(0, BLOCK_N)[None, :]
                out_ptrs, mask = out_ptr + token * out_stride + column, (row < end) & (column < HIDDEN)
                tl.store(out_ptrs, tl.load(out_ptrs, mask, 0.0).to(tl.float32) + weight * result, mask)
            tl.debug_barrier()  # The next rows overwrite the workspace, and may belong to the same tokens.
