"""This is the torch version of the gated activation."""

from torch import Tensor

from kimi_launch.kernels.common.activation import Activation


def gated_activation(gate_up: Tensor, activation: Activation) -> Tensor:
    return activation(gate_up)
