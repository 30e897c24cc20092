"""The Numba version of KDA verification decodes a run's tokens in turn, on a copy of the state."""

from torch import Tensor

from kimi_launch.kernels.common.jit.language import WIDE, Pointer, copy, row, scratch, with_stride
from kimi_launch.kernels.common.jit.launch import Kernel
from kimi_launch.kernels.common.runs import Records, VerifyMetadata
from kimi_launch.kernels.kda.numba_delta_rule import (
    KEY,
    LOG_DECAY,
    STEP_ROWS,
    VALUE,
    advance,
    convolve,
    copy_rows,
    gate_arguments,
    gated_norm,
    prepare,
)
from kimi_launch.kernels.kda.types import KdaInputs, KdaWeights


def kda_verify(
    inputs: KdaInputs, weights: KdaWeights, window: Tensor, state: Tensor, runs: VerifyMetadata, records: Records
) -> Tensor:
    (_, heads, dim, _), gate = state.shape, inputs.gate
    out = gate.new_empty(gate.shape) if runs.even else gate.new_zeros(gate.shape)
    _kda_verify(
        runs.table.shape[1] * heads,
        *(*inputs, weights.taps, weights.norm, *gate_arguments(weights), float(weights.eps)),
        *(window, state, runs.table, *records, out, window.shape[1], heads, dim),
    )
    return out


@Kernel
def _kda_verify(
    task: int,
    qkv: Pointer,
    decay: Pointer,
    beta: Pointer,
    gate: Pointer,
    taps: Pointer,
    norm: Pointer,
    dt_bias: Pointer,
    rates: Pointer,
    lower_bound: float,
    eps: float,
    windows: Pointer,
    states: Pointer,
    runs: Pointer,
    recorded_qkv: Pointer,
    recorded_steps: Pointer,
    out: Pointer,
    history: int,
    heads: int,
    dim: int,
) -> None:
    run, head = task // heads, task % heads
    slot, start, length = runs[run], row(runs, 1)[run], row(runs, 2)[run]
    if length == 0:
        return
    own, width = head * dim, heads * dim
    step, recent, state = scratch(STEP_ROWS, dim), scratch(3 * history, dim), scratch(dim, dim)
    copy_rows(with_stride(row(states, slot) + own * dim, dim), state, dim, dim)
    for part in range(3):
        window = with_stride(row(windows, slot) + part * width + own, 3 * width)
        copy_rows(window, row(recent, part * history), history, dim)
    for token in range(start, start + length):
        entry = (token - start) * 3 * width
        for part in range(3):
            at = part * width + own
            copy(row(qkv, token) + at, row(recorded_qkv, slot) + entry + at, dim)
            convolve(row(qkv, token) + at, row(recent, part * history), taps + at, row(step, part), history, dim)
        copy(row(decay, token) + own, row(step, LOG_DECAY), dim)
        prepare(step, row(beta, token)[head], dt_bias + own, rates + own, lower_bound, dim)
        for first in range(0, dim, WIDE):
            advance(state + first, step, first, dim - first, dim)
        for part, source in enumerate((KEY, LOG_DECAY, VALUE)):
            copy(row(step, source), row(recorded_steps, slot) + entry + part * width + own, dim)
        gated_norm(step, row(gate, token) + own, norm, row(out, token) + own, eps, dim)
