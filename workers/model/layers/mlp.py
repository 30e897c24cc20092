"""The gated feed-forward block, over this rank's share of its width."""

from torch import Tensor

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.forward_batch import ForwardBatch
from kimi_launch.workers.model.layers.linear import projection
from kimi_launch.workers.model.weights import Weights


class MLP:
    def __init__(self, ctx: ModelContext, weights: Weights) -> None:
        self.replica = ctx.parallel_state.attn_tp_group
        self.kernels = ctx.kernels
        self.activation = Activation(ctx.config.situ_caps)
        self.gate_up = projection(ctx, weights, "gate_up")
        self.down = projection(ctx, weights, "down")

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        activated = self.kernels.gated_activation(self.gate_up(x), self.activation)
        return self.replica.all_reduce(self.down(activated, out=self.replica.staging(x)))
