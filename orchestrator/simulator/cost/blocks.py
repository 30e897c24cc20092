"""These functions count the target model's work on one rank. Each mirrors a layer in `workers/model/layers/`.

A test holds them to the real step on `meta` tensors, so a change to a layer or a kernel needs one here.
"""

import math
from collections.abc import Sequence

from kimi_launch.kernels.registry.support import DRAW_TILE, DRAW_UNSPLIT_TILES, MAX_SORTED_CELLS, UNROLLED_RANKS
from kimi_launch.orchestrator.simulator.cost.batch import Batch
from kimi_launch.orchestrator.simulator.cost.operators import (
    FP32,
    Experts,
    KdaHeads,
    MlaHeads,
    Span,
    mla_prefill_rounds,
    product,
    route,
)
from kimi_launch.orchestrator.simulator.cost.rank import Block, Rank
from kimi_launch.orchestrator.simulator.cost.routing import busiest_load
from kimi_launch.orchestrator.simulator.cost.work import Collective, Counts, Work, repeated, torch_kernels
from kimi_launch.workers.batching import gathered_together
from kimi_launch.workers.spec.memory.sizing import SYMMETRIC_BUFFER_BYTES

INT64 = 8  # bytes


def forward(rank: Rank, batch: Batch) -> Counts:
    """Counts all of a step that depends neither on its contexts nor on its routing."""
    yield from inputs(batch)
    yield from stage_input(rank, batch.rows)
    yield from residual_stream(rank, rank.settings.stream_rows(batch.rows))
    yield from repeated(rank.kda.layers, kda(rank, batch))
    yield from repeated(rank.mla.layers, mla(rank, batch))
    yield from repeated(rank.mlp.layers, mlp(rank, batch.rows))
    yield from repeated(rank.moe.layers, moe(rank, batch.rows))
    yield from stage_output(rank, batch)
    if batch.sampled:
        yield product(batch.sampled, rank.lm_head, rank.value_bytes, result_bytes=FP32)
        yield torch_kernels(1 + 2 * batch.offsets)  # the upload of the noise
        yield from pick(rank, batch.sampled)
        yield from kept_tokens(rank, batch)


def kept_tokens(rank: Rank, batch: Batch) -> Counts:
    """Counts what leaves a step's tokens in their slots. A replay is counted as if every draft were accepted."""
    verified = batch.decodes - batch.padding if batch.in_graph and batch.runs else batch.verified
    yield torch_kernels(4 * (batch.sampled > verified))
    if not batch.runs:
        return
    yield torch_kernels(19 + 2 * batch.offsets)  # rejection sampling
    if rank.kda.layers:
        yield torch_kernels(2 + 8 * batch.snapshots)
        yield _kda_heads(rank).replay(rank.kda.layers, batch.runs, verified)._replace(times=1 + batch.snapshots)


def replays(rank: Rank, orders: int, tokens: int) -> Counts:
    """Counts a stage's replay of the tokens that the host says were kept."""
    if rank.kda.layers and orders:
        yield torch_kernels(1)
        yield _kda_heads(rank).replay(rank.kda.layers, orders, tokens)


def inputs(batch: Batch) -> Counts:
    """Counts the uploads and the look-ups that make a step's inputs."""
    runs = bool(batch.runs) and not batch.in_graph
    last_rows = batch.rows > batch.decodes and batch.sampled > 0
    yield torch_kernels(1 + runs + bool(batch.decodes) + 2 * last_rows)
    yield torch_kernels(batch.ahead * (3 + 2 * bool(batch.runs)) + 10 * batch.offsets)


def stage_input(rank: Rank, rows: int) -> Counts:
    """Counts how the residual stream begins. The stage that receives it is the one that waits for it."""
    stage, stream_bytes = rank.stage, rank.settings.stream_rows(rows) * rank.hidden_bytes
    is_padded = rank.settings.is_sequence_parallel(rows) and rows % rank.layout.attn_tp_size > 0
    yield torch_kernels(is_padded)
    if stage.is_first:
        yield embedding(rank, rows)
        yield torch_kernels(is_padded, is_padded * 2 * rows * rank.hidden_bytes)
        yield from reduce(rank, rows, staged=False)
    else:
        yield Collective("receive", 2, stage.num_vectors_received * stream_bytes, stride=rank.stage_stride)
        yield torch_kernels(stage.receives_taps, stage.receives_taps * 2 * stream_bytes)


def stage_output(rank: Rank, batch: Batch) -> Counts:
    if rank.stage.is_last:
        yield from repeated(1 + bool(rank.settings.drafter), gather(rank, batch.rows))
        return
    copies, stream_bytes = 1 + batch.in_graph, rank.settings.stream_rows(batch.rows) * rank.hidden_bytes
    yield torch_kernels(1 + copies, (3 + 2 * copies * rank.stage.num_vectors_sent) * stream_bytes)
    yield from replays(rank, batch.plain_runs, batch.plain_runs)


def embedding(rank: Rank, rows: int) -> Work:
    split = rank.layout.attn_tp_size > 1
    return torch_kernels(1 + 4 * split, 2 * (1 + split) * rows * rank.hidden_bytes)


def residual_stream(rank: Rank, rows: int) -> Counts:
    for (residuals, adds), times in rank.stream_reads.items():
        vectors = rows * (2 + 2 * adds + residuals) + (3 if residuals else 1)
        yield Work("residual_mix", "elementwise", 1, vectors * rank.hidden_bytes, times=times)
    yield from repeated(
        rank.stage.num_block_residuals - rank.stage.num_block_residuals_received,
        [torch_kernels(2, 5 * rows * rank.hidden_bytes)],
    )


def kda(rank: Rank, batch: Batch) -> Counts:
    heads = _kda_heads(rank)
    yield from gather(rank, batch.rows)
    yield from projections(rank, rank.kda, batch.rows, "in_proj", "decay_up", "gate_up", "out_proj")
    if batch.verified:
        yield heads.verify(batch.verified, batch.runs, batch.longest_run)
    if batch.decodes > batch.verified:
        yield heads.decode(batch.decodes - batch.verified)
    if bool(batch.verified) + (batch.decodes > batch.verified) + (batch.rows > batch.decodes) > 1:
        yield torch_kernels(1, 2 * batch.rows * heads.heads * heads.dim * rank.value_bytes)
    yield from reduce(rank, batch.rows)


def mla(rank: Rank, batch: Batch) -> Counts:
    config, rows, value_bytes = rank.model.mla, batch.rows, rank.value_bytes
    heads = rank.layout.own_heads(config.num_attention_heads)
    query, values = heads * (config.qk_nope_head_dim + config.qk_rope_head_dim), heads * config.v_head_dim
    yield from gather(rank, rows)
    yield from projections(rank, rank.mla, rows, "in_proj", "query_up", "out_proj")
    stored = 2 * (config.q_lora_rank or query) * value_bytes + config.row_width * (
        value_bytes + rank.cached_value_bytes
    )
    yield Work("mla_store", "elementwise", 1, rows * stored)
    if decodes := batch.decodes:
        into, out_of = (heads * width * config.kv_lora_rank for width in (config.qk_nope_head_dim, config.v_head_dim))
        folded = decodes * (query + heads * config.row_width)
        unfolded = decodes * (heads * config.kv_lora_rank + (1 + config.mla_use_output_gate) * values)
        yield Work("head_product", "gemm", 1, (into + folded) * value_bytes, 2 * decodes * into)
        yield Work("head_product", "gemm", 1, (out_of + unfolded) * value_bytes, 2 * decodes * out_of)
        yield from attend_at_owners(rank, decodes, heads, config.row_width, config.kv_lora_rank)
    yield from reduce(rank, rows)


def attend_at_owners(rank: Rank, rows: int, heads: int, row_width: int, latent: int) -> Counts:
    """Counts what DCP adds to MLA decode: the queries' way to the pages, and the merge of what comes back."""
    if (owners := rank.layout.dcp_size) > 1:
        gathered = owners * rows * heads * row_width * rank.value_bytes
        returned = owners * rows * heads * (latent * rank.value_bytes + FP32)
        yield Collective("all_gather", owners, gathered)
        yield Collective("all_to_all", owners, returned)
        yield torch_kernels(6 + (rows > 1) + rank.casts, 2 * gathered + 9 * returned)


def mla_decode(rank: Rank, rows: int, context: int, shared: int) -> Work:
    """Under DCP the pages are taken to lie evenly on their owners. Only our kernel reads a run's rows once."""
    heads, owners = _mla_heads(rank, rank.layout.decode_heads(rank.model.mla.num_attention_heads)), rank.layout.dcp_size
    return heads.decode(rows, context / owners, shared / owners if rank.folds_runs else 0)._replace(
        times=rank.mla.layers
    )


def prefills(rank: Rank, spans: Sequence[Span], decodes: int) -> Counts:
    """Counts the kernels that only a step with prefills has."""
    heads, settings = _kda_heads(rank), rank.settings
    calls = [spans]
    if rank.layout.dcp_size > 1:
        calls = [spans[run] for run in gathered_together(settings, [settings.pages_for(sum(each)) for each in spans])]
    rounds = sum(mla_prefill_rounds(call) for call in calls)
    # All layers share these tables. The kernels upload some of them at their first call.
    yield torch_kernels(1 + 2 * len(calls) + 3 * bool(rank.kda.layers) + 2 * rounds * bool(rank.mla.layers))
    yield from repeated(rank.kda.layers, [heads.short_conv(spans), heads.prefill(spans)])
    yield from repeated(rank.mla.layers, _mla_prefills(rank, calls, decodes))


def _mla_prefills(rank: Rank, calls: Sequence[Sequence[Span]], decodes: int) -> Counts:
    config, settings, owners = rank.model.mla, rank.settings, rank.layout.dcp_size
    heads = _mla_heads(rank, rank.layout.own_heads(config.num_attention_heads))
    output_bytes = heads.heads * config.v_head_dim * rank.value_bytes
    page_bytes = settings.tokens_per_block * config.row_width * rank.cached_value_bytes
    for call in calls:
        if owners > 1:
            pages = sum(settings.pages_for(sum(span)) for span in call)
            senders = min(pages, owners)
            yield torch_kernels(1, 2 * pages * page_bytes / owners)
            yield Collective("broadcast", owners, pages * page_bytes / senders, times=senders)
        yield from heads.prefill(call)
        if config.mla_use_output_gate:
            yield torch_kernels(2, 5 * sum(span.tokens for span in call) * output_bytes)
    if len(calls) + bool(decodes) > 1:
        yield torch_kernels(1, 2 * (decodes + sum(span.tokens for call in calls for span in call)) * output_bytes)


def mlp(rank: Rank, rows: int) -> Counts:
    yield from gather(rank, rows)
    yield from projections(rank, rank.mlp, rows, "gate_up", "down")
    yield _gated_activation(rank, rows, rank.mlp.weights["down"].shape[1])
    yield from reduce(rank, rows)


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
        yield _gated_activation(rank, rows, shared.shape[1])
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


def routed_experts(rank: Rank, rows: Sequence[int], own_rows: int, distinct: int) -> Counts:
    """Counts all layers' routed experts, given each replica's rows, of which `distinct` in all differ."""
    if pieces := rank.settings.dispatch_pieces(rows):
        return repeated(rank.moe.layers, _dispatched_experts(rank, pieces, rank.layout.own_rows(own_rows), distinct))
    held = rank.model.moe.num_experts // rank.layout.ep_size
    routed_in_order = own_rows * max(16, 1 << (held - 1).bit_length()) <= MAX_SORTED_CELLS
    return repeated(rank.moe.layers, _local_experts(rank, own_rows, distinct, sorts=not routed_in_order))


def _dispatched_experts(rank: Rank, pieces: Sequence[Sequence[int]], own_tokens: int, distinct: int) -> Counts:
    """Every token goes to every rank of the stage. Each piece reads its experts' weights again."""
    ranks, result_bytes = rank.layout.tp_size, rank.model.expert_hidden_size * rank.value_bytes
    packed_bytes = 16 * math.ceil((result_bytes + 2 * rank.model.moe.num_experts_per_token * FP32) / 16)
    yield torch_kernels(1, 2 * own_tokens * packed_bytes)
    for arrived in map(sum, pieces):
        yield Collective("all_gather", ranks, arrived * packed_bytes)
        yield from _local_experts(rank, arrived, distinct, sorts=True)
        yield Collective("reduce_scatter", ranks, arrived * result_bytes)
    if len(pieces) > 1:
        yield torch_kernels(1, 2 * own_tokens * result_bytes)


def _local_experts(rank: Rank, tokens: int, distinct: int, *, sorts: bool) -> Counts:
    config, weights = rank.model.moe, rank.moe.weights
    held, gate_up, _ = weights["experts.gate_up"].shape
    expert_bytes = sum(each.bytes for name, each in weights.items() if name.startswith("experts.")) // held
    experts = Experts(
        rank.model.expert_hidden_size,
        gate_up // 2,
        expert_bytes,
        config.num_experts_per_token,
        rank.value_bytes,
        rank.layout.ep_size,
    )
    pieces = math.ceil(tokens / rank.settings.max_expert_tokens)
    for piece in range(pieces):
        own = tokens // pieces + (piece < tokens % pieces)
        load = busiest_load(config, rank.layout.ep_size, own, min(own, distinct))
        yield from experts.call(own, load, sorts=sorts or pieces > 1)


def pick(rank: Rank, rows: int) -> Counts:
    """Counts a draw with a temperature but no top-k, top-p or penalty, for which ranks exchange only their best."""
    ranks, width = rank.layout.attn_tp_size, rank.lm_head.shape[0]
    yield Work(
        "draw", "elementwise", 1 + (width > DRAW_TILE * DRAW_UNSPLIT_TILES), rows * ((width + 1) * FP32 + 2 * INT64)
    )
    yield torch_kernels(8 + (ranks > 1))
    if ranks > 1:
        yield Collective("all_gather", ranks, ranks * rows * INT64)


def projections(rank: Rank, block: Block, rows: int, *names: str) -> Counts:
    """Counts the products with those of these matrices that the block has."""
    return (product(rows, block.weights[name], rank.value_bytes) for name in names if name in block.weights)


def gather(rank: Rank, rows: int) -> Counts:
    """Counts `LayerCommunicator.gather`."""
    if rank.settings.is_sequence_parallel(rows):
        ranks = rank.layout.attn_tp_size
        yield Collective("all_gather", ranks, ranks * rank.layout.own_rows(rows) * rank.hidden_bytes)


def reduce(rank: Rank, rows: int, *, staged: bool = True) -> Counts:
    """Counts `LayerCommunicator.reduce`."""
    if rank.settings.is_sequence_parallel(rows):
        ranks = rank.layout.attn_tp_size
        yield Collective("reduce_scatter", ranks, ranks * rank.layout.own_rows(rows) * rank.hidden_bytes)
    else:
        yield from all_reduce(rank, rows * rank.hidden_bytes, staged=staged)


def all_reduce(rank: Rank, message_bytes: int, *, staged: bool = True) -> Counts:
    """A message that is `staged` was computed in the symmetric buffer, and needs no copy into it or out of it."""
    if (ranks := rank.layout.attn_tp_size) == 1:
        return
    if not rank.symmetric or message_bytes > SYMMETRIC_BUFFER_BYTES:
        yield Collective("all_reduce", ranks, message_bytes)
        return
    yield Collective("symmetric_all_reduce", ranks, message_bytes)
    if copies := (not staged) * (1 + (ranks not in UNROLLED_RANKS)):
        yield torch_kernels(copies, 2 * copies * message_bytes)


def _gated_activation(rank: Rank, rows: int, width: int) -> Work:
    return Work("gated_activation", "elementwise", 1, 3 * rows * width * rank.value_bytes)


def _kda_heads(rank: Rank) -> KdaHeads:
    config = rank.model.kda
    return KdaHeads(
        rank.layout.own_heads(config.num_heads), config.head_dim, config.short_conv_kernel_size, rank.value_bytes
    )


def _mla_heads(rank: Rank, heads: int) -> MlaHeads:
    return MlaHeads(heads, rank.model.mla, rank.value_bytes, rank.cached_value_bytes)
