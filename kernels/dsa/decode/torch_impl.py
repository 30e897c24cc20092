"""The torch version of the indexer's decode scores the whole width of the table, a few tokens at a time."""

import torch
from torch import Tensor

from kimi_launch.kernels.common.runs import VerifyMetadata
from kimi_launch.kernels.dsa.decode import Candidates
from kimi_launch.kernels.dsa.torch_scores import best, index_scores, rows_at
from kimi_launch.kernels.dsa.types import IndexKeys, IndexQueries, Selection
from kimi_launch.kernels.registry.dsa_sizes import TORCH_SLICE_PRODUCTS


def indexer_decode(
    queries: IndexQueries,
    keys: IndexKeys,
    page_table: Tensor,
    seq_lens: Tensor,
    top_k: int,
    entries: Tensor | None = None,
    runs: VerifyMetadata | None = None,
) -> Candidates:
    (_, page_size, dim), device = keys.pages.shape, page_table.device
    width = max(-(-int(seq_lens.max()) // page_size), 1) if seq_lens.is_cpu else page_table.shape[1]
    entries = torch.arange(width, device=device).expand(len(seq_lens), -1) if entries is None else entries[:, :width]
    step = max(TORCH_SLICE_PRODUCTS // (width * page_size * max(dim, queries.query.shape[1])), 1)
    rows, packed = [], []
    for query, weights, pages, places, lengths in zip(
        *(each.split(step) for each in (*queries, page_table[:, :width], entries, seq_lens)), strict=True
    ):
        positions = (places[:, :, None].long() * page_size + torch.arange(page_size, device=device)).flatten(1)
        columns, scores = best(index_scores(IndexQueries(query, weights), keys, pages)[:, 0], positions, lengths, top_k)
        rows.append(rows_at(pages, columns, scores, page_size))
        packed.append(scores)
    return Candidates(Selection(torch.cat(rows), seq_lens.clamp(max=top_k)), torch.cat(packed))
