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
    sequences, width = page_table.shape
    page_size = pages.shape[1]
    split = max(1, SPLIT_ROWS // (sequences * page_size))
    scaled = times_row_scale(query.float() * scale, row_scale)

    def attend_from(first: int) -> Attended:
        rows = gather_rows(pages, page_table[:, first : first + split].flatten(), torch.float32)
        rows = rows.view(sequences, -1, pages.shape[2])
        positions = torch.arange(first * page_size, first * page_size + rows.shape[1], device=rows.device)
        unused = positions >= lengths[:, None]
        rows.masked_fill_(unused[..., None], 0.0)  # a stale NaN would survive its weight of 0
        return attend((scaled @ rows.mT).masked_fill_(unused[:, None], -torch.inf), rows[..., :latent])

    out, lse = reduce(Attended.merge, map(attend_from, range(0, width, split)))
    return times_row_scale(out, row_scale).to(query.dtype), lse.squeeze(-1)
