"""The Triton version of the gated activation takes one pass, in FP32."""

import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.kernels.common.triton_common import activate, await_inputs, cdiv, padded, widened

TILE = 1024  # outputs


def gated_activation(gate_up: Tensor, activation: Activation) -> Tensor:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    block_d = min(padded(width), TILE)
    block_t = widened(TILE) // block_d
    gate_cap, up_cap = activation.soft_caps or (None, None)
    _activation_kernel[cdiv(tokens, block_t), cdiv(width, block_d)](
        gate_up,
        out,
        tokens,
        gate_up.stride(0),
        GATE_CAP=gate_cap,
        UP_CAP=up_cap,
        WIDTH=width,
        BLOCK_T=block_t,
        BLOCK_D=block_d,
        launch_pdl=True,
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _activation_kernel(
    gate_up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: int,
    stride: int,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    column = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    mask = (token < tokens) & (column < WIDTH)
    gate_ptrs = gate_up_ptr + token * stride + column
    await_inputs()
    gate, up = tl.load(gate_ptrs, mask, 0.0).to(tl.float32), tl.load(gate_ptrs + WIDTH, mask, 0.0).to(tl.float32)
    tl.store(out_ptr + token * WIDTH + column, activate(gate, up, GATE_CAP, UP_CAP), mask)
