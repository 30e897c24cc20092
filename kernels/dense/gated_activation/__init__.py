"""The gated activation between the two matrices of a dense or shared feed-forward block."""

from typing import Protocol

from torch import Tensor

from kimi_launch.kernels.common.activation import Activation


class GatedActivation(Protocol):
    def __call__(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """[tokens, 2 * width], gate first, to a new [tokens, width]. The input's rows may be strided."""
