"""The Triton version of KDA verification is one launch, in which each head's state stays in registers.

Only the delta rule takes a run's tokens in turn. The convolution and the gates before it, and the norm after it, take
several at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.runs import Records, VerifyMetadata
from kimi_launch.kernels.common.triton_common import (
    IS_INTERPRETED,
    await_inputs,
    heads_per_program,
    inverse_rms,
    padded,
    program_heads,
)
from kimi_launch.kernels.kda.triton_delta_rule import (
    conv_inputs,
    inverse_length,
    kda_log_decay,
)
from kimi_launch.kernels.kda.types import KdaInputs, KdaWeights
from kimi_launch.kernels.registry.tuning import launch_config

TOKENS_AT_ONCE = 8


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
        out.new_empty((len(out), 4, heads * dim), dtype=torch.float32),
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
        BLOCK_T=TOKENS_AT_ONCE,
        num_warps=config["warps"],
        launch_pdl=True,
    )
    return out


@triton.jit
def _convolve(
    x_ptr: tl.tensor,
    x_stride: int,
    window_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    record_ptrs: tl.tensor,
    place: tl.tensor,
    channel: tl.tensor,
    in_head: tl.tensor,
    in_run: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """Returns these channels' convolution and SiLU at some places in the run, and records those tokens' inputs."""
    total = 0.0
    for tap in tl.static_range(TAPS):
        inputs = conv_inputs(window_ptr + channel, x_ptr + channel, x_stride, place + tap, in_run, CHANNELS, TAPS)
        total += inputs * tl.load(weight_ptr + channel * TAPS + tap, in_head, 0.0)
    tl.store(record_ptrs + channel, inputs, in_run)
    return total * tl.sigmoid(total)


@triton.jit
def _add_pairs(a: tl.tensor, b: tl.tensor, other_a: tl.tensor, other_b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return a + other_a, b + other_b


@triton.jit
def _sum_columns(a: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Reduces two tiles in one exchange between the warps. The interpreter would do that element by element."""
    if IS_INTERPRETED:
        sums = tl.sum(a, -2, keep_dims=True), tl.sum(b, -2, keep_dims=True)
    else:
        sums = tl.reduce((a, b), -2, _add_pairs, keep_dims=True)
    return sums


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
    scratch_ptr: tl.tensor,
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
    BLOCK_T: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = HEADS * DIM
    run, count = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    head = program_heads(1, BLOCK_H)
    await_inputs()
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

    state = tl.load(state_ptr + slot * state_stride + (head * DIM + row) * DIM + column, (row < DIM) & in_head, 0.0)
    a_log, dt_bias = tl.load(a_log_ptr + head), tl.load(dt_bias_ptr + channel, in_head, 0.0)
    qkv_ptr += start * qkv_stride
    window_ptr += slot * window_stride
    raw_ptr += slot * longest * 3 * WIDTH
    steps_ptr += slot * longest * 3 * WIDTH  # a token has its key, its log-decay and the value written
    scratch_ptr += start * 4 * WIDTH  # a token has its query, its decay, its value and what it reads of the state

    for first in range(0, length, BLOCK_T):
        place = first + tl.arange(0, BLOCK_T)[:, None]
        in_run = (place < length) & in_head
        at = qkv_ptr, qkv_stride, window_ptr, conv_ptr, raw_ptr + place * 3 * WIDTH, place
        q = _convolve(*at, channel, in_head, in_run, 3 * WIDTH, TAPS)
        k = _convolve(*at, channel + WIDTH, in_head, in_run, 3 * WIDTH, TAPS)
        v = _convolve(*at, channel + 2 * WIDTH, in_head, in_run, 3 * WIDTH, TAPS)
        z = tl.load(decay_ptr + (start + place) * decay_stride + channel, in_run, 0.0).to(tl.float32)
        log_decay = kda_log_decay(z + dt_bias, a_log, LOWER_BOUND)
        step_ptrs, scratch_ptrs = steps_ptr + place * 3 * WIDTH + channel, scratch_ptr + place * 4 * WIDTH + channel
        tl.store(step_ptrs, k * inverse_length(k), in_run)
        tl.store(step_ptrs + WIDTH, log_decay, in_run)
        tl.store(scratch_ptrs, q * inverse_length(q) * QUERY_SCALE, in_run)
        tl.store(scratch_ptrs + WIDTH, tl.exp(log_decay), in_run)
        tl.store(scratch_ptrs + 2 * WIDTH, v, in_run)
    tl.debug_barrier()

    for token in range(length):
        step_ptr, own_ptr = steps_ptr + token * 3 * WIDTH + head * DIM, scratch_ptr + token * 4 * WIDTH + head * DIM
        query, key = tl.load(own_ptr + row, row < DIM, 0.0), tl.load(step_ptr + row, row < DIM, 0.0)
        state *= tl.load(own_ptr + WIDTH + row, row < DIM, 0.0)
        beta = tl.sigmoid(tl.load(beta_ptr + (start + token) * beta_stride + head).to(tl.float32))
        read, recalled = _sum_columns(state * query, state * key)
        written = beta * (tl.load(own_ptr + 2 * WIDTH + column, in_head, 0.0) - recalled)
        state += key * written
        tl.store(step_ptr + 2 * WIDTH + column, written, in_head)
        tl.store(own_ptr + 3 * WIDTH + column, read, in_head)
    tl.debug_barrier()

    norm = tl.load(norm_ptr + column, in_head, 0.0)
    for first in range(0, length, BLOCK_T):
        place = first + tl.arange(0, BLOCK_T)[:, None]
        in_run = (place < length) & in_head
        step_ptrs, scratch_ptrs = steps_ptr + place * 3 * WIDTH + channel, scratch_ptr + place * 4 * WIDTH + channel
        # A token also reads what it has just written.
        overlap = tl.sum(tl.load(scratch_ptrs, in_run, 0.0) * tl.load(step_ptrs, in_run, 0.0), -1, keep_dims=True)
        out = tl.load(scratch_ptrs + 3 * WIDTH, in_run, 0.0) + overlap * tl.load(step_ptrs + 2 * WIDTH, in_run, 0.0)
        gate = tl.sigmoid(tl.load(gate_ptr + (start + place) * gate_stride + channel, in_run, 0.0).to(tl.float32))
        tl.store(out_ptr + (start + place) * WIDTH + channel, out * inverse_rms(out, eps, DIM) * gate * norm, in_run)
