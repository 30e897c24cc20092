"""The gated feed-forward block, over this rank's share of its width."""

from torch import Tensor

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.workers.model.context import Rig
from kimi_launch.workers.model.forward_batch import Batch
from kimi_launch.workers.model.layers.linear import projection
from kimi_launch.workers.model.weights import Weights


class FeedForward:
    def __init__(self, rig: Rig, weights: Weights) -> None:
        self.replica = rig.mesh.replica
        self.kernels = rig.kernels
        self.activation = Activation(rig.config.situ_caps)
        self.gate_up = projection(rig, weights, "gate_up")
        self.down = projection(rig, weights, "down")

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        activated = self.kernels.gated_activation(self.gate_up(x), self.activation)
        return self.replica.all_reduce(self.down(activated, out=self.replica.staging(x)))
