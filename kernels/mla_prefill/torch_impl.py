"""MLA prefill in torch: cached rows are expanded to keys and values a piece at a time."""

import torch
from torch import Tensor

from kimi_launch.kernels.cache_rows import gather_rows, times_row_scale
from kimi_launch.kernels.linear import linear
from kimi_launch.kernels.online_softmax import Attended, attend
from kimi_launch.kernels.spans import Spans
from kimi_launch.kernels.support import TORCH_PREFILL_ROWS

QUERY_BLOCK = 128


def mla_prefill(
    query: Tensor,
    kv_up: Tensor,
    pages: Tensor,
    page_table: Tensor,
    spans: Spans,
    scale: float,
    row_scale: Tensor | None = None,
) -> Tensor:
    outputs = []
    for queries, table, past in zip(query.split(list(spans.lengths)), page_table, spans.pasts, strict=True):
        blocks = times_row_scale(queries.float() * scale, row_scale).transpose(0, 1).split(QUERY_BLOCK, dim=1)
        outputs += _attend_span(blocks, kv_up, pages, table, past)
    out = torch.cat([attended.out.transpose(0, 1) for attended in outputs])
    return times_row_scale(out, row_scale).to(query.dtype)


def _attend_span(blocks: tuple[Tensor, ...], kv_up: Tensor, pages: Tensor, table: Tensor, past: int) -> list[Attended]:
    page_size = pages.shape[1]
    context = past + sum(block.shape[1] for block in blocks)
    piece = max(1, TORCH_PREFILL_ROWS // page_size) * page_size
    results: dict[int, Attended] = {}
    for first in range(0, context, piece):
        end = min(first + piece, context)
        rows = gather_rows(pages, table[first // page_size : -(-end // page_size)], kv_up.dtype)
        keys, values = _expand(rows[: end - first], kv_up, key_dim=blocks[0].shape[2])
        for index, block in enumerate(blocks):
            offset = past + index * QUERY_BLOCK - first  # of the block's first token, within the piece
            visible = min(offset + block.shape[1], end - first)
            if visible <= 0:
                continue
            scores = block @ keys[:, :visible].mT
            nearby = scores[..., max(offset, 0) :]
            future = torch.ones(nearby.shape[1:], dtype=torch.bool, device=rows.device).triu(min(offset, 0) + 1)
            nearby.masked_fill_(future, -torch.inf)
            attended = attend(scores, values[:, :visible])
            results[index] = results[index].merge(attended) if index in results else attended
    return list(results.values())


def _expand(rows: Tensor, kv_up: Tensor, key_dim: int) -> tuple[Tensor, Tensor]:
    """Cached rows to FP32 keys and values, each [heads, rows, width]."""
    heads, _, latent = kv_up.shape
    shared = rows[:, latent:]
    nope = key_dim - shared.shape[1]
    expanded = linear(rows[:, :latent], kv_up.flatten(0, 1)).view(len(rows), heads, -1).transpose(0, 1)
    keys = torch.cat([expanded[..., :nope], shared.expand(heads, -1, -1)], dim=-1)
    return keys.float(), expanded[..., nope:].float()
