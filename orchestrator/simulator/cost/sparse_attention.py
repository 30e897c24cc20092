"""These functions count what an MLA layer's indexer does on one rank. Each mirrors a method of `Indexer`."""

from collections.abc import Sequence

from kimi_launch.orchestrator.simulator.cost.batch import DecodeContext
from kimi_launch.orchestrator.simulator.cost.dense import projections
from kimi_launch.orchestrator.simulator.cost.dsa_operators import INT32, INT64, Indexer
from kimi_launch.orchestrator.simulator.cost.operators import Span
from kimi_launch.orchestrator.simulator.cost.rank import Rank
from kimi_launch.orchestrator.simulator.cost.work import Collective, Counts, torch_kernels
from kimi_launch.workers.batching import share_of_spans


def store_keys(rank: Rank, rows: int) -> Counts:
    yield from projections(rank, rank.mla, rows, "indexer.in_proj")
    yield _indexer(rank).store(rows)


def choose_for_decodes(rank: Rank, rows: int, context: DecodeContext) -> Counts:
    indexer, owners = _indexer(rank), rank.layout.dcp_size
    yield from projections(rank, rank.mla, rows, "indexer.query_up")
    yield from indexer.decode(rows, context.table_positions, context.rows / owners, context.shared / owners)
    if owners > 1:
        yield Collective("all_gather", owners, owners * rows * indexer.dsa.index_topk * INT64)
        yield indexer.merge(rows, owners)


def choose_for_prefill(rank: Rank, spans: Sequence[Span]) -> Counts:
    """Of a shared prefill, this counts the first rank's tokens, which are as many as any other's."""
    indexer, tokens = _indexer(rank), sum(span.tokens for span in spans)
    if rank.settings.shares_indexer(spans):
        ranks, tokens = rank.layout.attn_tp_size, rank.layout.own_rows(tokens)
        spans = [Span(*part) for part in share_of_spans(spans, 0, tokens).values()]
        yield Collective("all_gather", ranks, ranks * tokens * indexer.dsa.index_topk * INT32)
    yield from projections(rank, rank.mla, tokens, "indexer.query_up")
    yield from indexer.prefill(spans)


def prefill_uploads(rank: Rank, calls: Sequence[Sequence[Span]]) -> Counts:
    """All layers share these: each call's tiles, and the counts of one whose tokens are shared out."""
    yield torch_kernels(sum(bool(rank.mla.layers) + rank.settings.shares_indexer(call) for call in calls))


def _indexer(rank: Rank) -> Indexer:
    assert rank.model.dsa is not None
    return Indexer(rank.model.dsa, rank.value_bytes, rank.cached_value_bytes)
