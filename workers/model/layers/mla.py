"""Gated multi-head latent attention without positions, over this rank's heads."""

import torch
from torch import Tensor

from kimi_launch.kernels.mla.store import InnerNorms
from kimi_launch.workers.distributed.dcp import attend_at_owners, gather_pages
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.forward_batch import ForwardBatch, MLAMetadata, MLAPrefillMetadata
from kimi_launch.workers.model.layers.linear import optional_projection, projection
from kimi_launch.workers.model.weights import Weights

LOW_RANK_EPS = 1e-6  # of the two inner norms, whatever `rms_norm_eps` is


class MLAAttention:
    def __init__(self, ctx: ModelContext, weights: Weights, layer: int) -> None:
        ctx.settings.choose_mla_decode()  # raises now, and not at the first decode step
        self.layer = layer
        self.kernels = ctx.kernels
        self.replica = ctx.parallel_state.attn_tp_group
        self.context = ctx.parallel_state.dcp_group
        self.shape = ctx.config.mla
        self.heads = self.shape.num_attention_heads // self.replica.size
        self.scale = (self.shape.qk_nope_head_dim + self.shape.qk_rope_head_dim) ** -0.5
        self.in_proj = projection(ctx, weights, "in_proj")
        self.sections = weights.sections("in_proj")
        self.norms = InnerNorms(weights.get("query_norm"), weights["latent_norm"], LOW_RANK_EPS)
        self.query_up = optional_projection(ctx, weights, "query_up")
        self.kv_up = weights["kv_up"].view(self.heads, -1, self.shape.kv_lora_rank)
        key_up, value_up = self.kv_up.split([self.shape.qk_nope_head_dim, self.shape.v_head_dim], dim=1)
        self.into_latent, self.out_of_latent = key_up, value_up.mT
        self.row_scale = weights.get("row_scale") if ctx.settings.fp8_cache else None
        self.out_proj = projection(ctx, weights, "out_proj")

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        query, row, *gate = self.in_proj(x).split(self.sections, dim=1)
        if batch.mla is None:
            query = self._queries(query)  # held, so that a profile of memory sees it
            heads = x.new_zeros(len(x), self.heads * self.shape.v_head_dim)
        else:
            heads = self._attend(query, row, gate[0] if gate else None, batch, batch.mla)
        return self.replica.all_reduce(self.out_proj(heads, out=self.replica.staging(x)))

    def _queries(self, query: Tensor) -> Tensor:
        return torch.unflatten(self.query_up(query) if self.query_up else query, 1, (self.heads, -1))

    def _attend(
        self, query: Tensor, row: Tensor, gate: Tensor | None, batch: ForwardBatch, access: MLAMetadata
    ) -> Tensor:
        (pages,) = access.arrays[self.layer]
        query = self._queries(
            self.kernels.mla_store(query, row, self.norms, pages, access.slot_mapping, self.row_scale)
        )
        parts = [self._decode(query, gate, batch.decode_rows, pages, access)] if batch.decodes else []
        parts += [self._prefill(query, gate, pages, read) for read in access.prefills]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _prefill(self, query: Tensor, gate: Tensor | None, pages: Tensor, read: MLAPrefillMetadata) -> Tensor:
        if read.shares:
            pages = gather_pages(self.context, pages, read.shares)
        heads = self.kernels.mla_prefill(
            query[read.rows], self.kv_up, pages, read.table, read.spans, self.scale, self.row_scale
        ).flatten(1)
        return heads if gate is None else gate[read.rows].sigmoid().mul_(heads)

    def _decode(self, query: Tensor, gate: Tensor | None, rows: slice, pages: Tensor, access: MLAMetadata) -> Tensor:
        """Attend in the latent space, so that cached rows are read as they are and never expanded."""

        def attend(queries: Tensor) -> tuple[Tensor, Tensor]:
            table, lengths = access.decode_table, access.decode_seq_lens
            return self.kernels.mla_decode(
                queries, pages, table, lengths, self.shape.kv_lora_rank, self.scale, self.row_scale
            )

        attended, _ = attend_at_owners(self.context, attend, self.kernels.head_product(query[rows], self.into_latent))
        return self.kernels.head_product(attended, self.out_of_latent, None if gate is None else gate[rows]).flatten(1)
