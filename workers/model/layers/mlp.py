"""The MLP is the gated feed-forward block of the dense layers."""

from torch import Tensor

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.forward_batch import ForwardBatch
from kimi_launch.workers.model.layers.linear import projection
from kimi_launch.workers.model.weights import Weights


class MLP:
    """This layer computes the rank's share of the MLP's width.

    The gate and up projections are column-parallel. The down projection is row-parallel, so `forward` ends in a
    tensor-parallel all-reduce.
    """

    def __init__(self, ctx: ModelContext, weights: Weights) -> None:
        self.attn_tp_group = ctx.parallel_state.attn_tp_group
        self.kernels = ctx.kernels
        self.activation = Activation(ctx.config.situ_caps)
        self.gate_up = projection(ctx, weights, "gate_up")
        self.down = projection(ctx, weights, "down")

    def forward(self, hidden_states: Tensor, batch: ForwardBatch) -> Tensor:
        activated = self.kernels.gated_activation(self.gate_up(hidden_states), self.activation)
        partial_sum = self.down(activated, out=self.attn_tp_group.staging(hidden_states))
        return self.attn_tp_group.all_reduce(partial_sum)

    __call__ = forward
