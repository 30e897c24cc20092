"""These functions count an MoE layer's work on one rank, apart from its routed experts. Each mirrors `KimiMoE`'s."""

from kimi_launch.orchestrator.simulator.cost.collectives import all_reduce, gather, reduce
from kimi_launch.orchestrator.simulator.cost.dense import gated_activation, projections, row_norm, sliced_product
from kimi_launch.orchestrator.simulator.cost.operators import FP32, product, route
from kimi_launch.orchestrator.simulator.cost.rank import Rank
from kimi_launch.orchestrator.simulator.cost.work import Counts, on_aux_stream, torch_kernels


def moe(rank: Rank, rows: int) -> Counts:
    if rank.settings.is_sequence_parallel(rows):
        return _sequence_parallel(rank, rows)
    if rank.layout.dp_size > 1:
        return _by_token(rank, rows)
    return _by_slice(rank, rows) if rank.splits_projections(rows) else _replicated(rank, rows)


def _by_slice(rank: Rank, rows: int) -> Counts:
    config, weights, latent, value_bytes = rank.model.moe, rank.moe.weights, _latent(rank), rank.value_bytes
    is_shared = "shared_down" in weights
    if is_shared:
        yield from on_aux_stream([*_gate_up(rank, rows), *_shared(rank, rows)])
    front = weights["router"], weights["in_proj"].part(latent)
    yield sliced_product(rank, rows, *front, result_bytes=FP32, normed=False, adds=False)
    yield from all_reduce(rank, rows * (config.num_experts + latent) * FP32)
    routing = route(rows, config.num_experts, config.num_experts_per_token)
    yield routing._replace(bytes=routing.bytes + rows * latent * (FP32 + value_bytes))
    yield from all_reduce(rank, rows * latent * value_bytes)
    is_normed = "latent_norm" in weights
    yield sliced_product(rank, rows, weights["latent_up"], result_bytes=value_bytes, normed=is_normed, adds=is_shared)
    yield from all_reduce(rank, rows * rank.hidden_bytes)


def _replicated(rank: Rank, rows: int) -> Counts:
    latent, is_shared = _latent(rank), "shared_down" in rank.moe.weights
    yield from projections(rank, rank.moe, rows, "in_proj")
    yield from _route(rank, rows)
    if is_shared:
        yield from on_aux_stream(_shared(rank, rows)) if latent else _shared(rank, rows, adds=True)
    yield from all_reduce(rank, rows * (latent * rank.value_bytes + (is_shared or not latent) * rank.hidden_bytes))
    yield from _latent_up(rank, rows, adds=is_shared) if latent else ()


def _by_token(rank: Rank, rows: int) -> Counts:
    own, is_shared = rank.layout.own_rows(rows), "shared_down" in rank.moe.weights
    if not is_shared:
        yield from _narrow(rank, own)
        yield torch_kernels(1, rows * rank.hidden_bytes)
    elif rank.layout.attn_tp_size > 1:
        yield from (*_narrow(rank, own), *_gate_up(rank, rows))
    else:
        yield from projections(rank, rank.moe, rows, "in_proj")
    yield from on_aux_stream(_shared(rank, rows)) if is_shared else ()
    yield from _route(rank, own)
    yield from _latent_up(rank, own, adds=True)
    yield from reduce(rank, rows, staged=is_shared)


def _sequence_parallel(rank: Rank, rows: int) -> Counts:
    own, is_shared = rank.layout.own_rows(rows), "shared_down" in rank.moe.weights
    yield from _narrow(rank, own)
    yield from on_aux_stream(_route(rank, own)) if _latent(rank) else _route(rank, own)
    if is_shared:
        shared = [*gather(rank, rows), *_gate_up(rank, rows), *_shared(rank, rows), *reduce(rank, rows)]
        yield from shared if rank.layout.dp_size > 1 else on_aux_stream(shared)
    yield from _latent_up(rank, own, adds=is_shared)


def _latent(rank: Rank) -> int:
    return rank.model.moe.routed_expert_hidden_size or 0


def _route(rank: Rank, rows: int) -> Counts:
    yield product(rows, rank.moe.weights["router"], rank.value_bytes, result_bytes=FP32)
    yield route(rows, rank.model.moe.num_experts, rank.model.moe.num_experts_per_token)


def _narrow(rank: Rank, rows: int) -> Counts:
    if latent := _latent(rank):
        yield product(rows, rank.moe.weights["in_proj"].part(latent), rank.value_bytes)


def _gate_up(rank: Rank, rows: int) -> Counts:
    in_proj = rank.moe.weights["in_proj"]
    yield product(rows, in_proj.part(in_proj.shape[0] - _latent(rank)), rank.value_bytes)


def _shared(rank: Rank, rows: int, *, adds: bool = False) -> Counts:
    down = rank.moe.weights["shared_down"]
    yield gated_activation(rank, rows, down.shape[1])
    yield product(rows, down, rank.value_bytes, adds=adds)


def _latent_up(rank: Rank, rows: int, *, adds: bool) -> Counts:
    """Without a latent space, the routed sum is just added."""
    if "latent_norm" in rank.moe.weights:
        yield row_norm(rank, rows, _latent(rank))
    if _latent(rank):
        yield product(rows, rank.moe.weights["latent_up"], rank.value_bytes, adds=adds)
    elif adds:
        yield torch_kernels(1, 3 * rows * rank.hidden_bytes)
