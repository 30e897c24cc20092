"""In the Numba version of KDA prefill, a task takes one head through one span, with its state in strips."""

from torch import Tensor

from kimi_launch.kernels.common.jit.language import WIDE, Pointer, cdiv, clear, copy, row, scratch, with_stride
from kimi_launch.kernels.common.jit.launch import Kernel
from kimi_launch.kernels.common.spans import KDA_CHUNK, KdaSpans, PaddedSpans
from kimi_launch.kernels.kda.numba_delta_rule import (
    LOG_DECAY,
    STEP_ROWS,
    advance,
    copy_rows,
    gate_arguments,
    gated_norm,
    prepare,
    span_tables,
)
from kimi_launch.kernels.kda.types import KdaInputs, KdaWeights


def kda_prefill(inputs: KdaInputs, weights: KdaWeights, state: Tensor, slots: Tensor, spans: KdaSpans) -> Tensor:
    (table, chunks, bounds), (_, heads, dim, _), gate = span_tables(spans), state.shape, inputs.gate
    out = gate.new_zeros(gate.shape) if isinstance(spans, PaddedSpans) else gate.new_empty(gate.shape)
    _kda_prefill(
        table.shape[1] * heads,
        *(*inputs, weights.norm, *gate_arguments(weights), float(weights.eps)),
        *(state, slots, table, chunks, bounds, out, heads, dim),
    )
    return out


@Kernel
def _kda_prefill(
    task: int,
    qkv: Pointer,
    decay: Pointer,
    beta: Pointer,
    gate: Pointer,
    norm: Pointer,
    dt_bias: Pointer,
    rates: Pointer,
    lower_bound: float,
    eps: float,
    states: Pointer,
    slots: Pointer,
    table: Pointer,
    chunks: Pointer,
    bounds: Pointer,
    out: Pointer,
    heads: int,
    dim: int,
) -> None:
    span, head = task // heads, task % heads
    if row(table, 1)[span] == 0:
        return
    own, strips, steps = head * dim, scratch(cdiv(dim, WIDE) * dim, WIDE), scratch(KDA_CHUNK * STEP_ROWS, dim)
    clear(strips, cdiv(dim, WIDE) * dim * WIDE)
    state = with_stride(row(states, slots[span]) + own * dim, dim)
    for first in range(0, dim if row(table, 2)[span] else 0, WIDE):
        copy_rows(state + first, strips + first * dim, dim, min(WIDE, dim - first))
    for index in range(bounds[span], bounds[span + 1]):
        start, length, snapshot_slot = row(chunks, index)[1], row(chunks, index)[2], row(chunks, index)[3]
        for token in range(start, start + length):
            step = row(steps, (token - start) * STEP_ROWS)
            copy_rows(with_stride(row(qkv, token) + own, heads * dim), step, 3, dim)
            copy(row(decay, token) + own, row(step, LOG_DECAY), dim)
            prepare(step, row(beta, token)[head], dt_bias + own, rates + own, lower_bound, dim)
        for first in range(0, dim, WIDE):
            strip = strips + first * dim
            for place in range(length):
                advance(strip, row(steps, place * STEP_ROWS), first, WIDE, dim)
            if snapshot_slot >= 0:
                snapshot = with_stride(row(states, snapshot_slot) + own * dim, dim)
                copy_rows(strip, snapshot + first, dim, min(WIDE, dim - first))
        for token in range(start, start + length):
            step = row(steps, (token - start) * STEP_ROWS)
            gated_norm(step, row(gate, token) + own, norm, row(out, token) + own, eps, dim)
    for first in range(0, dim, WIDE):
        copy_rows(strips + first * dim, state + first, dim, min(WIDE, dim - first))
