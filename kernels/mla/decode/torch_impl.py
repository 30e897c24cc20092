"""This is the torch version of MLA decode."""

from functools import reduce

import numpy as np
import torch
from torch import Tensor

from kimi_launch.kernels.common.online_softmax import Attended, attend
from kimi_launch.kernels.common.runs import VerifyMetadata
from kimi_launch.kernels.mla.cache_rows import gather_rows, times_row_scale

SPLIT_ROWS = 65536  # gathered at a time, over all sequences


def mla_decode(
    query: Tensor,
    pages: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    latent: int,
    scale: float,
    row_scale: Tensor | None = None,
    runs: VerifyMetadata | None = None,
) -> tuple[Tensor, Tensor]:
    # The tokens of one verified run have the same pages, and need them gathered once. Only a CPU can see that for free.
    if len(page_table) > 1 and page_table.is_cpu and torch.equal(page_table[1:], page_table[:-1]):
        page_table = page_table[:1]
    elif pages.is_cpu and row_scale is None:
        counts = seq_lens.tolist()
        if counts and min(counts) > 0 and max(counts) * len(counts) <= SPLIT_ROWS:
            return _attend_at_once(query, pages, page_table.numpy(), counts, latent, scale)
    sequences, width = page_table.shape
    tokens_per_block = pages.shape[1]
    split = max(1, SPLIT_ROWS // (len(query) * tokens_per_block))
    scaled = times_row_scale(query.float() * scale, row_scale).reshape(sequences, -1, query.shape[2])

    def attend_from(first: int) -> Attended:
        rows = gather_rows(pages, page_table[:, first : first + split].flatten(), torch.float32)
        rows = rows.view(sequences, -1, pages.shape[2])
        positions = torch.arange(first * tokens_per_block, first * tokens_per_block + rows.shape[1], device=rows.device)
        unused = (positions >= seq_lens[:, None]).view(sequences, -1, 1, len(positions))
        scores = (scaled @ rows.mT).unflatten(1, (unused.shape[1], -1)).masked_fill_(unused, -torch.inf)
        # A NaN would survive its weight of 0. The queries that do see it have it in their scores.
        return attend(scores.flatten(1, 2), rows.nan_to_num_(0.0, 0.0, 0.0)[..., :latent])

    out, lse = reduce(Attended.merge, map(attend_from, range(0, width, split)))
    return times_row_scale(out, row_scale).to(query.dtype).view(*query.shape[:2], -1), lse.view(query.shape[:2])


def _attend_at_once(
    query: Tensor, pages: Tensor, page_table: np.ndarray, seq_lens: list[int], latent: int, scale: float
) -> tuple[Tensor, Tensor]:
    """Uses a CPU's fused attention, with a sequence's heads as its queries.

    A short sequence repeats its last row, masked.
    """
    (sequences, heads, width), tokens_per_block, longest = query.shape, pages.shape[1], max(seq_lens)
    mask = None
    if min(seq_lens) == longest:
        rows = gather_rows(
            pages, torch.from_numpy(page_table[:, : -(-longest // tokens_per_block)].ravel()), torch.float32
        )
        rows = rows.view(sequences, 1, -1, width).narrow(2, 0, longest)
    else:
        positions, lasts = np.arange(longest), np.array(seq_lens)[:, None] - 1
        columns, offsets = np.divmod(np.minimum(positions, lasts), tokens_per_block)
        places = np.take_along_axis(page_table, columns, axis=1).astype(np.int64) * tokens_per_block + offsets
        rows = gather_rows(pages.view(-1, 1, width), torch.from_numpy(places.ravel()), torch.float32)
        rows = rows.view(sequences, 1, longest, width)
        mask = torch.from_numpy(np.where(positions > lasts, np.float32(-np.inf), np.float32(0))[:, None, None])
    queries = query.float().contiguous().unsqueeze(1)
    out, lse = torch._scaled_dot_product_flash_attention_for_cpu(queries, rows, rows, attn_mask=mask, scale=scale)
    return out.view(sequences, heads, width).narrow(2, 0, latent).to(query.dtype), lse.view(sequences, heads)
