"""These functions round rows to MXFP8 by the rule of `mxfp8.py`: the tokens in a launch, and activations in a GEMM."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.triton_common import await_inputs, cdiv, padded, widened
from kimi_launch.kernels.common.triton_fp8 import e4m3_bytes
from kimi_launch.kernels.registry.support import MXFP4_GROUP

GROUP = tl.constexpr(MXFP4_GROUP)
TILE, MAX_BLOCK_D = 2048, 512  # elements; columns


class Rows(NamedTuple):
    """These are a grouped GEMM's rows: plain, or with `scales` MXFP8, and then both tensors are contiguous bytes."""

    values: Tensor  # [rows, columns]
    scales: Tensor | None = None  # [rows, columns / 32]

    @classmethod
    def empty(cls, like: Tensor, rows: int, columns: int, *, mxfp8: bool) -> "Rows":
        if not mxfp8:
            return cls(like.new_empty(rows, columns))
        return cls(*(like.new_empty(rows, size, dtype=torch.uint8) for size in (columns, columns // MXFP4_GROUP)))


def quantise(x: Tensor) -> Rows:
    tokens, hidden = x.shape
    rounded = Rows.empty(x, tokens, hidden, mxfp8=True)
    block_d = min(padded(hidden), MAX_BLOCK_D)
    block_t = widened(TILE) // block_d
    _quantise_kernel[cdiv(tokens, block_t), cdiv(hidden, block_d)](
        x, *rounded, tokens, x.stride(0), HIDDEN=hidden, BLOCK_T=block_t, BLOCK_D=block_d, launch_pdl=True
    )
    return rounded


@triton.jit
def store_rows(
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    row: tl.tensor,
    is_row: tl.tensor,
    first_column: tl.tensor,
    tile: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Stores an FP32 tile in rows [m, 1] of a matrix, as MXFP8 if that has scales."""
    column = first_column + tl.arange(0, tile.shape[1])[None, :]
    if scales_ptr is not None:
        runs = tl.reshape(tile, (tile.shape[0], tile.shape[1] // GROUP, GROUP))
        peak = tl.max(tl.abs(runs), 2)
        scale = tl.maximum(((peak.to(tl.int32, bitcast=True) + 0x1FFFFF) >> 23) - 8, 0)
        inverse = ((254 - scale) << 23).to(tl.float32, bitcast=True)
        group = first_column // GROUP + tl.arange(0, tile.shape[1] // GROUP)[None, :]
        tl.store(scales_ptr + row * (WIDTH // GROUP) + group, scale, is_row & (group < WIDTH // GROUP))
        tile = e4m3_bytes(tl.reshape(runs * inverse[:, :, None], tile.shape))
    tl.store(values_ptr + row * WIDTH + column, tile, is_row & (column < WIDTH))


@triton.jit(do_not_specialize=["tokens"])
def _quantise_kernel(
    x_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    tokens: int,
    x_stride: int,
    HIDDEN: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    await_inputs()
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    first_column = tl.program_id(1) * BLOCK_D
    column = first_column + tl.arange(0, BLOCK_D)[None, :]
    x = tl.load(x_ptr + token * x_stride + column, (token < tokens) & (column < HIDDEN), 0.0)
    store_rows(values_ptr, scales_ptr, token, token < tokens, first_column, x.to(tl.float32), HIDDEN)
