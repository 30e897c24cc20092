"""The mixture of experts: an FP32 router, routed experts in a latent space, and shared experts."""

from torch import Tensor

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.kernels.dense.linear import Dense
from kimi_launch.kernels.moe.fused_moe import ExpertMatrices
from kimi_launch.kernels.moe.fused_moe.cpu_panels import arrange_in_panels
from kimi_launch.kernels.moe.topk import Routing, RoutingRule
from kimi_launch.workers.distributed.moe_dispatch import run_on_expert_ranks
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.forward_batch import ForwardBatch
from kimi_launch.workers.model.layers.linear import optional_projection
from kimi_launch.workers.model.weights import Weights


class MoEGate:
    """Works in FP32 throughout: BF16 flips close choices, and layouts then disagree."""

    def __init__(self, ctx: ModelContext, weights: Weights) -> None:
        shape = ctx.config.moe
        self.kernel = ctx.kernels.route
        self.rule = RoutingRule(shape.num_experts_per_token, shape.moe_renormalize, shape.routed_scaling_factor)
        self.matrix = Dense(weights["router"])
        self.bias = weights["router_bias"]

    def __call__(self, x: Tensor, held: range | None = None) -> Routing:
        return self.kernel(self.matrix.fp32(x), self.bias, self.rule, held)


class LocalExperts:
    """The routed experts that this rank holds."""

    def __init__(self, ctx: ModelContext, weights: Weights) -> None:
        self.kernel = ctx.kernels.experts
        self.activation = Activation(ctx.config.situ_caps)
        self.held = ctx.parallel_state.parallel_config.experts_of(ctx.parallel_state.rank, ctx.config.moe.num_experts)
        self.max_tokens = ctx.settings.moe_max_num_tokens
        self.gate_up = ExpertMatrices(weights["gate_up"], weights.get("gate_up_scales"))
        self.down = ExpertMatrices(weights["down"], weights.get("down_scales"))
        if ctx.settings.kernels.backends()["experts"] == "torch":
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


class KimiMoE:
    def __init__(self, ctx: ModelContext, weights: Weights) -> None:
        self.parallel_state = ctx.parallel_state
        self.kernels = ctx.kernels
        self.eps = ctx.config.rms_norm_eps
        self.router = MoEGate(ctx, weights)
        self.experts = LocalExperts(ctx, weights.under("experts"))
        self.latent = ctx.config.moe.routed_expert_hidden_size or 0
        self.in_proj = optional_projection(ctx, weights, "in_proj")
        self.shared_down = optional_projection(ctx, weights, "shared_down")
        self.latent_norm = weights.get("latent_norm")
        self.latent_up = optional_projection(ctx, weights, "latent_up")

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        replica, latent = self.parallel_state.attn_tp_group, self.latent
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

    def _routed(self, x: Tensor, inputs: Tensor, batch: ForwardBatch, out: Tensor | None = None) -> Tensor:
        """The experts that `x` chooses, on `inputs`. Under TEP the sum is partial, and may go to `out`."""
        if self.parallel_state.parallel_config.dp_size == 1:
            return self.experts(inputs, self.router(x, self.experts.held), out)
        world, limit = self.parallel_state.world_group, self.experts.max_tokens
        return run_on_expert_ranks(world, self.experts, inputs, self.router(x), batch.num_tokens_across_dp, limit)

    def _shared(self, gate_up: Tensor, add: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        assert self.shared_down is not None
        return self.shared_down(self.kernels.gated_activation(gate_up, self.experts.activation), add, out)

    def _normed(self, routed: Tensor) -> Tensor:
        return routed if self.latent_norm is None else self.kernels.row_norm(routed, self.latent_norm, self.eps)
