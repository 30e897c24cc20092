"""Kimi's multi-head latent attention (MLA) has an output gate, and uses no positions (NoPE)."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from kimi_launch.kernels.mla.store import InnerNorms
from kimi_launch.workers.distributed.dcp import attend_at_owners, gather_pages
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.forward_batch import ForwardBatch, MLAGraphBreak, MLAMetadata, MLAPrefillMetadata
from kimi_launch.workers.model.layers.linear import optional_projection, projection
from kimi_launch.workers.model.weights import Weights

LOW_RANK_EPS = 1e-6  # the eps of the two inner norms, whatever `rms_norm_eps` is


class MLAAttention:
    """This layer computes MLA for the rank's heads, over the paged KV cache.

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

    def forward(self, hidden_states: Tensor, batch: ForwardBatch, out: Tensor | None = None) -> Tensor:
        query, row, *gate = self.in_proj(hidden_states).split(self.sections, dim=1)
        if batch.mla is None:
            query = self._queries(query)  # held, so that a profile of memory sees it
            heads = hidden_states.new_zeros(len(hidden_states), self.heads * self.config.v_head_dim)
        else:
            heads = self._attend(query, row, gate[0] if gate else None, batch.mla)
        return self.out_proj(heads, out=out)

    __call__ = forward

    def _queries(self, query: Tensor) -> Tensor:
        return torch.unflatten(self.query_up(query) if self.query_up else query, 1, (self.heads, -1))

    def _attend(self, query: Tensor, row: Tensor, gate: Tensor | None, metadata: MLAMetadata | MLAGraphBreak) -> Tensor:
        (pages,) = metadata.arrays[self.layer]
        query = self._queries(
            self.kernels.mla_store(query, row, self.norms, pages, metadata.slot_mapping, self.row_scale)
        )
        if isinstance(metadata, MLAGraphBreak):
            # The function is kept for the replays. It must hold no tensor of the graphs' pool, or none could be reused.
            query, gate = metadata.query.copy_(query), None if gate is None else metadata.gate.copy_(gate)
            metadata.run(partial(self._attend_into, metadata.heads, query, gate, pages))
            return metadata.heads
        parts = [part for _, part in self._parts(query, gate, pages, metadata)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _attend_into(
        self, out: Tensor, query: Tensor, gate: Tensor | None, pages: Tensor, metadata: MLAMetadata
    ) -> None:
        for rows, part in self._parts(query, gate, pages, metadata):
            out[rows] = part

    def _parts(
        self, query: Tensor, gate: Tensor | None, pages: Tensor, metadata: MLAMetadata
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yields the rows and the gated result of the decodes, and then of each call of the prefill kernel."""
        if decodes := len(metadata.decode_seq_lens):
            yield slice(decodes), self._decode(query, gate, slice(decodes), pages, metadata)
        for prefill in metadata.prefills:
            yield prefill.rows, self._prefill(query, gate, pages, prefill)

    def _prefill(self, query: Tensor, gate: Tensor | None, pages: Tensor, prefill: MLAPrefillMetadata) -> Tensor:
        if prefill.shares:
            pages = gather_pages(self.dcp_group, pages, prefill.shares)
        heads = self.kernels.mla_prefill(
            query[prefill.rows], self.kv_up, pages, prefill.table, prefill.spans, self.scale, self.row_scale
        ).flatten(1)
        return heads if gate is None else gate[prefill.rows].sigmoid().mul_(heads)

    def _decode(self, query: Tensor, gate: Tensor | None, rows: slice, pages: Tensor, metadata: MLAMetadata) -> Tensor:
        """Attends in the latent space (weight absorption), so that cached rows are read as they are, unexpanded."""

        def attend(queries: Tensor) -> tuple[Tensor, Tensor]:
            table, seq_lens = metadata.decode_table, metadata.decode_seq_lens
            return self.kernels.mla_decode(
                queries, pages, table, seq_lens, self.config.kv_lora_rank, self.scale, self.row_scale, metadata.runs
            )

        attended, _ = attend_at_owners(self.dcp_group, attend, self.kernels.head_product(query[rows], self.into_latent))
        return self.kernels.head_product(attended, self.out_of_latent, None if gate is None else gate[rows]).flatten(1)
