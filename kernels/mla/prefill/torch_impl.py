"""The torch version of MLA prefill expands cached rows to keys and values a piece at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_launch.kernels.common.cpu.panels import CPU_HAS_BF16
from kimi_launch.kernels.common.online_softmax import Attended, attend
from kimi_launch.kernels.common.spans import PrefillMetadata
from kimi_launch.kernels.dense.linear import linear
from kimi_launch.kernels.mla.cache_rows import gather_rows, times_row_scale
from kimi_launch.kernels.registry.support import TORCH_PREFILL_ROWS

QUERY_BLOCK = 128


def mla_prefill(
    query: Tensor,
    kv_up: Tensor,
    pages: Tensor,
    page_table: Tensor,
    spans: PrefillMetadata,
    scale: float,
    row_scale: Tensor | None = None,
) -> Tensor:
    outputs = []
    for queries, table, prefix_len in zip(query.split(list(spans.lengths)), page_table, spans.prefix_lens, strict=True):
        if query.is_cpu and not prefix_len and len(queries) <= TORCH_PREFILL_ROWS and row_scale is None:
            outputs.append(_attend_first_span(queries, kv_up, pages, table, scale))
            continue
        blocks = times_row_scale(queries.float() * scale, row_scale).transpose(0, 1).split(QUERY_BLOCK, dim=1)
        for attended in _attend_span(blocks, kv_up, pages, table, prefix_len):
            outputs.append(times_row_scale(attended.out, row_scale).transpose(0, 1).to(query.dtype))
    return torch.cat(outputs)


def _attend_first_span(queries: Tensor, kv_up: Tensor, pages: Tensor, table: Tensor, scale: float) -> Tensor:
    """Uses the library's fused attention, which wants keys and values of one width."""
    tokens, _, key_dim = queries.shape
    rows = gather_rows(pages, table[: -(-tokens // pages.shape[1])], kv_up.dtype)
    keys, values = _expand(rows[:tokens], kv_up, key_dim)
    width, dtype = max(key_dim, values.shape[2]), queries.dtype if CPU_HAS_BF16 else torch.float32
    q, k, v = (F.pad(x.to(dtype), (0, width - x.shape[2]))[None] for x in (queries.transpose(0, 1), keys, values))
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
    return out[0, ..., : values.shape[2]].transpose(0, 1).to(queries.dtype)


def _attend_span(
    blocks: tuple[Tensor, ...], kv_up: Tensor, pages: Tensor, table: Tensor, prefix_len: int
) -> list[Attended]:
    tokens_per_block = pages.shape[1]
    context = prefix_len + sum(block.shape[1] for block in blocks)
    piece = max(1, TORCH_PREFILL_ROWS // tokens_per_block) * tokens_per_block
    results: dict[int, Attended] = {}
    for first in range(0, context, piece):
        end = min(first + piece, context)
        rows = gather_rows(pages, table[first // tokens_per_block : -(-end // tokens_per_block)], kv_up.dtype)
        keys, values = (x.float() for x in _expand(rows[: end - first], kv_up, key_dim=blocks[0].shape[2]))
        for index, block in enumerate(blocks):
            offset = prefix_len + index * QUERY_BLOCK - first  # of the block's first token, within the piece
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
    """Expands cached rows to keys and values, each [heads, rows, width]."""
    heads, _, latent = kv_up.shape
    shared = rows[:, latent:]
    nope = key_dim - shared.shape[1]
    expanded = linear(rows[:, :latent], kv_up.flatten(0, 1)).view(len(rows), heads, -1).transpose(0, 1)
    keys = torch.cat([expanded[..., :nope], shared.expand(heads, -1, -1)], dim=-1)
    return keys, expanded[..., nope:]
