"""The mixture of experts (MoE) has an FP32 router, routed experts in a latent space, and shared experts."""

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
    """The gate, or router, chooses each token's top-k experts.

    It works in FP32 throughout: BF16 flips close choices, and parallel layouts then disagree.
    """

    def __init__(self, ctx: ModelContext, weights: Weights) -> None:
        moe = ctx.config.moe
        self.kernel = ctx.kernels.route
        self.rule = RoutingRule(moe.num_experts_per_token, moe.moe_renormalize, moe.routed_scaling_factor)
        self.matrix = Dense(weights["router"])
        self.bias = weights["router_bias"]

    def forward(self, hidden_states: Tensor, held: range | None = None) -> Routing:
        return self.kernel(self.matrix.fp32(hidden_states), self.bias, self.rule, held)

    __call__ = forward


class LocalExperts:
    """This layer runs the routed experts that the rank holds, through the fused MoE kernel."""

    def __init__(self, ctx: ModelContext, weights: Weights) -> None:
        self.kernel = ctx.kernels.experts
        self.activation = Activation(ctx.config.situ_caps)
        parallel_config, rank = ctx.parallel_state.parallel_config, ctx.parallel_state.rank
        self.held = parallel_config.experts_of(rank, ctx.config.moe.num_experts)
        self.max_tokens = ctx.settings.max_expert_tokens
        self.gate_up = ExpertMatrices(weights["gate_up"], weights.get("gate_up_scales"))
        self.down = ExpertMatrices(weights["down"], weights.get("down_scales"))
        if ctx.settings.kernels.backends()["experts"] == "torch":
            arrange_in_panels(self.gate_up, self.down)

    def forward(self, hidden_states: Tensor, routing: Routing, out: Tensor | None = None) -> Tensor:
        ids, weights, order = routing
        if len(hidden_states) <= self.max_tokens:
            matrices = self.gate_up, self.down
            return self.kernel(
                hidden_states, ids, weights, *matrices, self.activation, first=self.held.start, order=order, out=out
            )
        out = hidden_states.new_empty(hidden_states.shape) if out is None else out
        # Even pieces, since a short last one would need kernels of its own.
        count = -(-len(hidden_states) // self.max_tokens)
        pieces = zip(*(part.tensor_split(count) for part in (hidden_states, ids, weights, out)), strict=True)
        for rows, own_ids, own_weights, sums in pieces:
            self(rows, Routing(own_ids, own_weights), sums)
        return out

    __call__ = forward


class KimiMoE:
    """This layer sums each token's routed experts and the shared experts.

    Under TEP every rank sees all tokens and computes a partial sum, from its own routed experts and its row-parallel
    share of the shared ones. One tensor-parallel all-reduce in `forward` completes both. Under DEP there is no
    all-reduce: tokens travel to their experts' ranks and back, by all-to-all.
    """

    def __init__(self, ctx: ModelContext, weights: Weights) -> None:
        parallel_state = ctx.parallel_state
        self.attn_tp_group, self.world_group = parallel_state.attn_tp_group, parallel_state.world_group
        self.dp_size = parallel_state.parallel_config.dp_size
        self.kernels = ctx.kernels
        self.eps = ctx.config.rms_norm_eps
        self.router = MoEGate(ctx, weights)
        self.experts = LocalExperts(ctx, weights.under("experts"))
        self.latent = ctx.config.moe.routed_expert_hidden_size or 0
        self.in_proj = optional_projection(ctx, weights, "in_proj")
        self.shared_down = optional_projection(ctx, weights, "shared_down")
        self.latent_norm = weights.get("latent_norm")
        self.latent_up = optional_projection(ctx, weights, "latent_up")

    def forward(self, hidden_states: Tensor, batch: ForwardBatch) -> Tensor:
        group, latent = self.attn_tp_group, self.latent
        projected = self.in_proj(hidden_states) if self.in_proj else hidden_states
        if self.latent_up is None:
            routed = self._routed(hidden_states, hidden_states, batch, out=group.staging(hidden_states))
            return group.all_reduce(self._shared(projected, add=routed, out=routed) if self.shared_down else routed)

        narrow, gate_up = projected[:, :latent], projected[:, latent:]
        if self.shared_down is None:
            routed = self._routed(hidden_states, narrow, batch, out=group.staging(narrow))
            return self.latent_up(self._normed(group.all_reduce(routed)))
        if group.size == 1:
            routed, shared = self._routed(hidden_states, narrow, batch), self._shared(gate_up)
        else:  # the latent norm needs the whole routed sum, and the shared experts' sum joins that all-reduce
            width = latent + hidden_states.shape[1]
            if (both := group.staging(hidden_states, width)) is None:
                both = hidden_states.new_empty(len(hidden_states), width)
            self._routed(hidden_states, narrow, batch, out=both[:, :latent])
            self._shared(gate_up, out=both[:, latent:])
            routed, shared = group.all_reduce(both).split([latent, hidden_states.shape[1]], dim=1)
        return self.latent_up(self._normed(routed), add=shared, out=shared)

    __call__ = forward

    def _routed(self, hidden_states: Tensor, inputs: Tensor, batch: ForwardBatch, out: Tensor | None = None) -> Tensor:
        """Runs on `inputs` the experts that `hidden_states` choose.

        Under TEP the sum is partial, and may go to `out`.
        """
        if self.dp_size == 1:
            return self.experts(inputs, self.router(hidden_states, self.experts.held), out)
        routing, limit = self.router(hidden_states), self.experts.max_tokens
        return run_on_expert_ranks(self.world_group, self.experts, inputs, routing, batch.num_tokens_across_dp, limit)

    def _shared(self, gate_up: Tensor, add: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        assert self.shared_down is not None
        return self.shared_down(self.kernels.gated_activation(gate_up, self.experts.activation), add, out)

    def _normed(self, routed: Tensor) -> Tensor:
        return routed if self.latent_norm is None else self.kernels.row_norm(routed, self.latent_norm, self.eps)
