"""The torch version of sparse MLA gathers the chosen rows of a few tokens at a time, in FP32."""

import torch
from torch import Tensor

from kimi_launch.kernels.common.online_softmax import attend
from kimi_launch.kernels.dsa.types import Selection
from kimi_launch.kernels.mla.cache_rows import gather_rows, times_row_scale
from kimi_launch.kernels.registry.dsa_sizes import TORCH_GATHERED_VALUES


def sparse_mla(
    query: Tensor, pages: Tensor, selection: Selection, latent: int, scale: float, row_scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    (tokens, heads, width), single_rows = query.shape, pages.flatten(0, 1)[:, None]
    most = max(int(selection.counts.max()), 1) if query.is_cpu else selection.rows.shape[1]
    out, lse = query.new_empty(tokens, heads, latent), query.new_empty(tokens, heads, dtype=torch.float32)
    step = max(TORCH_GATHERED_VALUES // (most * width), 1)
    for first in range(0, tokens, step):
        own = slice(first, first + step)
        is_past = torch.arange(most, device=query.device) >= selection.counts[own, None]
        rows = gather_rows(single_rows, selection.rows[own, :most].flatten(), torch.float32).view(-1, most, width)
        rows.masked_fill_(is_past[:, :, None], 0.0)
        scores = times_row_scale(query[own].float() * scale, row_scale) @ rows.mT
        attended = attend(scores.masked_fill_(is_past[:, None], -torch.inf), rows[..., :latent])
        out[own], lse[own] = times_row_scale(attended.out, row_scale), attended.lse[..., 0]
    return out, lse
