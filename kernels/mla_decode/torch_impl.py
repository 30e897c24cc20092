"""Paged MLA decode in torch."""

from functools import reduce

import torch
from torch import Tensor

from kimi_launch.kernels.cache_rows import gather_rows, times_row_scale
from kimi_launch.kernels.online_softmax import Attended, attend

SPLIT_ROWS = 65536  # gathered at a time, over all sequences


def mla_decode(
    query: Tensor,
    pages: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    latent: int,
    scale: float,
    row_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    # The tokens of one verified run have the same pages, and need them gathered once. Only a CPU can see that for free.
    if len(page_table) > 1 and page_table.is_cpu and torch.equal(page_table[1:], page_table[:-1]):
        page_table = page_table[:1]
    sequences, width = page_table.shape
    page_size = pages.shape[1]
    split = max(1, SPLIT_ROWS // (len(query) * page_size))
    scaled = times_row_scale(query.float() * scale, row_scale).reshape(sequences, -1, query.shape[2])

    def attend_from(first: int) -> Attended:
        rows = gather_rows(pages, page_table[:, first : first + split].flatten(), torch.float32)
        rows = rows.view(sequences, -1, pages.shape[2])
        positions = torch.arange(first * page_size, first * page_size + rows.shape[1], device=rows.device)
        unused = (positions >= lengths[:, None]).view(sequences, -1, 1, len(positions))
        rows.masked_fill_(unused.all(dim=1).mT, 0.0)  # a stale NaN would survive its weight of 0
        scores = (scaled @ rows.mT).unflatten(1, (unused.shape[1], -1)).masked_fill_(unused, -torch.inf)
        return attend(scores.flatten(1, 2), rows[..., :latent])

    out, lse = reduce(Attended.merge, map(attend_from, range(0, width, split)))
    return times_row_scale(out, row_scale).to(query.dtype).view(*query.shape[:2], -1), lse.view(query.shape[:2])
