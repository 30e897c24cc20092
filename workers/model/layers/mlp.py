"""The MLP is the gated feed-forward block of the dense layers."""

from torch import Tensor

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.layers.linear import projection
from kimi_launch.workers.model.weights import Weights


class MLP:
    """This layer computes the rank's share of the MLP's width.

    The gate and up projections are column-parallel. The down projection is row-parallel, so `forward` returns a partial
    sum.
    """

    def __init__(self, ctx: ModelContext, weights: Weights, activation: Activation) -> None:
        self.kernels = ctx.kernels
        self.activation = activation
        self.gate_up = projection(ctx, weights, "gate_up")
        self.down = projection(ctx, weights, "down")

    def forward(self, hidden_states: Tensor, out: Tensor | None = None) -> Tensor:
        activated = self.kernels.gated_activation(self.gate_up(hidden_states), self.activation)
        return self.down(activated, out=out)

    __call__ = forward
