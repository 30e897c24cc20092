"""In the Numba version of KDA decode, a task takes one head of one sequence and reads its state once."""

from torch import Tensor

from kimi_launch.kernels.common.jit.language import WIDE, Pointer, copy, row, scratch, with_stride
from kimi_launch.kernels.common.jit.launch import Kernel
from kimi_launch.kernels.common.numba_product import as_operands, product
from kimi_launch.kernels.kda.numba_delta_rule import (
    LOG_DECAY,
    STEP_ROWS,
    advance,
    convolve,
    gate_arguments,
    gated_norm,
    prepare,
)
from kimi_launch.kernels.kda.types import KdaInputs, KdaWeights


def kda_decode(
    inputs: KdaInputs, weights: KdaWeights, window: Tensor, state: Tensor, slots: Tensor, decay_up: Tensor | None = None
) -> Tensor:
    (qkv, decay, beta, gate), (_, heads, dim, _) = inputs, state.shape
    out = gate.new_empty(gate.shape)
    if decay_up is not None:
        decay = product(as_operands(decay), decay_up, gate.new_empty(gate.shape))
    _kda_decode(
        gate.shape[0] * heads,
        *(qkv, decay, beta, gate, weights.taps, weights.norm, *gate_arguments(weights), float(weights.eps)),
        *(window, state, slots, out, window.shape[1], heads, dim),
    )
    return out


@Kernel
def _kda_decode(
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
    slots: Pointer,
    out: Pointer,
    history: int,
    heads: int,
    dim: int,
) -> None:
    token, head = task // heads, task % heads
    slot, own, step = row(slots, token)[0], head * dim, scratch(STEP_ROWS, dim)
    window, state = with_stride(row(windows, slot), 3 * heads * dim), with_stride(row(states, slot) + own * dim, dim)
    for part in range(3):
        at = part * heads * dim + own
        convolve(row(qkv, token) + at, window + at, taps + at, row(step, part), history, dim)
    copy(row(decay, token) + own, row(step, LOG_DECAY), dim)
    prepare(step, row(beta, token)[head], dt_bias + own, rates + own, lower_bound, dim)
    for first in range(0, dim, WIDE):
        advance(state + first, step, first, dim - first, dim)
    gated_norm(step, row(gate, token) + own, norm, row(out, token) + own, eps, dim)
