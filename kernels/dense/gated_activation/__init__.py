"""The `gated_activation` operator is vLLM's `silu_and_mul`, or its SiTU counterpart."""

from typing import Protocol

from torch import Tensor

from kimi_launch.kernels.common.activation import Activation


class GatedActivation(Protocol):
    """This operator applies the activation between the two matrices of a dense or shared feed-forward block."""

    def __call__(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """Maps [tokens, 2 * width], gate first, to a new [tokens, width]. The input's rows may be strided."""
