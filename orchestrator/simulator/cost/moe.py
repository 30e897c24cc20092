"""This function counts an MoE layer's work on one rank, apart from its routed experts."""

from kimi_launch.orchestrator.simulator.cost.collectives import all_reduce, gather, reduce
from kimi_launch.orchestrator.simulator.cost.dense import gated_activation, projections
from kimi_launch.orchestrator.simulator.cost.operators import (
    FP32,
    product,
    route,
)
from kimi_launch.orchestrator.simulator.cost.rank import Rank
from kimi_launch.orchestrator.simulator.cost.work import Counts, Work, torch_kernels


def moe(rank: Rank, rows: int) -> Counts:
    """Counts an MoE layer without its routed experts."""
    config, weights, value_bytes = rank.model.moe, rank.moe.weights, rank.value_bytes
    latent, shared = config.routed_expert_hidden_size or 0, weights.get("shared_down")
    by_token = bool(rank.settings.dispatch_pieces([rows] * rank.layout.dp_size))
    routed = rank.layout.own_rows(rows) if by_token else rows
    yield from gather(rank, rows)
    if by_token and latent and shared and rank.layout.attn_tp_size > 1:
        yield product(routed, weights["in_proj"].part(latent), value_bytes)
        yield product(rows, weights["in_proj"].part(weights["in_proj"].shape[0] - latent), value_bytes)
    else:
        yield from projections(rank, rank.moe, rows if shared else routed, "in_proj")
    yield product(routed, weights["router"], value_bytes, result_bytes=FP32)
    yield route(routed, config.num_experts, config.num_experts_per_token)
    if shared:
        yield gated_activation(rank, rows, shared.shape[1])
        yield product(rows, shared, value_bytes, adds=not (latent or by_token))
    if "latent_norm" in weights:
        yield Work("row_norm", "elementwise", 1, (2 * routed + 1) * latent * value_bytes)
    if latent:
        yield product(routed, weights["latent_up"], value_bytes, adds=by_token or bool(shared))
    if by_token:
        yield torch_kernels(
            (not latent) + (not shared), (3 * routed * (not latent) + rows * (not shared)) * rank.hidden_bytes
        )
        yield from reduce(rank, rows, staged=bool(shared))
    else:
        yield from all_reduce(rank, rows * (latent * value_bytes + (rank.hidden_bytes if shared or not latent else 0)))
