"""The mixture of experts (MoE) has an FP32 router, routed experts in a latent space, and shared experts."""

from functools import partial

import torch
from torch import Tensor

from kimi_launch.kernels.dense.linear import Dense
from kimi_launch.kernels.moe.topk import Routing, RoutingRule
from kimi_launch.workers.distributed.communicator import LayerCommunicator
from kimi_launch.workers.distributed.moe_dispatch import TokenDispatcher
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.layers.experts import LocalExperts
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


class KimiMoE:
    """This layer sums each token's routed experts and the shared experts, of which a rank has a share of the width."""

    def __init__(self, ctx: ModelContext, weights: Weights) -> None:
        self.is_split = ctx.parallel_state.attn_tp_group.size > 1
        self.kernels = ctx.kernels
        self.eps = ctx.config.rms_norm_eps
        self.router = MoEGate(ctx, weights)
        self.experts = LocalExperts(ctx, weights.under("experts"))
        self.latent = ctx.config.moe.routed_expert_hidden_size or 0
        self.in_proj = optional_projection(ctx, weights, "in_proj")  # the latent projection, then the shared experts'
        self.shared_down = optional_projection(ctx, weights, "shared_down")
        self.latent_norm = weights.get("latent_norm")
        self.latent_up = optional_projection(ctx, weights, "latent_up")

    def forward_fused(self, hidden_states: Tensor, comm: LayerCommunicator) -> Tensor:
        """Returns the whole sum, where every rank routes all rows. One all-reduce completes both kinds of expert.

        That comes before the latent norm, so this block alone cannot leave it to its caller.
        """
        latent, hidden_size = self.latent, hidden_states.shape[1]
        narrow, gate_up = self._project(hidden_states)
        routed_sum = partial(self.experts, narrow, self.router(hidden_states, self.experts.held))
        if self.latent_up is None:
            routed = routed_sum(out=comm.output_buffer())
            return comm.all_reduce(self._shared(gate_up, add=routed, out=routed) if self.shared_down else routed)
        if self.shared_down is None:
            return self.latent_up(self._normed(comm.all_reduce(routed_sum(out=comm.staging(latent)))))
        if self.is_split:
            if (both := comm.staging(latent + hidden_size)) is None:
                both = hidden_states.new_empty(len(hidden_states), latent + hidden_size)
            routed_sum(out=both[:, :latent])
            self._shared(gate_up, out=both[:, latent:])
            routed, shared = comm.all_reduce(both).split([latent, hidden_size], dim=1)
        else:
            routed, shared = routed_sum(), self._shared(gate_up)
        return self.latent_up(self._normed(routed), add=shared, out=shared)

    def forward_by_token(self, hidden_states: Tensor, comm: LayerCommunicator, dispatcher: TokenDispatcher) -> Tensor:
        """Returns a partial sum. The router and the latent projections see only this rank's share of the rows.

        The dispatcher's result is complete, so it is added to those rows on this rank alone.
        """
        share = hidden_states[comm.whole_share]
        if self.is_split and self.in_proj and self.latent and self.shared_down:
            narrow = self.in_proj.part(share, slice(self.latent))
            gate_up = self.in_proj.part(hidden_states, slice(self.latent, None))
        else:
            narrow, gate_up = self._project(hidden_states if self.shared_down else share)
            narrow = narrow[comm.whole_share] if self.shared_down else narrow
        routed = dispatcher(self.experts, narrow, self.router(share))
        if self.shared_down:
            partial_sum = self._shared(gate_up, out=comm.output_buffer())
        else:
            partial_sum = torch.zeros_like(hidden_states)
        if len(own := partial_sum[comm.own_rows]):
            routed = routed[-len(own) :]
            if self.latent_up:
                self.latent_up(self._normed(routed), add=own, out=own)
            else:
                own += routed
        return partial_sum

    def _project(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the inputs of the routed experts and of the shared experts' activation, from one GEMM."""
        projected = self.in_proj(hidden_states) if self.in_proj else hidden_states
        return projected[:, : self.latent] if self.latent else hidden_states, projected[:, self.latent :]

    def _shared(self, gate_up: Tensor, add: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        assert self.shared_down is not None
        return self.shared_down(self.kernels.gated_activation(gate_up, self.experts.activation), add, out)

    def _normed(self, routed: Tensor) -> Tensor:
        return routed if self.latent_norm is None else self.kernels.row_norm(routed, self.latent_norm, self.eps)
