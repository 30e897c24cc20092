"""The Numba version of MLA prefill is flash attention, over a piece of the context at a time.

Torch's takes an FP8 cache.
"""

import torch
from torch import Tensor

from kimi_launch.kernels.common.jit.language import Pointer, cdiv, load, row, scratch, store
from kimi_launch.kernels.common.jit.launch import Kernel
from kimi_launch.kernels.common.jit.matmul import (
    PANEL,
    copy_operands,
    operand_scratch,
    operands_per_word,
    pack_transposed,
    padded,
    panel_products,
)
from kimi_launch.kernels.common.jit.target import LANES
from kimi_launch.kernels.common.numba_product import as_operands, product
from kimi_launch.kernels.common.spans import PrefillMetadata
from kimi_launch.kernels.mla.cache_rows import gather_rows
from kimi_launch.kernels.mla.numba_softmax import WEIGHT_SUM, add_block, start_tallies, statistics, tally_width
from kimi_launch.kernels.mla.prefill import torch_impl
from kimi_launch.kernels.registry.support import TORCH_PREFILL_ROWS

_QUERIES, _KEYS = 132, 128  # in a block


def mla_prefill(
    query: Tensor,
    kv_up: Tensor,
    pages: Tensor,
    page_table: Tensor,
    spans: PrefillMetadata,
    scale: float,
    row_scale: Tensor | None = None,
) -> Tensor:
    if pages.dtype != query.dtype or row_scale is not None:
        return torch_impl.mla_prefill(query, kv_up, pages, page_table, spans, scale, row_scale)
    (_, heads, key_dim), (_, page_size, width), latent = query.shape, pages.shape, kv_up.shape[2]
    nope = key_dim - (width - latent)
    value_dim, piece = kv_up.shape[1] - nope, max(1, TORCH_PREFILL_ROWS // page_size) * page_size
    out = query.new_empty(len(query), heads, value_dim)
    for table, start, tokens, prefix_len in zip(
        page_table, spans.starts, spans.lengths, spans.prefix_lens, strict=True
    ):
        context, tallies = (
            prefix_len + tokens,
            query.new_empty(heads * tokens, tally_width(value_dim), dtype=torch.float32),
        )
        for first in range(0, context, piece):
            end = min(first + piece, context)
            rows = gather_rows(pages, table[first // page_size : cdiv(end, page_size)], pages.dtype)[: end - first]
            expanded = rows.new_empty(len(rows), heads * (nope + value_dim))
            product(as_operands(rows[:, :latent]), kv_up.flatten(0, 1), expanded)
            _mla_prefill(
                heads * cdiv(tokens, _QUERIES),
                *(query[start:], expanded, rows[:, latent:], tallies, out[start:], query.stride(1), float(scale)),
                *(
                    tokens,
                    heads,
                    nope,
                    width - latent,
                    value_dim,
                    len(rows),
                    prefix_len - first,
                    first == 0,
                    end == context,
                ),
            )
    return out


@Kernel
def _mla_prefill(
    task: int,
    query: Pointer,
    expanded: Pointer,
    shared_keys: Pointer,
    all_tallies: Pointer,
    out: Pointer,
    head_stride: int,
    scale: float,
    tokens: int,
    heads: int,
    nope: int,
    rope: int,
    value_dim: int,
    rows: int,
    position: int,
    is_first: int,
    is_last: int,
) -> None:
    """`position` is that of the span's first token among the piece's `rows`. The longest tasks come first."""
    head, first = task % heads, (cdiv(tokens, _QUERIES) - 1 - task // heads) * _QUERIES
    count, tallies, depth = (
        min(_QUERIES, tokens - first),
        row(all_tallies, head * tokens + first),
        padded(nope) + padded(rope),
    )
    queries, scores, panel = operand_scratch(query, count, depth), scratch(count, _KEYS), scratch(depth, PANEL)
    if is_first:
        start_tallies(tallies, count, value_dim)
    for index in range(count):
        own = row(query, first + index) + head * head_stride
        copy_operands(own, row(queries, index), nope)
        copy_operands(own + nope, row(queries, index) + padded(nope), rope)
    visible, rope_panel = min(rows, position + first + count), row(panel, padded(nope) // operands_per_word(queries))
    for start in range(0, visible, _KEYS):
        block, keys = row(expanded, start) + head * (nope + value_dim), min(_KEYS, visible - start)
        for key in range(0, keys, PANEL):
            own, shared, columns = row(block, key), row(shared_keys, start + key), min(PANEL, keys - key)
            pack_transposed(queries, own, own, columns, 0, nope, panel)
            pack_transposed(queries, shared, shared, columns, 0, rope, rope_panel)
            panel_products(queries, count, panel, depth, scores + key, False, own, 0)
        add_block(tallies, count, scores, scale, block + nope, keys, value_dim, position + first - start + 1)
    for index in range(count if is_last else 0):
        tally, result = row(tallies, index), row(out, first + index) + head * value_dim
        for at in range(0, value_dim, LANES):
            store(result + at, load(tally + at, LANES) / statistics(tally, value_dim)[WEIGHT_SUM], value_dim - at)
