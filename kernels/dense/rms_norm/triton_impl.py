"""The Triton version of RMSNorm keeps a row in registers."""

import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.triton_common import await_inputs, cdiv, inverse_rms, padded, widened

MIN_TILE = 2048  # elements; narrow rows share a program


def row_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    tokens, width = x.shape
    out = x.new_empty(tokens, width)
    block_d = padded(width)
    block_t = max(1, widened(MIN_TILE) // block_d)
    _norm_kernel[(cdiv(tokens, block_t),)](
        x,
        weight,
        out,
        tokens,
        x.stride(0),
        eps,
        WIDTH=width,
        BLOCK_T=block_t,
        BLOCK_D=block_d,
        num_warps=min(16, max(4, block_d // 512)),
        launch_pdl=True,
    )
    return out


@triton.jit
def normed_rows(
    row_ptrs: tl.tensor,
    weight_ptr: tl.tensor,
    is_token: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """Returns FP32 [tokens, BLOCK_D], given pointers to the rows' starts, [tokens, 1]."""
    column = tl.arange(0, BLOCK_D)[None, :]
    x = tl.load(row_ptrs + column, is_token & (column < WIDTH), 0.0).to(tl.float32)
    weight = tl.load(weight_ptr + column, column < WIDTH, 0.0).to(tl.float32)
    return x * inverse_rms(x, eps, WIDTH) * weight


@triton.jit(do_not_specialize=["tokens"])
def _norm_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: int,
    stride: int,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    await_inputs()
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    column = tl.arange(0, BLOCK_D)[None, :]
    normed = normed_rows(x_ptr + token * stride, weight_ptr, token < tokens, eps, WIDTH, BLOCK_D)
    tl.store(out_ptr + token * WIDTH + column, normed, (token < tokens) & (column < WIDTH))
