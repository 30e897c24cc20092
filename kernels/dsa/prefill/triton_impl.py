"""The Triton version of the indexer's prefill has two launches for each slice: the scores, and the top-k.

Neighbouring programs score the same keys for different tokens, so the keys come from L2. A tile whose tokens choose
every position is not scored.
"""

from bisect import bisect_left
from functools import lru_cache
from itertools import pairwise

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.spans import PrefillMetadata
from kimi_launch.kernels.common.triton_common import cdiv, multiprocessors, widened
from kimi_launch.kernels.common.upload import upload
from kimi_launch.kernels.dsa.triton_scores import GROUP, ScoreBuffers, score_settings, score_tile, tokens_per_tile
from kimi_launch.kernels.dsa.triton_top_k import choose_rows, top_k_settings
from kimi_launch.kernels.dsa.types import IndexKeys, IndexQueries, Selection
from kimi_launch.kernels.registry.dsa_sizes import ScoreSlice, score_slices

COLUMNS = 128  # of a tile, which hold its tokens' heads
PROGRAMS_PER_SM = 8  # at least, so that the last wave costs little
MIN_PART, MAX_PART = 1024, 32768  # positions of one program; the longest parts' keys still share L2


def indexer_prefill(
    queries: IndexQueries, keys: IndexKeys, page_table: Tensor, spans: PrefillMetadata, top_k: int
) -> Selection:
    tokens, block_t = len(queries.query), tokens_per_tile(queries.query, COLUMNS)
    slices = list(score_slices(zip(spans.lengths, spans.prefix_lens, strict=True)))
    tiles, bounds = _tile_table(spans, tuple(slices), block_t)
    buffers = ScoreBuffers.of(slices, top_k, page_table.device)
    selection = Selection(page_table.new_empty(tokens, top_k), page_table.new_empty(tokens))
    scoring, choosing = score_settings(queries, keys, block_t), top_k_settings(top_k, keys.pages.shape[1])
    for (first, _, positions), (first_tile, end_tile) in zip(slices, pairwise(bounds), strict=True):
        count, numbers = end_tile - first_tile, (page_table.stride(0), positions, first, first_tile)
        parts = cdiv(PROGRAMS_PER_SM * multiprocessors(page_table.device), count)
        part = cdiv(min(cdiv(positions, parts), MAX_PART), widened(MIN_PART)) * widened(MIN_PART)
        _score_kernel[count, cdiv(positions, part)](
            *queries,
            *keys,
            page_table,
            tiles,
            buffers.scores,
            buffers.maxima,
            queries.weights.stride(0),
            *numbers,
            part,
            TOP_K=top_k,
            **scoring,
        )
        _choose_kernel[count, block_t // choosing["BLOCK_T"]](
            *buffers, page_table, tiles, *selection, *numbers, **choosing
        )
    return selection


@lru_cache(maxsize=4)
def _tile_table(spans: PrefillMetadata, slices: tuple[ScoreSlice, ...], size: int) -> tuple[Tensor, list[int]]:
    """Returns int32 [tiles, 4], which `_load_tile` reads, and each slice's first tile with the total after them."""
    cuts = sorted({*spans.starts, *(each.first for each in slices), sum(spans.lengths)})
    firsts = np.concatenate([np.arange(begin, end, size) for begin, end in pairwise(cuts)])
    span = np.searchsorted(spans.starts, firsts, side="right") - 1
    lengths = firsts + np.subtract(spans.prefix_lens, spans.starts)[span] + 1
    table = np.stack([span, firsts, np.diff(firsts, append=cuts[-1]), lengths], axis=1)
    bounds = [*(bisect_left(firsts, each.first) for each in slices), len(firsts)]
    return upload(table, torch.int32, spans.device), bounds


@triton.jit
def _load_tile(tiles_ptr: tl.tensor, tile: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns a tile's span, its first token, its number of tokens, and the positions that the first sees."""
    row = tiles_ptr + 4 * tile
    return tl.load(row).to(tl.int64), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)


_UNSPECIALISED = ["page_table_ptr", "table_stride", "first_token", "first_tile"]


@triton.jit(do_not_specialize=[*_UNSPECIALISED, "weights_ptr"])
def _score_kernel(
    query_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    scales_ptr: tl.tensor | None,
    page_table_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    weights_stride: int,
    table_stride: int,
    positions: int,
    first_token: int,
    first_tile: int,
    part: int,
    TOP_K: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    span, start, tokens, shortest = _load_tile(tiles_ptr, first_tile + tl.program_id(0))
    begin, longest = tl.program_id(1) * part, shortest + tokens - 1
    if longest <= tl.maximum(begin, TOP_K):
        return
    token = tl.arange(0, BLOCK_T)[None, :]
    score_tile(
        query_ptr + start.to(tl.int64) * (HEADS * DIM),
        weights_ptr + start.to(tl.int64) * weights_stride,
        pages_ptr,
        scales_ptr,
        page_table_ptr + span * table_stride,
        scores_ptr + (start - first_token) * positions,
        maxima_ptr + (start - first_token) * (positions // GROUP),
        weights_stride,
        positions,
        tokens,
        tl.where(token < tokens, shortest + token, 0),
        begin,
        tl.minimum(begin + part, longest),
        HEADS,
        DIM,
        TOKENS_PER_BLOCK,
        BLOCK_T,
        BLOCK_H,
        BLOCK_D,
        BLOCK_N,
        OPERAND,
    )


@triton.jit(do_not_specialize=_UNSPECIALISED)
def _choose_kernel(
    scores_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    groups_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    table_stride: int,
    positions: int,
    first_token: int,
    first_tile: int,
    TOP_K: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    span, start, tokens, shortest = _load_tile(tiles_ptr, first_tile + tl.program_id(0))
    if tl.program_id(1) * BLOCK_T >= tokens:
        return
    token = tl.program_id(1) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    choose_rows(
        scores_ptr,
        maxima_ptr,
        groups_ptr,
        page_table_ptr + span * table_stride,
        None,
        rows_ptr,
        counts_ptr,
        None,
        positions,
        first_token,
        start + token,
        token < tokens,
        tl.where(token < tokens, shortest + token, 0),
        TOP_K,
        TOKENS_PER_BLOCK,
        BLOCK_T,
        BLOCK_N,
        BLOCK_K,
    )
