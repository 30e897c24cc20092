"""The torch version of the indexer's prefill takes one span at a time, in slices of its tokens."""

import torch
from torch import Tensor

from kimi_launch.kernels.common.spans import PrefillMetadata
from kimi_launch.kernels.dsa.torch_scores import best, index_scores, rows_at
from kimi_launch.kernels.dsa.types import IndexKeys, IndexQueries, Selection
from kimi_launch.kernels.registry.dsa_sizes import TORCH_SLICE_PRODUCTS


def indexer_prefill(
    queries: IndexQueries, keys: IndexKeys, page_table: Tensor, spans: PrefillMetadata, top_k: int
) -> Selection:
    (tokens, heads, _), page_size, device = queries.query.shape, keys.pages.shape[1], page_table.device
    selection = Selection(page_table.new_empty(tokens, top_k), page_table.new_empty(tokens))
    for table, start, length, prefix_len in zip(
        page_table, spans.starts, spans.lengths, spans.prefix_lens, strict=True
    ):
        step = max(TORCH_SLICE_PRODUCTS // (heads * (prefix_len + length)), 1)
        for first in range(0, length, step):
            end = min(first + step, length)
            own, pages = slice(start + first, start + end), table[None, : -(-(prefix_len + end) // page_size)]
            (scores,) = index_scores(IndexQueries(queries.query[own], queries.weights[own]), keys, pages)
            lengths = torch.arange(prefix_len + first + 1, prefix_len + end + 1, device=device)
            columns, packed = best(scores, torch.arange(scores.shape[1], device=device), lengths, top_k)
            selection.rows[own] = rows_at(pages.expand(len(scores), -1), columns, packed, page_size)
            selection.counts[own] = lengths.clamp_(max=top_k)
    return selection
