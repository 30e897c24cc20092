"""The gated activation in torch."""

from torch import Tensor

from kimi_launch.kernels.common.activation import Activation


def gated_activation(gate_up: Tensor, activation: Activation) -> Tensor:
    return activation(gate_up)
