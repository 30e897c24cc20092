"""Under sparse attention, an MLA layer's indexer picks the positions that each token attends to."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_launch.kernels.dsa.store import KeyNorm
from kimi_launch.kernels.dsa.types import IndexKeys, IndexQueries, Selection
from kimi_launch.workers.distributed.dcp import gather_pages
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.forward_batch import MLAMetadata, MLAPrefillMetadata
from kimi_launch.workers.model.layers.linear import projection
from kimi_launch.workers.model.weights import Weights
from kimi_launch.workers.spec.model_config import DsaConfig


class IndexerInputs(NamedTuple):
    """The indexer makes its queries from these, which have a row for each of the batch's."""

    low_rank_query: Tensor  # MLA's own, normalised
    weights: Tensor  # of the indexer's heads


class Indexer:
    """Every rank holds the whole indexer, and all of a token's heads share its choice."""

    def __init__(self, ctx: ModelContext, config: DsaConfig, weights: Weights, layer: int) -> None:
        self.config, self.kernels, self.layer = config, ctx.kernels, layer
        self.attn_tp_group, self.dcp_group = ctx.parallel_state.attn_tp_group, ctx.parallel_state.dcp_group
        self.in_proj = projection(ctx, weights, "in_proj")
        self.sections = weights.sections("in_proj")
        self.query_up = projection(ctx, weights, "query_up")
        self.key_norm = KeyNorm(weights["key_norm"], weights["key_bias"], ctx.config.rms_norm_eps)

    def store_keys(self, hidden_states: Tensor, keys: IndexKeys, slot_mapping: Tensor) -> Tensor:
        """Caches the tokens' keys, and returns the weights of their heads."""
        key, weights = torch.split(self.in_proj(hidden_states), self.sections, dim=1)
        self.kernels.indexer_store(key, self.key_norm, keys, slot_mapping)
        return weights

    def choose_for_decodes(self, inputs: IndexerInputs, metadata: MLAMetadata) -> Selection:
        """Under DCP each rank offers its own best, and keeps those that are among the best of all.

        A token sees only the rows up to its own position, so it never chooses a rejected draft's.
        """
        selection, packed = self.kernels.indexer_decode(
            self._queries(inputs, slice(len(metadata.decode_seq_lens))),
            IndexKeys(*metadata.arrays[self.layer][1:]),
            metadata.decode_table,
            metadata.decode_seq_lens,
            self.config.index_topk,
            metadata.decode_entries,
            metadata.runs,
        )
        if self.dcp_group.size == 1:
            return selection
        return self.kernels.indexer_merge(self.dcp_group.all_gather(packed), self.dcp_group.rank, selection.rows)

    def choose_for_prefill(
        self, inputs: IndexerInputs, metadata: MLAMetadata, prefill: MLAPrefillMetadata
    ) -> Selection:
        """Scoring is quadratic, so in a large prefill each rank chooses for only its share of the tokens."""
        arrays, top_k = metadata.arrays[self.layer][1:], self.config.index_topk
        keys = IndexKeys(
            *(gather_pages(self.dcp_group, each, prefill.shares) if prefill.shares else each for each in arrays)
        )
        if (share := prefill.indexer_share) is None:
            return self.kernels.indexer_prefill(
                self._queries(inputs, prefill.rows), keys, prefill.table, prefill.spans, top_k
            )
        rows = prefill.table.new_empty(0, top_k)
        if share.spans.lengths:
            queries = self._queries(inputs, share.rows)
            rows, _ = self.kernels.indexer_prefill(queries, keys, share.table, share.spans, top_k)
        if missing := -(-len(share.counts) // self.attn_tp_group.size) - len(rows):
            rows = F.pad(rows, (0, 0, 0, missing))
        return Selection(self.attn_tp_group.all_gather(rows).flatten(0, 1)[: len(share.counts)], share.counts)

    def _queries(self, inputs: IndexerInputs, rows: slice) -> IndexQueries:
        query = self.query_up(inputs.low_rank_query[rows])
        return IndexQueries(query.view(len(query), self.config.index_num_heads, -1), inputs.weights[rows])
