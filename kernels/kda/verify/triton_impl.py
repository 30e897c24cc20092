"""The Triton version of KDA verification is one launch, in which each head's state stays in registers."""

import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.runs import Records, VerifyMetadata
from kimi_launch.kernels.common.triton_common import heads_per_program, inverse_rms, padded, program_heads
from kimi_launch.kernels.kda.triton_delta_rule import (
    conv_inputs,
    convolve_taps,
    delta_rule,
    inverse_length,
    kda_log_decay,
)
from kimi_launch.kernels.kda.types import KdaInputs, KdaWeights
from kimi_launch.kernels.registry.tuning import launch_config


def kda_verify(
    inputs: KdaInputs, weights: KdaWeights, window: Tensor, state: Tensor, runs: VerifyMetadata, records: Records
) -> Tensor:
    _, heads, dim, _ = state.shape
    taps = weights.conv.shape[1]
    out = inputs.gate.new_empty(inputs.gate.shape)
    block_h = heads_per_program(heads)
    config = launch_config("kda_verify", (heads, dim, out.element_size()), len(out), warps=8 if dim > 64 else 4)
    _verify_kernel[runs.table.shape[1], heads // block_h](
        *inputs,
        weights.conv,
        weights.a_log,
        weights.dt_bias,
        weights.norm,
        window,
        state,
        runs.table,
        *records,
        out,
        *(tensor.stride(0) for tensor in (*inputs, window, state)),
        records.qkv.shape[1],
        len(out),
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
    )
    return out


@triton.jit
def _convolve(
    x_ptr: tl.tensor,
    x_stride: int,
    window_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    record_ptr: tl.tensor,
    place: tl.tensor,
    channel: tl.tensor,
    in_head: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
) -> tl.tensor:
    """Returns these channels' convolution and SiLU at a place in the run, [1, dim], and records that token's input."""
    tap = tl.arange(0, BLOCK_TAPS)[:, None]
    is_tap = in_head & (tap < TAPS)
    inputs = conv_inputs(window_ptr + channel, x_ptr + channel, x_stride, place + tap, is_tap, CHANNELS, TAPS)
    tl.store(record_ptr + channel + 0 * tap, inputs, in_head & (tap == TAPS - 1))
    return convolve_taps(inputs, tl.load(weight_ptr + channel * TAPS + tap, is_tap, 0.0))


@triton.jit(do_not_specialize=["runs_ptr", "beta_ptr", "longest", "rows"])
def _verify_kernel(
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
    runs_ptr: tl.tensor,
    raw_ptr: tl.tensor,
    steps_ptr: tl.tensor,
    out_ptr: tl.tensor,
    qkv_stride: int,
    decay_stride: int,
    beta_stride: int,
    gate_stride: int,
    window_stride: int,
    state_stride: int,
    longest: int,
    rows: int,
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
    run, count = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    head = program_heads(1, BLOCK_H)
    slot = tl.load(runs_ptr + run).to(tl.int64)
    start = tl.load(runs_ptr + count + run).to(tl.int64)
    length = tl.load(runs_ptr + 2 * count + run)
    row, column = tl.arange(0, BLOCK_D)[:, None], tl.arange(0, BLOCK_D)[None, :]
    in_head = column < DIM
    channel = head * DIM + column

    # A graph pads its batch with empty runs, and with rows of no run, which all programs take in turn.
    used_rows = tl.load(runs_ptr + 2 * count - 1) + tl.load(runs_ptr + 3 * count - 1)
    for spare in range(used_rows + run, rows, count):
        tl.store(out_ptr + spare * WIDTH + channel, 0.0, in_head)
    if length == 0:
        return

    a_log, dt_bias = tl.load(a_log_ptr + head), tl.load(dt_bias_ptr + channel, in_head, 0.0)
    norm = tl.load(norm_ptr + column, in_head, 0.0)
    state = tl.load(state_ptr + slot * state_stride + (head * DIM + row) * DIM + column, (row < DIM) & in_head, 0.0)
    qkv_ptr += start * qkv_stride
    window_ptr += slot * window_stride

    for place in range(length):
        token, record = start + place, (slot * longest + place) * 3 * WIDTH
        z = tl.load(decay_ptr + token * decay_stride + channel, in_head, 0.0).to(tl.float32)
        log_decay = kda_log_decay(z + dt_bias, a_log, LOWER_BOUND)
        beta = tl.sigmoid(tl.load(beta_ptr + token * beta_stride + head).to(tl.float32))
        gate = tl.sigmoid(tl.load(gate_ptr + token * gate_stride + channel, in_head, 0.0).to(tl.float32)) * norm

        at = qkv_ptr, qkv_stride, window_ptr, conv_ptr, raw_ptr + record, place
        q = _convolve(*at, channel, in_head, 3 * WIDTH, TAPS, BLOCK_TAPS)
        k = _convolve(*at, channel + WIDTH, in_head, 3 * WIDTH, TAPS, BLOCK_TAPS)
        v = _convolve(*at, channel + 2 * WIDTH, in_head, 3 * WIDTH, TAPS, BLOCK_TAPS)
        q = q * inverse_length(q) * QUERY_SCALE
        k *= inverse_length(k)
        state, written, out = delta_rule(state, tl.trans(q), tl.trans(k), v, tl.trans(tl.exp(log_decay)), beta)

        step_ptrs = steps_ptr + record + channel
        tl.store(step_ptrs, k, in_head)
        tl.store(step_ptrs + WIDTH, log_decay, in_head)
        tl.store(step_ptrs + 2 * WIDTH, written, in_head)
        tl.store(out_ptr + token * WIDTH + channel, out * inverse_rms(out, eps, DIM) * gate, in_head)
