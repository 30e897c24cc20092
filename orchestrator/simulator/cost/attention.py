"""These functions count the KDA and MLA layers' work on one rank."""

from collections.abc import Sequence
from itertools import chain

from kimi_launch.kernels.registry.fusion import MAX_FUSED_ROWS
from kimi_launch.orchestrator.simulator.cost import sparse_attention
from kimi_launch.orchestrator.simulator.cost.batch import Batch, DecodeContext, chosen_rows
from kimi_launch.orchestrator.simulator.cost.collectives import gather, reduce
from kimi_launch.orchestrator.simulator.cost.dense import projections
from kimi_launch.orchestrator.simulator.cost.dsa_operators import sparse_mla
from kimi_launch.orchestrator.simulator.cost.operators import (
    FP32,
    KdaHeads,
    MlaHeads,
    Span,
    mla_prefill_rounds,
    product,
)
from kimi_launch.orchestrator.simulator.cost.rank import Rank
from kimi_launch.orchestrator.simulator.cost.work import Collective, Counts, Work, repeated, torch_kernels
from kimi_launch.workers.batching import gathered_together, share_of_spans
from kimi_launch.workers.spec.memory.kv_cache import mla_page_arrays
from kimi_launch.workers.spec.memory.sparse_attention import indexer_input_width, sparse_pieces


def kda(rank: Rank, batch: Batch) -> Counts:
    heads = kda_heads(rank)
    yield from gather(rank, batch.rows)
    yield from projections(rank, rank.kda, batch.rows, "in_proj", "gate_up", "out_proj")
    decodes, decay_up = batch.kda_decodes - batch.verified, rank.kda.weights["decay_up"]
    is_fused = decodes <= MAX_FUSED_ROWS and not decay_up.fp8
    prefill_rows = batch.rows if batch.in_pieces else batch.rows - batch.kda_decodes
    for rows in filter(None, (batch.verified, 0 if is_fused else decodes, prefill_rows)):
        yield product(rows, decay_up, rank.value_bytes)
    if batch.verified:
        yield heads.verify(batch.verified, batch.runs, batch.longest_run)
    if decodes:
        yield heads.decode(decodes, projects_decay=is_fused)
    output_bytes = heads.heads * heads.dim * rank.value_bytes
    if batch.in_pieces:  # Two results start as zeros, and the decodes' rows are put into the second.
        yield torch_kernels(3, (4 * batch.rows + 3 * batch.kda_decodes) * output_bytes)
    elif bool(batch.verified) + bool(decodes) + bool(prefill_rows) > 1:
        yield torch_kernels(1, 2 * batch.rows * output_bytes)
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
    if rank.model.dsa:
        yield from sparse_attention.store_keys(rank, rows)
    if batch.in_pieces:
        gated = config.mla_use_output_gate
        yield torch_kernels(1 + gated, 2 * rows * (query + gated * values) * value_bytes)
        yield torch_kernels(bool(rank.model.dsa), 2 * rows * indexer_input_width(rank.model) * value_bytes)
    yield from _around_mla_decode(rank, batch.decodes)
    yield from reduce(rank, rows)


def _around_mla_decode(rank: Rank, decodes: int) -> Counts:
    config = rank.model.mla
    if decodes:
        heads = rank.layout.own_heads(config.num_attention_heads)
        yield from _head_products(rank, decodes)
        yield from attend_at_owners(rank, decodes, heads, config.row_width, config.kv_lora_rank)


def _head_products(rank: Rank, rows: int) -> Counts:
    """Counts the products into the latent space and out of it."""
    config, value_bytes = rank.model.mla, rank.value_bytes
    heads = rank.layout.own_heads(config.num_attention_heads)
    query, values = heads * (config.qk_nope_head_dim + config.qk_rope_head_dim), heads * config.v_head_dim
    into, out_of = (heads * width * config.kv_lora_rank for width in (config.qk_nope_head_dim, config.v_head_dim))
    folded = rows * (query + heads * config.row_width)
    unfolded = rows * (heads * config.kv_lora_rank + (1 + config.mla_use_output_gate) * values)
    yield Work("head_product", "gemm", 1, (into + folded) * value_bytes, 2 * rows * into)
    yield Work("head_product", "gemm", 1, (out_of + unfolded) * value_bytes, 2 * rows * out_of)


def attend_at_owners(rank: Rank, rows: int, heads: int, row_width: int, latent: int) -> Counts:
    """Counts what DCP adds to MLA decode: the queries' way to the pages, and the merge of what comes back."""
    if (owners := rank.layout.dcp_size) > 1:
        gathered = owners * rows * heads * row_width * rank.value_bytes
        returned = owners * rows * heads * (latent * rank.value_bytes + FP32)
        yield Collective("all_gather", owners, gathered)
        yield Collective("all_to_all", owners, returned)
        yield torch_kernels(6 + (rows > 1) + rank.casts, 2 * gathered + 9 * returned)


def mla_decode(rank: Rank, rows: int, context: DecodeContext) -> Counts:
    """Under DCP the pages, and an indexer's choices, are taken to lie evenly on their owners."""
    heads, owners = _mla_heads(rank, rank.layout.decode_heads(rank.model.mla.num_attention_heads)), rank.layout.dcp_size
    if (dsa := rank.model.dsa) is None:
        shared = context.shared if rank.folds_runs else 0
        return repeated(rank.mla.layers, [heads.decode(rows, context.rows / owners, shared / owners)])
    attention = sparse_mla(heads, dsa.index_topk, rows, context.chosen / owners)
    entries = torch_kernels(owners > 1)  # the second table, which all layers share
    return chain(
        [entries], repeated(rank.mla.layers, [*sparse_attention.choose_for_decodes(rank, rows, context), attention])
    )


def prefills(rank: Rank, spans: Sequence[Span], decodes: int, graph_rows: int | None) -> Counts:
    """Counts the kernels that only a step with prefills has. A prefill graph has KDA's even without any."""
    heads, calls, in_pieces = kda_heads(rank), _calls(rank, spans), graph_rows is not None
    # All layers share these tables. The kernels upload some of them at their first call.
    yield torch_kernels(2 * len(calls))
    if rank.model.dsa:
        yield from sparse_attention.prefill_uploads(rank, calls)
    elif rank.mla.layers:
        yield torch_kernels(sum(mla_prefill_rounds(call) for call in calls))
    if graph_rows is None:
        yield torch_kernels(1 + 3 * bool(rank.kda.layers))
    else:
        yield torch_kernels(graph_rows > decodes + sum(span.tokens for span in spans))  # MLA's zeros for the padding
    kda_spans = spans or [Span(0, 0)]
    yield from repeated(rank.kda.layers, [heads.short_conv(kda_spans), heads.prefill(kda_spans)])
    yield from repeated(rank.mla.layers, _mla_prefills(rank, calls, decodes, in_pieces=in_pieces))


def in_breaks(rank: Rank, spans: Sequence[Span], decodes: int) -> Counts:
    """Counts those of a step's launches that the host makes between a prefill graph's pieces."""
    yield from repeated(rank.mla.layers, _mla_prefills(rank, _calls(rank, spans), decodes, in_pieces=True))
    yield from repeated(rank.mla.layers, _around_mla_decode(rank, decodes))
    if decodes:
        yield from mla_decode(rank, decodes, DecodeContext(decodes))


def _calls(rank: Rank, spans: Sequence[Span]) -> list[Sequence[Span]]:
    """Returns the spans of each call of MLA's prefill kernel."""
    if not spans or rank.layout.dcp_size == 1:
        return [spans] if spans else []
    widths = [rank.settings.pages_for(sum(span)) for span in spans]
    return [spans[run] for run in gathered_together(rank.settings, widths)]


def _mla_prefills(rank: Rank, calls: Sequence[Sequence[Span]], decodes: int, *, in_pieces: bool) -> Counts:
    config, settings, owners = rank.model.mla, rank.settings, rank.layout.dcp_size
    heads = _mla_heads(rank, rank.layout.own_heads(config.num_attention_heads))
    output_bytes = heads.heads * config.v_head_dim * rank.value_bytes
    parts, rows = int(decodes > 0), decodes + sum(span.tokens for call in calls for span in call)
    for call in calls:
        tokens, pages = sum(span.tokens for span in call), sum(settings.pages_for(sum(span)) for span in call)
        for array in mla_page_arrays(settings) if owners > 1 else ():
            senders = min(pages, owners)
            yield torch_kernels(1, 2 * pages * array.nbytes / owners)
            yield Collective("broadcast", owners, pages * array.nbytes / senders, times=senders)
        if dsa := rank.model.dsa:
            yield from sparse_attention.choose_for_prefill(rank, call)
            for piece in sparse_pieces(tokens, heads.heads):
                chosen = chosen_rows(share_of_spans(call, piece.start, piece.stop).values(), dsa.index_topk)
                yield from _head_products(rank, piece.stop - piece.start)
                yield sparse_mla(heads, dsa.index_topk, piece.stop - piece.start, chosen)
                parts += 1
        else:
            yield from heads.prefill(call)
            yield torch_kernels(2 * config.mla_use_output_gate, 5 * config.mla_use_output_gate * tokens * output_bytes)
            parts += 1
    if in_pieces or parts > 1:
        yield torch_kernels(parts if in_pieces else 1, 2 * rows * output_bytes)


def kda_heads(rank: Rank) -> KdaHeads:
    config = rank.model.kda
    return KdaHeads(
        rank.layout.own_heads(config.num_heads), config.head_dim, config.short_conv_kernel_size, rank.value_bytes
    )


def _mla_heads(rank: Rank, heads: int) -> MlaHeads:
    return MlaHeads(heads, rank.model.mla, rank.value_bytes, rank.cached_value_bytes)
