"""The mixture of experts (MoE) has an FP32 router, routed experts in a latent space, and shared experts."""

import torch
from torch import Tensor

from kimi_launch.kernels.dense.sliced_linear import InputNorm
from kimi_launch.kernels.moe.topk import Cast, Routing, RoutingRule
from kimi_launch.workers.distributed.communicator import LayerCommunicator
from kimi_launch.workers.distributed.moe_dispatch import TokenDispatcher
from kimi_launch.workers.model.aux_stream import AuxStream
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.layers.experts import LocalExperts
from kimi_launch.workers.model.layers.linear import optional_projection, plain_projection, stored_matrix
from kimi_launch.workers.model.weights import Weights


class MoEGate:
    """The gate, or router, chooses each token's top-k experts.

    It works in FP32 throughout: BF16 flips close choices, and parallel layouts then disagree.
    """

    def __init__(self, ctx: ModelContext, weights: Weights) -> None:
        moe = ctx.config.moe
        self.kernel = ctx.kernels.route
        self.rule = RoutingRule(moe.num_experts_per_token, moe.moe_renormalize, moe.routed_scaling_factor)
        self.matrix = plain_projection(ctx, weights["router"], keep_plain=ctx.splits_projections(1))
        self.bias = weights["router_bias"]

    def forward(self, hidden_states: Tensor, held: range | None = None) -> Routing:
        return self.choose(self.matrix.fp32(hidden_states), held)

    __call__ = forward

    def choose(self, logits: Tensor, held: range | None, cast: Cast | None = None) -> Routing:
        return self.kernel(logits, self.bias, self.rule, held, cast)


class KimiMoE:
    """This layer sums each token's routed experts and the shared experts, of which a rank has a share of the width.

    The shared experts run on the auxiliary stream. The size of a step decides how the rest is divided among the ranks.
    """

    def __init__(self, ctx: ModelContext, weights: Weights, aux_stream: AuxStream) -> None:
        self.ctx, self.kernels, self.aux_stream = ctx, ctx.kernels, aux_stream
        self.is_split = ctx.parallel_state.attn_tp_group.size > 1
        self.router = MoEGate(ctx, weights)
        self.experts = LocalExperts(ctx, weights.under("experts"))
        self.latent = ctx.config.moe.routed_expert_hidden_size or 0
        is_sliced = ctx.splits_projections(1)
        # This holds the latent projection, then the shared experts' gate and up.
        self.in_proj = optional_projection(ctx, weights, "in_proj", keep_plain=is_sliced)
        self.shared_down = optional_projection(ctx, weights, "shared_down")
        self.latent_up = optional_projection(ctx, weights, "latent_up", keep_plain=is_sliced)
        norm = weights.get("latent_norm")
        self.latent_norm = None if norm is None else InputNorm(norm, ctx.config.rms_norm_eps)
        if is_sliced:
            self.front = stored_matrix(weights, "router"), stored_matrix(weights, "in_proj").rows(slice(self.latent))
            self.back = (stored_matrix(weights, "latent_up"),)

    def forward(self, hidden_states: Tensor, comm: LayerCommunicator, dispatcher: TokenDispatcher | None) -> Tensor:
        """Maps the stream's rows to their whole sum. A norm follows the routed sum, so this block reduces by itself."""
        if dispatcher is None:
            is_sliced = self.ctx.splits_projections(comm.num_rows)
            return self._by_slice(hidden_states, comm) if is_sliced else self._replicated(hidden_states, comm)
        if comm.sequence_parallel:
            return self._sequence_parallel(hidden_states, comm, dispatcher)
        return comm.reduce(self._by_token(hidden_states, comm, dispatcher))

    __call__ = forward

    def _by_slice(self, hidden_states: Tensor, comm: LayerCommunicator) -> Tensor:
        """Each rank reads a slice of the router and of both latent projections, and three all-reduces complete them."""
        latent, num_experts, (rows, hidden_size) = self.latent, len(self.router.bias), hidden_states.shape
        with self.aux_stream.fork():
            shared = self._shared(self._gate_up(hidden_states)) if self.shared_down else None
        front = comm.summand(num_experts + latent, torch.float32)
        self.kernels.sliced_linear(hidden_states, self.front, comm.own_inputs(hidden_size), front)
        logits, narrow_fp32 = comm.all_reduce(front).split([num_experts, latent], dim=1)
        narrow = hidden_states.new_empty(rows, latent)
        routing = self.router.choose(logits, self.experts.held, Cast(narrow_fp32, narrow))
        routed = comm.all_reduce(self.experts(narrow, routing, out=comm.summand(latent)))
        self.aux_stream.join()
        total = comm.summand(hidden_size, after_width=latent)
        self.kernels.sliced_linear(routed, self.back, comm.own_inputs(latent), total, self.latent_norm, add=shared)
        return comm.all_reduce(total)

    def _replicated(self, hidden_states: Tensor, comm: LayerCommunicator) -> Tensor:
        """Every rank routes all rows, and one all-reduce completes both kinds of expert."""
        latent, hidden_size = self.latent, hidden_states.shape[1]
        narrow, gate_up = self._project(hidden_states)

        def routed_sum(out: Tensor | None) -> Tensor:
            return self.experts(narrow, self.router(hidden_states, self.experts.held), out)

        if self.latent_up is None:
            routed = routed_sum(comm.output_buffer())
            return comm.all_reduce(self._shared(gate_up, add=routed, out=routed) if self.shared_down else routed)
        if self.shared_down is None:
            return self.latent_up(self._normed(comm.all_reduce(routed_sum(comm.summand(latent)))))
        both = comm.summand(latent + hidden_size) if self.is_split else None
        with self.aux_stream.fork():
            shared = self._shared(gate_up, out=None if both is None else both[:, latent:])
        routed = routed_sum(None if both is None else both[:, :latent])
        self.aux_stream.join()
        if both is not None:
            routed, shared = comm.all_reduce(both).split([latent, hidden_size], dim=1)
        return self._add_routed(routed, shared)

    def _by_token(self, hidden_states: Tensor, comm: LayerCommunicator, dispatcher: TokenDispatcher) -> Tensor:
        """Returns a partial sum. The router and the latent projections see only this rank's share of the rows.

        The dispatcher's result is complete, so it is added to those rows on this rank alone.
        """
        share = hidden_states[comm.whole_share]
        if self.shared_down is None:
            narrow, partial_sum = self._narrow(share), torch.zeros_like(hidden_states)
        else:
            narrow, gate_up = (
                (self._narrow(share), self._gate_up(hidden_states)) if self.is_split else self._project(hidden_states)
            )
            with self.aux_stream.fork():
                partial_sum = self._shared(gate_up, out=comm.output_buffer())
        routed = dispatcher(self.experts, narrow, self.router(share))
        if self.shared_down:
            self.aux_stream.join()
        if len(own := partial_sum[comm.own_rows]):
            self._add_routed(routed[-len(own) :], own)
        return partial_sum

    def _sequence_parallel(self, share: Tensor, comm: LayerCommunicator, dispatcher: TokenDispatcher) -> Tensor:
        """Only the shared experts need all rows. Their all-gather and reduce-scatter run beside the routed experts."""

        def shared_sum() -> Tensor:
            return comm.reduce(self._shared(self._gate_up(comm.gather(share)), out=comm.output_buffer()))

        def beside_shared(tokens: Tensor, routing: Routing) -> Tensor:
            if not shared:  # A group runs collectives in the order of their calls, and the tokens had to go first.
                with self.aux_stream.fork():
                    shared.append(shared_sum())
            return self.experts(tokens, routing)

        shared: list[Tensor] = []
        with self.aux_stream.fork():  # With a share of the rows, neither product fills the GPU.
            routing = self.router(share)
        narrow = self._narrow(share)
        self.aux_stream.join()
        if self.shared_down is None:
            routed = dispatcher(self.experts, narrow, routing)
            return self.latent_up(self._normed(routed)) if self.latent_up else routed
        if self.ctx.settings.parallel_config.dp_size > 1:  # NCCL may deadlock if two groups' collectives run at once.
            return self._add_routed(dispatcher(self.experts, narrow, routing), shared_sum())
        routed = dispatcher(beside_shared, narrow, routing)
        self.aux_stream.join()
        return self._add_routed(routed, shared[0])

    def _project(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        """Returns both `_narrow` and `_gate_up`, from one GEMM."""
        projected = self.in_proj(hidden_states) if self.in_proj else hidden_states
        return projected[:, : self.latent] if self.latent else hidden_states, projected[:, self.latent :]

    def _narrow(self, hidden_states: Tensor) -> Tensor:
        """Returns the input of the routed experts."""
        return self.in_proj.part(hidden_states, slice(self.latent)) if self.in_proj and self.latent else hidden_states

    def _gate_up(self, hidden_states: Tensor) -> Tensor:
        """Returns the input of the shared experts' activation."""
        assert self.in_proj is not None
        return self.in_proj.part(hidden_states, slice(self.latent, None))

    def _shared(self, gate_up: Tensor, add: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        assert self.shared_down is not None
        return self.shared_down(self.kernels.gated_activation(gate_up, self.experts.activation), add, out)

    def _add_routed(self, routed: Tensor, total: Tensor) -> Tensor:
        """Takes the routed sum out of the latent space, and adds it to `total` in place."""
        return self.latent_up(self._normed(routed), add=total, out=total) if self.latent_up else total.add_(routed)

    def _normed(self, routed: Tensor) -> Tensor:
        return self.kernels.row_norm(routed, *self.latent_norm) if self.latent_norm else routed
