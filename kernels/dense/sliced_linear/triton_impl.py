"""In the Triton version of the sliced product, a program fetches its weights while the kernel before still runs."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.triton_common import MIN_DOT, await_inputs, cdiv, dot, operand_type, padded, widened
from kimi_launch.kernels.dense.rms_norm.triton_impl import row_norm
from kimi_launch.kernels.dense.sliced_linear import InputNorm, Matrix
from kimi_launch.kernels.registry.fusion import MAX_FUSED_ROWS

TILE = 16384  # weights. A slice of K3's matrices then makes one or two programs for each multiprocessor.
FP32_TILE = 2048  # FP32 is multiplied from registers.


def sliced_linear(
    x: Tensor,
    matrices: Sequence[Matrix],
    inputs: range,
    out: Tensor,
    norm: InputNorm | None = None,
    add: Tensor | None = None,
) -> Tensor:
    if norm and len(x) > MAX_FUSED_ROWS:
        x, norm = row_norm(x, *norm), None
    rows, width = x.shape
    tile = FP32_TILE if x.dtype == torch.float32 else TILE
    block_k = min(padded(len(inputs)), widened(tile // 32))
    block_n = widened(min(max(tile // block_k, MIN_DOT), 64))
    column_blocks = sum(cdiv(len(matrix.values), block_n) for matrix in matrices)
    _sliced_kernel[column_blocks, cdiv(rows, MIN_DOT)](
        x,
        *matrices[0],
        *(matrices[1] if len(matrices) > 1 else (None, None)),
        norm and norm.weight,
        add,
        out,
        rows,
        x.stride(0),
        inputs.start,
        norm.eps if norm else 0.0,
        WIDTH=width,
        INPUTS=len(inputs),
        FIRST_OUTPUTS=len(matrices[0].values),
        OUTPUTS=out.shape[1],
        BLOCK_M=MIN_DOT,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        BLOCK_NORM=min(padded(width), widened(1024)),
        OPERAND=operand_type(x.dtype),
        num_warps=8,
        num_stages=2,
        launch_pdl=True,
    )
    return out


@triton.jit
def _inverse_rms(
    x_ptrs: tl.tensor, is_row: tl.tensor, eps: float, WIDTH: tl.constexpr, BLOCK_NORM: tl.constexpr
) -> tl.tensor:
    squares = tl.full(x_ptrs.shape, 0.0, tl.float32)
    for first in tl.static_range(0, WIDTH, BLOCK_NORM):
        column = first + tl.arange(0, BLOCK_NORM)[None, :]
        x = tl.load(x_ptrs + column, is_row & (column < WIDTH), 0.0).to(tl.float32)
        squares += tl.sum(x * x, 1, keep_dims=True)
    return tl.rsqrt(squares / WIDTH + eps)


@triton.jit
def _load_inputs(
    x_ptrs: tl.tensor,
    norm_ptr: tl.tensor | None,
    factor: tl.tensor | None,
    is_row: tl.tensor,
    column: tl.tensor,
    is_input: tl.tensor,
) -> tl.tensor:
    x = tl.load(x_ptrs + column, is_row & is_input, 0.0)
    if norm_ptr is not None:
        x = (x.to(tl.float32) * factor * tl.load(norm_ptr + column, is_input, 0.0).to(tl.float32)).to(x.dtype)
    return x


@triton.jit
def _product(
    x_ptrs: tl.tensor,
    is_row: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor | None,
    norm_ptr: tl.tensor | None,
    output: tl.tensor,
    start: int,
    eps: float,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_NORM: tl.constexpr,
    OPERAND: tl.constexpr,
) -> tl.tensor:
    """Returns FP32 [rows, outputs], for these rows of one matrix."""
    weight_ptrs, k = values_ptr + output[:, None].to(tl.int64) * WIDTH + start, tl.arange(0, BLOCK_K)[None, :]
    weights = tl.load(weight_ptrs + k, k < INPUTS, 0.0)
    await_inputs()
    factor = None if norm_ptr is None else _inverse_rms(x_ptrs, is_row, eps, WIDTH, BLOCK_NORM)
    acc = dot(_load_inputs(x_ptrs, norm_ptr, factor, is_row, start + k, k < INPUTS), tl.trans(weights), None, OPERAND)
    for first in range(BLOCK_K, INPUTS, BLOCK_K):
        is_input = first + k < INPUTS
        x = _load_inputs(x_ptrs, norm_ptr, factor, is_row, start + first + k, is_input)
        acc = dot(x, tl.trans(tl.load(weight_ptrs + first + k, is_input, 0.0)), acc, OPERAND)
    if scales_ptr is not None:
        acc *= tl.load(scales_ptr + output)[None, :]
    return acc


@triton.jit(do_not_specialize=["rows"])
def _sliced_kernel(
    x_ptr: tl.tensor,
    first_ptr: tl.tensor,
    first_scales_ptr: tl.tensor | None,
    second_ptr: tl.tensor | None,
    second_scales_ptr: tl.tensor | None,
    norm_ptr: tl.tensor | None,
    add_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    rows: int,
    x_stride: int,
    start: int,
    eps: float,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    FIRST_OUTPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_NORM: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    FIRST_BLOCKS: tl.constexpr = (FIRST_OUTPUTS + BLOCK_N - 1) // BLOCK_N
    row = tl.program_id(1).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    x_ptrs, is_row, block = x_ptr + row * x_stride, row < rows, tl.program_id(0)

    # Outputs past a matrix's edge repeat its last, so that its loads need no mask for them.
    if second_ptr is None or block < FIRST_BLOCKS:
        column, end = block * BLOCK_N + tl.arange(0, BLOCK_N), FIRST_OUTPUTS
        output = tl.minimum(column, end - 1)
        acc = _product(
            x_ptrs,
            is_row,
            first_ptr,
            first_scales_ptr,
            norm_ptr,
            output,
            start,
            eps,
            WIDTH,
            INPUTS,
            BLOCK_K,
            BLOCK_NORM,
            OPERAND,
        )
    else:
        column, end = FIRST_OUTPUTS + (block - FIRST_BLOCKS) * BLOCK_N + tl.arange(0, BLOCK_N), OUTPUTS
        output = tl.minimum(column, end - 1) - FIRST_OUTPUTS
        acc = _product(
            x_ptrs,
            is_row,
            second_ptr,
            second_scales_ptr,
            norm_ptr,
            output,
            start,
            eps,
            WIDTH,
            INPUTS,
            BLOCK_K,
            BLOCK_NORM,
            OPERAND,
        )

    place, mask = row * OUTPUTS + column[None, :], is_row & (column[None, :] < end)
    if add_ptr is not None:
        acc += tl.load(add_ptr + place, mask, 0.0).to(tl.float32)
    tl.store(out_ptr + place, acc, mask)
