"""KDA decode in Triton: one launch, which reads and writes each head's state once."""

import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.kda import KdaInputs, KdaWeights
from kimi_launch.kernels.triton_common import (
    convolve_taps,
    delta_rule,
    heads_per_program,
    inverse_length,
    inverse_rms,
    kda_decay,
    padded,
    program_heads,
)


def kda_decode(inputs: KdaInputs, weights: KdaWeights, window: Tensor, state: Tensor, slots: Tensor) -> Tensor:
    _, heads, dim, _ = state.shape
    taps = weights.conv.shape[1]
    out = inputs.gate.new_empty(inputs.gate.shape)
    block_h = heads_per_program(heads)
    _decode_kernel[len(slots), heads // block_h](
        *inputs,
        weights.conv,
        weights.a_log,
        weights.dt_bias,
        weights.norm,
        window,
        state,
        slots,
        out,
        *(tensor.stride(0) for tensor in (*inputs, window, state)),
        weights.eps,
        LOWER_BOUND=weights.gate_lower_bound,
        QUERY_SCALE=dim**-0.5,
        HEADS=heads,
        DIM=dim,
        TAPS=taps,
        BLOCK_H=block_h,
        BLOCK_D=padded(dim),
        BLOCK_TAPS=padded(taps, 1),
        num_warps=8 if dim > 64 else 4,
    )
    return out


@triton.jit
def _convolve(
    x_ptr: tl.tensor,
    window_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    channel: tl.tensor,
    in_head: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
) -> tl.tensor:
    """The convolution and SiLU of these channels, [1, dim]. Moves their window on by one token."""
    tap = tl.arange(0, BLOCK_TAPS)[:, None]
    is_tap = in_head & (tap < TAPS)
    window_ptrs = window_ptr + tap * CHANNELS + channel
    old = tl.load(window_ptrs, in_head & (tap < TAPS - 1), 0.0).to(tl.float32)
    new = tl.load(x_ptr + channel, in_head, 0.0).to(tl.float32)
    inputs = tl.where(tap == TAPS - 1, new, old)
    y = convolve_taps(inputs, tl.load(weight_ptr + channel * TAPS + tap, is_tap, 0.0))
    tl.debug_barrier()  # each row is about to be overwritten by the warp that read the next one
    tl.store(window_ptrs - CHANNELS, inputs, is_tap & (tap > 0))
    return y


@triton.jit(do_not_specialize=["slots_ptr", "beta_ptr"])
def _decode_kernel(
    qkv_ptr: tl.tensor,
    decay_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    conv_ptr: tl.tensor,
    a_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    window_ptr: tl.tensor,
    state_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    out_ptr: tl.tensor,
    qkv_stride: int,
    decay_stride: int,
    beta_stride: int,
    gate_stride: int,
    window_stride: int,
    state_stride: int,
    eps: float,
    LOWER_BOUND: tl.constexpr,
    QUERY_SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = HEADS * DIM
    token = tl.program_id(0).to(tl.int64)
    head = program_heads(1, BLOCK_H)
    slot = tl.load(slots_ptr + token).to(tl.int64)
    row, column = tl.arange(0, BLOCK_D)[:, None], tl.arange(0, BLOCK_D)[None, :]
    in_head = column < DIM
    channel = head * DIM + column

    z = tl.load(decay_ptr + token * decay_stride + channel, in_head, 0.0).to(tl.float32)
    z += tl.load(dt_bias_ptr + channel, in_head, 0.0)
    decay = kda_decay(z, tl.load(a_log_ptr + head), LOWER_BOUND)
    beta = tl.sigmoid(tl.load(beta_ptr + token * beta_stride + head).to(tl.float32))
    gate = tl.sigmoid(tl.load(gate_ptr + token * gate_stride + channel, in_head, 0.0).to(tl.float32))
    gate *= tl.load(norm_ptr + column, in_head, 0.0)

    qkv_ptr += token * qkv_stride
    window_ptr += slot * window_stride
    q = _convolve(qkv_ptr, window_ptr, conv_ptr, channel, in_head, 3 * WIDTH, TAPS, BLOCK_TAPS)
    k = _convolve(qkv_ptr, window_ptr, conv_ptr, channel + WIDTH, in_head, 3 * WIDTH, TAPS, BLOCK_TAPS)
    v = _convolve(qkv_ptr, window_ptr, conv_ptr, channel + 2 * WIDTH, in_head, 3 * WIDTH, TAPS, BLOCK_TAPS)
    q = tl.trans(q * inverse_length(q) * QUERY_SCALE)
    k = tl.trans(k * inverse_length(k))

    # Loaded last, so that the compiler lays the vectors out like the state and not the reverse.
    state_ptrs = state_ptr + slot * state_stride + (head * DIM + row) * DIM + column
    in_state = (row < DIM) & in_head
    state, _, out = delta_rule(tl.load(state_ptrs, in_state, 0.0), q, k, v, tl.trans(decay), beta)
    tl.store(state_ptrs, state, in_state)
    tl.store(out_ptr + token * WIDTH + channel, out * inverse_rms(out, eps, DIM) * gate, in_head)
