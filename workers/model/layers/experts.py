"""A rank holds some of each layer's routed experts, or a share of their width."""

from torch import Tensor

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.kernels.common.cpu.memory import use_huge_pages
from kimi_launch.kernels.moe.fused_moe import ExpertMatrices
from kimi_launch.kernels.moe.fused_moe.cpu_panels import arrange_in_panels
from kimi_launch.kernels.moe.fused_moe.layouts import arrange
from kimi_launch.kernels.moe.topk import Routing
from kimi_launch.kernels.suite import CpuKernels
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.weights import Weights


class LocalExperts:
    """This layer runs the routed experts that the rank holds, through the fused MoE kernel."""

    def __init__(self, ctx: ModelContext, weights: Weights) -> None:
        self.kernel = ctx.kernels.experts
        self.num_experts = ctx.config.moe.num_experts
        self.activation = Activation(ctx.config.situ_caps)
        parallel_config, rank = ctx.parallel_state.parallel_config, ctx.parallel_state.rank
        self.held = parallel_config.experts_of(rank, self.num_experts)
        self.fp8_activations = ctx.settings.fp8_activations
        self.max_tokens = ctx.settings.max_expert_tokens
        self.gate_up, self.down = (
            ExpertMatrices(
                weights[name],
                weights.get(f"{name}_scales"),
                ctx.config.moe.expert_format.name,
                weights.get(f"{name}_global_scales"),
            )
            for name in ("gate_up", "down")
        )
        if weights.arranged:
            return
        if layout := ctx.settings.kernels.experts_layout:
            arrange(layout, self.gate_up, self.down)
        elif isinstance(ctx.kernels, CpuKernels):
            use_huge_pages(self.gate_up.values)
            use_huge_pages(self.down.values)
        elif ctx.settings.kernels.backends()["experts"] == "torch":
            arrange_in_panels(self.gate_up, self.down)

    def forward(self, hidden_states: Tensor, routing: Routing, out: Tensor | None = None) -> Tensor:
        ids, weights, order = routing
        if len(hidden_states) <= self.max_tokens:
            inputs = hidden_states, ids, weights, self.gate_up, self.down, self.activation
            return self.kernel(
                *inputs,
                first=self.held.start,
                num_experts=self.num_experts,
                order=order,
                out=out,
                fp8_activations=self.fp8_activations,
            )
        out = hidden_states.new_empty(hidden_states.shape) if out is None else out
        # Even pieces, since a short last one would need kernels of its own.
        count = -(-len(hidden_states) // self.max_tokens)
        pieces = zip(*(part.tensor_split(count) for part in (hidden_states, ids, weights, out)), strict=True)
        for rows, own_ids, own_weights, sums in pieces:
            self(rows, Routing(own_ids, own_weights), sums)
        return out

    __call__ = forward
