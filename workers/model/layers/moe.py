"""The mixture of experts: an FP32 router, routed experts in a latent space, and shared experts."""

from torch import Tensor

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.kernels.dense.linear import Dense
from kimi_launch.kernels.moe.fused_moe import ExpertMatrices
from kimi_launch.kernels.moe.fused_moe.cpu_panels import arrange_in_panels
from kimi_launch.kernels.moe.topk import Routing, RoutingRule
from kimi_launch.workers.distributed.moe_dispatch import run_on_expert_ranks
from kimi_launch.workers.model.context import Rig
from kimi_launch.workers.model.forward_batch import Batch
from kimi_launch.workers.model.layers.linear import optional_projection
from kimi_launch.workers.model.weights import Weights


class Router:
    """Works in FP32 throughout: BF16 flips close choices, and layouts then disagree."""

    def __init__(self, rig: Rig, weights: Weights) -> None:
        shape = rig.config.moe
        self.kernel = rig.kernels.route
        self.rule = RoutingRule(shape.chosen, shape.renormalize, shape.scaling)
        self.matrix = Dense(weights["router"])
        self.bias = weights["router_bias"]

    def __call__(self, x: Tensor, held: range | None = None) -> Routing:
        return self.kernel(self.matrix.fp32(x), self.bias, self.rule, held)


class LocalExperts:
    """The routed experts that this rank holds."""

    def __init__(self, rig: Rig, weights: Weights) -> None:
        self.kernel = rig.kernels.experts
        self.activation = Activation(rig.config.situ_caps)
        self.held = rig.mesh.layout.experts_of(rig.mesh.rank, rig.config.moe.experts)
        self.max_tokens = rig.settings.max_expert_tokens
        self.gate_up = ExpertMatrices(weights["gate_up"], weights.get("gate_up_scales"))
        self.down = ExpertMatrices(weights["down"], weights.get("down_scales"))
        if rig.settings.kernels.backends()["experts"] == "torch":
            arrange_in_panels(self.gate_up, self.down)

    def __call__(self, x: Tensor, routing: Routing, out: Tensor | None = None) -> Tensor:
        ids, weights, order = routing
        if len(x) <= self.max_tokens:
            matrices = self.gate_up, self.down
            return self.kernel(x, ids, weights, *matrices, self.activation, first=self.held.start, order=order, out=out)
        out = x.new_empty(x.shape) if out is None else out
        count = -(-len(x) // self.max_tokens)  # of even pieces: a short last one would need kernels of its own
        pieces = zip(*(part.tensor_split(count) for part in (x, ids, weights, out)), strict=True)
        for rows, own_ids, own_weights, sums in pieces:
            self(rows, Routing(own_ids, own_weights), sums)
        return out


class MixtureOfExperts:
    def __init__(self, rig: Rig, weights: Weights) -> None:
        self.mesh = rig.mesh
        self.kernels = rig.kernels
        self.eps = rig.config.eps
        self.router = Router(rig, weights)
        self.experts = LocalExperts(rig, weights.under("experts"))
        self.latent = rig.config.moe.latent or 0
        self.in_proj = optional_projection(rig, weights, "in_proj")
        self.shared_down = optional_projection(rig, weights, "shared_down")
        self.latent_norm = weights.get("latent_norm")
        self.latent_up = optional_projection(rig, weights, "latent_up")

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        replica, latent = self.mesh.replica, self.latent
        projected = self.in_proj(x) if self.in_proj else x
        if self.latent_up is None:
            routed = self._routed(x, x, batch, out=replica.staging(x))
            return replica.all_reduce(self._shared(projected, add=routed, out=routed) if self.shared_down else routed)

        narrow, gate_up = projected[:, :latent], projected[:, latent:]
        if self.shared_down is None:
            routed = self._routed(x, narrow, batch, out=replica.staging(narrow))
            return self.latent_up(self._normed(replica.all_reduce(routed)))
        if replica.size == 1:
            routed, shared = self._routed(x, narrow, batch), self._shared(gate_up)
        else:  # the latent norm needs the whole routed sum; the shared experts' rides along
            width = latent + x.shape[1]
            if (both := replica.staging(x, width)) is None:
                both = x.new_empty(len(x), width)
            self._routed(x, narrow, batch, out=both[:, :latent])
            self._shared(gate_up, out=both[:, latent:])
            routed, shared = replica.all_reduce(both).split([latent, x.shape[1]], dim=1)
        return self.latent_up(self._normed(routed), add=shared, out=shared)

    def _routed(self, x: Tensor, inputs: Tensor, batch: Batch, out: Tensor | None = None) -> Tensor:
        """The experts that `x` chooses, on `inputs`. Under TEP the sum is partial, and may go to `out`."""
        if self.mesh.layout.replicas == 1:
            return self.experts(inputs, self.router(x, self.experts.held), out)
        world, limit = self.mesh.world, self.experts.max_tokens
        return run_on_expert_ranks(world, self.experts, inputs, self.router(x), batch.rank_tokens, limit)

    def _shared(self, gate_up: Tensor, add: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        assert self.shared_down is not None
        return self.shared_down(self.kernels.gated_activation(gate_up, self.experts.activation), add, out)

    def _normed(self, routed: Tensor) -> Tensor:
        return routed if self.latent_norm is None else self.kernels.row_norm(routed, self.latent_norm, self.eps)
