"""The Triton version of KDA decode is one launch, which reads and writes each head's state once."""

import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.triton_common import await_inputs, heads_per_program, inverse_rms, padded, program_heads
from kimi_launch.kernels.kda.triton_delta_rule import inverse_length, kda_decay
from kimi_launch.kernels.kda.types import KdaInputs, KdaWeights
from kimi_launch.kernels.registry.tuning import launch_config


def kda_decode(
    inputs: KdaInputs, weights: KdaWeights, window: Tensor, state: Tensor, slots: Tensor, decay_up: Tensor | None = None
) -> Tensor:
    _, heads, dim, _ = state.shape
    taps = weights.conv.shape[1]
    out = inputs.gate.new_empty(inputs.gate.shape)
    block_h = heads_per_program(heads)
    # With 4 warps two programs fit a multiprocessor's registers, and one can load while the other computes.
    config = launch_config("kda_decode", (heads, dim, out.element_size()), len(slots), warps=4)
    _decode_kernel[len(slots), heads // block_h](
        *inputs,
        decay_up,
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
        num_warps=config["warps"],
        launch_pdl=True,
    )
    return out


@triton.jit
def _load_taps(
    x_ptr: tl.tensor,
    window_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    channel: tl.tensor,
    tap: tl.tensor,
    in_head: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Loads the old inputs, the new one and the weights of these channels' convolution, each [taps, dim]."""
    old = tl.load(window_ptr + tap * CHANNELS + channel, in_head & (tap < TAPS - 1), 0.0)
    new = tl.load(x_ptr + channel + 0 * tap, in_head & (tap == TAPS - 1), 0.0)
    weight = tl.load(weight_ptr + channel * TAPS + tap, in_head & (tap < TAPS), 0.0)
    return old, new, weight


@triton.jit
def _convolve(old: tl.tensor, new: tl.tensor, weight: tl.tensor, window_ptrs: tl.tensor, moves: tl.tensor) -> tl.tensor:
    """Returns the convolution and SiLU, [1, dim], and stores the inputs that stay in the window."""
    inputs = old.to(tl.float32) + new.to(tl.float32)
    tl.store(window_ptrs, inputs, moves)
    y = tl.sum(inputs * weight, -2, keep_dims=True)
    return y * tl.sigmoid(y)


@triton.jit
def _load_decay(
    decay_ptr: tl.tensor,
    decay_up_ptr: tl.tensor | None,
    channel: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """Returns these channels of the decay's projection, as FP32 [dim, 1]."""
    row, column = tl.arange(0, BLOCK_D)[:, None], tl.arange(0, BLOCK_D)[None, :]
    if decay_up_ptr is None:
        z = tl.load(decay_ptr + channel, row < DIM, 0.0)
    else:
        low_rank = tl.load(decay_ptr + column, column < DIM, 0.0)
        matrix = tl.load(decay_up_ptr + channel * DIM + column, (row < DIM) & (column < DIM), 0.0)
        z = tl.sum(matrix.to(tl.float32) * low_rank.to(tl.float32), -1, keep_dims=True).to(low_rank.dtype)
    return z.to(tl.float32)


@triton.jit(do_not_specialize=["slots_ptr", "beta_ptr"])
def _decode_kernel(
    qkv_ptr: tl.tensor,
    decay_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    decay_up_ptr: tl.tensor | None,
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
    await_inputs()
    slot = tl.load(slots_ptr + token).to(tl.int64)
    row, column = tl.arange(0, BLOCK_D)[:, None], tl.arange(0, BLOCK_D)[None, :]
    in_head = column < DIM
    channel = head * DIM + column
    tap = tl.arange(0, BLOCK_TAPS)[:, None]

    # All loads come before the first barrier, so that they are in flight together. The state's follows
    # the vectors', or the compiler would lay it out like them.
    qkv_ptr += token * qkv_stride
    window_ptr += slot * window_stride
    q_taps = _load_taps(qkv_ptr, window_ptr, conv_ptr, channel, tap, in_head, 3 * WIDTH, TAPS)
    k_taps = _load_taps(qkv_ptr, window_ptr, conv_ptr, channel + WIDTH, tap, in_head, 3 * WIDTH, TAPS)
    v_taps = _load_taps(qkv_ptr, window_ptr, conv_ptr, channel + 2 * WIDTH, tap, in_head, 3 * WIDTH, TAPS)
    z = _load_decay(decay_ptr + token * decay_stride, decay_up_ptr, head * DIM + row, DIM, BLOCK_D)
    z += tl.load(dt_bias_ptr + head * DIM + row, row < DIM, 0.0)
    a_log = tl.load(a_log_ptr + head)
    beta = tl.load(beta_ptr + token * beta_stride + head).to(tl.float32)
    state_ptrs = state_ptr + slot * state_stride + head * DIM * DIM + (row * DIM + column)
    in_state = (row < DIM) & in_head
    state = tl.load(state_ptrs, in_state, 0.0)
    gate = tl.load(gate_ptr + token * gate_stride + channel, in_head, 0.0).to(tl.float32)
    norm = tl.load(norm_ptr + column, in_head, 0.0)

    tl.debug_barrier()  # each row of the window is about to be overwritten by the warp that read the next one
    moved_ptrs, moves = window_ptr + (tap - 1) * 3 * WIDTH + channel, in_head & (tap > 0) & (tap < TAPS)
    q = _convolve(*q_taps, moved_ptrs, moves)
    k = _convolve(*k_taps, moved_ptrs + WIDTH, moves)
    v = _convolve(*v_taps, moved_ptrs + 2 * WIDTH, moves)
    q = tl.trans(q * inverse_length(q) * QUERY_SCALE)
    k = tl.trans(k * inverse_length(k))
    state *= kda_decay(z, a_log, LOWER_BOUND)
    state += k * (tl.sigmoid(beta) * (v - tl.sum(state * k, -2, keep_dims=True)))
    out = tl.sum(state * q, -2, keep_dims=True)
    tl.store(state_ptrs, state, in_state)
    tl.store(out_ptr + token * WIDTH + channel, out * inverse_rms(out, eps, DIM) * tl.sigmoid(gate) * norm, in_head)
