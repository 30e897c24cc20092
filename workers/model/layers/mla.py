"""Kimi's multi-head latent attention (MLA) has an output gate, and uses no positions (NoPE)."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_launch.kernels.dsa.types import IndexKeys, Selection
from kimi_launch.kernels.mla.store import InnerNorms
from kimi_launch.workers.distributed.dcp import attend_at_owners, gather_pages
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.forward_batch import ForwardBatch, MLAGraphBreak, MLAMetadata, MLAPrefillMetadata
from kimi_launch.workers.model.layers.indexer import Indexer, IndexerInputs
from kimi_launch.workers.model.layers.linear import optional_projection, projection
from kimi_launch.workers.model.weights import Weights
from kimi_launch.workers.spec.memory.sparse_attention import sparse_pieces

LOW_RANK_EPS = 1e-6  # the eps of the two inner norms, whatever `rms_norm_eps` is


class Projected(NamedTuple):
    """This is what the attention takes of the layer's projections. Each tensor has a row for each of the batch's."""

    query: Tensor  # [tokens, heads, nope + rope]
    gate: Tensor | None
    for_indexer: IndexerInputs | None


class MLAAttention:
    """This layer computes MLA for the rank's heads, over the paged KV cache or the rows that its indexer chooses.

    The heads' projections are column-parallel. The output projection is row-parallel, so `forward` returns a partial
    sum.
    """

    def __init__(self, ctx: ModelContext, weights: Weights, layer: int) -> None:
        ctx.settings.choose_mla_decode()  # raises now, and not at the first decode step
        self.layer = layer
        self.kernels = ctx.kernels
        self.dcp_group = ctx.parallel_state.dcp_group
        self.config = ctx.config.mla
        self.heads = ctx.settings.parallel_config.own_heads(self.config.num_attention_heads)
        self.scale = (self.config.qk_nope_head_dim + self.config.qk_rope_head_dim) ** -0.5
        self.in_proj = projection(ctx, weights, "in_proj")
        self.sections = weights.sections("in_proj")
        self.norms = InnerNorms(weights.get("query_norm"), weights["latent_norm"], LOW_RANK_EPS)
        self.query_up = optional_projection(ctx, weights, "query_up")
        self.kv_up = weights["kv_up"].view(self.heads, -1, self.config.kv_lora_rank)
        key_up, value_up = self.kv_up.split([self.config.qk_nope_head_dim, self.config.v_head_dim], dim=1)
        self.into_latent, self.out_of_latent = key_up, value_up.mT
        self.row_scale = weights.get("row_scale") if ctx.settings.fp8_cache else None
        self.out_proj = projection(ctx, weights, "out_proj")
        self.indexer = Indexer(ctx, ctx.config.dsa, weights.under("indexer"), layer) if ctx.config.dsa else None

    def forward(self, hidden_states: Tensor, batch: ForwardBatch, out: Tensor | None = None) -> Tensor:
        query, row, *gate = self.in_proj(hidden_states).split(self.sections, dim=1)
        if batch.mla is None:
            query = self._queries(query)  # held, so that a profile of memory sees it
            heads = hidden_states.new_zeros(len(hidden_states), self.heads * self.config.v_head_dim)
        else:
            heads = self._attend(
                self._store(hidden_states, query, row, gate[0] if gate else None, batch.mla), batch.mla
            )
        return self.out_proj(heads, out=out)

    __call__ = forward

    def _queries(self, query: Tensor) -> Tensor:
        return torch.unflatten(self.query_up(query) if self.query_up else query, 1, (self.heads, -1))

    def _store(
        self,
        hidden_states: Tensor,
        query: Tensor,
        row: Tensor,
        gate: Tensor | None,
        metadata: MLAMetadata | MLAGraphBreak,
    ) -> Projected:
        """Caches the batch's rows and the indexer's keys."""
        pages, *keys = metadata.arrays[self.layer]
        query = self.kernels.mla_store(query, row, self.norms, pages, metadata.slot_mapping, self.row_scale)
        if self.indexer is None:
            return Projected(self._queries(query), gate, None)
        weights = self.indexer.store_keys(hidden_states, IndexKeys(*keys), metadata.slot_mapping)
        return Projected(self._queries(query), gate, IndexerInputs(query, weights))

    def _attend(self, projected: Projected, metadata: MLAMetadata | MLAGraphBreak) -> Tensor:
        if isinstance(metadata, MLAGraphBreak):
            # The function is kept for the replays. It must hold no tensor of the graphs' pool, or none could be reused.
            metadata.run(partial(self._attend_into, metadata.heads, _in_buffers(projected, metadata)))
            return metadata.heads
        parts = [part for _, part in self._parts(projected, metadata)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _attend_into(self, out: Tensor, projected: Projected, metadata: MLAMetadata) -> None:
        for rows, part in self._parts(projected, metadata):
            out[rows] = part

    def _parts(self, projected: Projected, metadata: MLAMetadata) -> Iterator[tuple[slice, Tensor]]:
        """Yields the rows and the gated result of the decodes, and then of each piece of the prefills."""
        if decodes := len(metadata.decode_seq_lens):
            yield slice(decodes), self._decode(projected, slice(decodes), metadata)
        for prefill in metadata.prefills:
            if self.indexer and projected.for_indexer:
                selection = self.indexer.choose_for_prefill(projected.for_indexer, metadata, prefill)
                yield from self._sparse_prefill(projected, self._pages_of(metadata, prefill), prefill, selection)
            else:
                yield prefill.rows, self._prefill(projected, self._pages_of(metadata, prefill), prefill)

    def _pages_of(self, metadata: MLAMetadata, prefill: MLAPrefillMetadata) -> Tensor:
        pages = metadata.arrays[self.layer][0]
        return gather_pages(self.dcp_group, pages, prefill.shares) if prefill.shares else pages

    def _prefill(self, projected: Projected, pages: Tensor, prefill: MLAPrefillMetadata) -> Tensor:
        query, gate, _ = projected
        heads = self.kernels.mla_prefill(
            query[prefill.rows], self.kv_up, pages, prefill.table, prefill.spans, self.scale, self.row_scale
        ).flatten(1)
        return heads if gate is None else gate[prefill.rows].sigmoid().mul_(heads)

    def _sparse_prefill(
        self, projected: Projected, pages: Tensor, prefill: MLAPrefillMetadata, selection: Selection
    ) -> Iterator[tuple[slice, Tensor]]:
        """No two tokens need read the same rows, so none is expanded."""
        for piece in sparse_pieces(len(selection.counts), self.heads):
            rows = slice(prefill.rows.start + piece.start, prefill.rows.start + piece.stop)
            own = Selection(selection.rows[piece], selection.counts[piece])
            attended, _ = self._attend_chosen(pages, own, self._into_latent(projected, rows))
            yield rows, self._out_of_latent(attended, projected, rows)

    def _decode(self, projected: Projected, rows: slice, metadata: MLAMetadata) -> Tensor:
        """Attends in the latent space (weight absorption), so that cached rows are read as they are, unexpanded."""
        pages = metadata.arrays[self.layer][0]
        attend = partial(self._attend_all, pages, metadata)
        if self.indexer and projected.for_indexer:
            attend = partial(
                self._attend_chosen, pages, self.indexer.choose_for_decodes(projected.for_indexer, metadata)
            )
        attended, _ = attend_at_owners(self.dcp_group, attend, self._into_latent(projected, rows))
        return self._out_of_latent(attended, projected, rows)

    def _attend_all(self, pages: Tensor, metadata: MLAMetadata, queries: Tensor) -> tuple[Tensor, Tensor]:
        table, seq_lens = metadata.decode_table, metadata.decode_seq_lens
        return self.kernels.mla_decode(
            queries, pages, table, seq_lens, self.config.kv_lora_rank, self.scale, self.row_scale, metadata.runs
        )

    def _attend_chosen(self, pages: Tensor, selection: Selection, queries: Tensor) -> tuple[Tensor, Tensor]:
        return self.kernels.sparse_mla(queries, pages, selection, self.config.kv_lora_rank, self.scale, self.row_scale)

    def _into_latent(self, projected: Projected, rows: slice) -> Tensor:
        return self.kernels.head_product(projected.query[rows], self.into_latent)

    def _out_of_latent(self, attended: Tensor, projected: Projected, rows: slice) -> Tensor:
        gate = None if projected.gate is None else projected.gate[rows]
        return self.kernels.head_product(attended, self.out_of_latent, gate).flatten(1)


def _in_buffers(projected: Projected, buffers: MLAGraphBreak) -> Projected:
    query, gate, for_indexer = projected
    if for_indexer:
        joined = torch.cat(for_indexer, dim=1, out=buffers.indexer_inputs)
        for_indexer = IndexerInputs(*joined.split([each.shape[1] for each in for_indexer], dim=1))
    return Projected(buffers.query.copy_(query), None if gate is None else buffers.gate.copy_(gate), for_indexer)
