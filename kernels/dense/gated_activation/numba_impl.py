"""This is the Numba version of the gated activation."""

import torch
from torch import Tensor

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.kernels.common.jit.language import WIDE, Pointer, given, load_wide, row, sigmoid, store, tanh
from kimi_launch.kernels.common.jit.launch import Kernel, optional


def gated_activation(gate_up: Tensor, activation: Activation, sources: Tensor | None = None) -> Tensor:
    """It leaves unset each row for which the int32 `sources` have -1."""
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out, caps = gate_up.new_empty(tokens, width), map(float, activation.soft_caps or (0, 0))
    _gated_activation(tokens, gate_up, optional(sources, torch.int32), out, width, *caps)
    return out


@Kernel
def _gated_activation(
    token: int, gate_up: Pointer, sources: Pointer, out: Pointer, width: int, gate_cap: float, up_cap: float
) -> None:
    if given(sources) and sources[token] < 0:
        return
    both = row(gate_up, token)
    for at in range(0, width, WIDE):
        gate, up = load_wide(both + at, width - at), load_wide(both + width + at, width - at)
        share = sigmoid(gate)
        if gate_cap:
            gate, up = tanh(gate * (1 / gate_cap)) * gate_cap, tanh(up * (1 / up_cap)) * up_cap
        store(row(out, token) + at, gate * share * up, width - at)
