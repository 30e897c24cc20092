"""The indexer's Triton kernels score a tile of tokens that share a block table, on tensor cores.

Positions are the product's rows and the tokens' heads its columns, so the sum over heads stays within a few threads.
A score is stored as a uint32 of the same order, and 0 stands for no score. The best of each `SCORE_GROUP` neighbours is
stored too, which spares the top-k most of a long context.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.triton_common import dot, has_ample_shared_memory, operand_type, padded, widened
from kimi_launch.kernels.dsa.types import IndexKeys, IndexQueries
from kimi_launch.kernels.registry.dsa_sizes import SCORE_GROUP, ScoreSlice

GROUP = tl.constexpr(SCORE_GROUP)
FP32_MAX = tl.constexpr(torch.finfo(torch.float32).max)
PRODUCTS = 128 * 128  # in a tile; each takes a register, and so does its head's weight


class ScoreBuffers(NamedTuple):
    """These flat int32 buffers serve each slice of a call in turn."""

    scores: Tensor  # [tokens, positions]
    maxima: Tensor  # [tokens, positions / SCORE_GROUP]
    groups: Tensor  # [tokens, up to top_k]: the groups with the best maxima

    @classmethod
    def of(cls, slices: list[ScoreSlice], top_k: int, device: torch.device) -> "ScoreBuffers":
        scores = max(each.tokens * each.positions for each in slices)
        groups = min(sum(each.tokens for each in slices) * top_k, scores // SCORE_GROUP)
        sizes = scores, scores // SCORE_GROUP, groups
        return cls(*(torch.empty(size, dtype=torch.int32, device=device) for size in sizes))


def tokens_per_tile(query: Tensor, columns: int) -> int:
    """Returns the tokens whose heads fill so many columns. FP32 needs more shared memory, and so do small GPUs."""
    if query.dtype == torch.float32 or not has_ample_shared_memory(query.device):
        columns = 64
    return widened(max(columns // padded(query.shape[1]), 1))


def score_settings(queries: IndexQueries, keys: IndexKeys, block_t: int) -> dict[str, Any]:
    query = queries.query
    (_, heads, dim), is_fp32 = query.shape, query.dtype == torch.float32
    columns = block_t * padded(heads)
    block_n = 32 if is_fp32 else 128 if columns * 128 <= PRODUCTS else 64
    return {
        "HEADS": heads,
        "DIM": dim,
        "TOKENS_PER_BLOCK": keys.pages.shape[1],
        "BLOCK_T": block_t,
        "BLOCK_H": padded(heads),
        "BLOCK_D": padded(dim),
        "BLOCK_N": max(block_n, widened(16)),
        "OPERAND": operand_type(query.dtype),
        "num_warps": 8,
        "num_stages": 5 if has_ample_shared_memory(query.device) else 3,  # Half of them go to the block table.
    }


@triton.jit
def _ordered(scores: tl.tensor) -> tl.tensor:
    finite = tl.maximum(tl.where(scores < FP32_MAX, scores, FP32_MAX), -FP32_MAX)
    bits = tl.where(finite == 0, 0, finite.to(tl.int32, bitcast=True))
    return (bits ^ (bits >> 31 | -(2**31))).to(tl.uint32, bitcast=True)


@triton.jit
def score_tile(
    query_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    scales_ptr: tl.tensor | None,
    table_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    weights_stride: int,
    positions: int,
    tokens: tl.tensor,
    lengths: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    """Scores the positions from `begin`, a multiple of `BLOCK_N`, to `end`.

    The pointers are to the tile's first token. `lengths` is [1, BLOCK_T], and 0 past the tile's tokens.
    """
    column, dim = tl.arange(0, BLOCK_T * BLOCK_H), tl.arange(0, BLOCK_D)[None, :]
    token, head = column // BLOCK_H, column % BLOCK_H
    is_head = (token < tokens) & (head < HEADS)
    query = tl.load(query_ptr + (token * HEADS + head)[:, None] * DIM + dim, is_head[:, None] & (dim < DIM), 0.0)
    weights = tl.load(weights_ptr + token.to(tl.int64) * weights_stride + head, is_head, 0.0).to(tl.float32)[None, :]
    token = tl.arange(0, BLOCK_T)[None, :]
    for first in range(begin, end, BLOCK_N):
        position = first + tl.arange(0, BLOCK_N)
        cached = tl.minimum(position, end - 1)
        page = tl.load(table_ptr + cached // TOKENS_PER_BLOCK).to(tl.int64)
        row = (page * TOKENS_PER_BLOCK + cached % TOKENS_PER_BLOCK)[:, None]
        keys = tl.load(pages_ptr + row * DIM + dim, dim < DIM, 0.0)
        products = tl.maximum(dot(keys, tl.trans(query), None, OPERAND), 0.0, propagate_nan=tl.PropagateNan.ALL)
        scores = tl.sum(tl.reshape(products * weights, (BLOCK_N, BLOCK_T, BLOCK_H)), 2)
        if scales_ptr is not None:
            scores *= tl.load(scales_ptr + row)
        position = position[:, None]
        ordered = tl.where(position < lengths, _ordered(scores), 0)
        is_used = position // GROUP * GROUP < lengths  # A group is written whole.
        tl.store(scores_ptr + token * positions + position, ordered.to(tl.int32, bitcast=True), is_used)
        group = first // GROUP + tl.arange(0, BLOCK_N // GROUP)[:, None]
        maxima = tl.max(tl.reshape(ordered, (BLOCK_N // GROUP, GROUP, BLOCK_T)), 1).to(tl.int32, bitcast=True)
        tl.store(maxima_ptr + token * (positions // GROUP) + group, maxima, group * GROUP < lengths)
