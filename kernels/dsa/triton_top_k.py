"""The indexer's Triton kernels take an exact top-k by a radix select and an ordered compaction.

The best `top_k` positions lie in the `top_k` groups with the best maxima, if the lower group wins a tie too: each of
those groups has a position that beats all of any other group's. So the groups are chosen first, and then positions
among them. At a million positions that reads a tenth of what a pass over the scores would.

On a GPU a program has one token. In the interpreter it has several, which are the rows of its tiles.
"""

from typing import Any

import triton
import triton.language as tl

from kimi_launch.kernels.common.triton_common import padded, widened
from kimi_launch.kernels.dsa import types
from kimi_launch.kernels.dsa.triton_scores import GROUP
from kimi_launch.kernels.registry.dsa_sizes import SCORE_GROUP

DIGIT_BITS = tl.constexpr(8)
DIGITS = tl.constexpr(2**DIGIT_BITS.value)
NO_CANDIDATE = tl.constexpr(types.NO_CANDIDATE)
MAX_BLOCK = 8192  # keys in a tile of the select. The compaction needs more registers, and takes half as many.
WARPS = 16


def top_k_settings(top_k: int, tokens_per_block: int) -> dict[str, Any]:
    return {
        "TOP_K": top_k,
        "TOKENS_PER_BLOCK": tokens_per_block,
        "BLOCK_T": widened(1),
        "BLOCK_N": min(padded(top_k * SCORE_GROUP), MAX_BLOCK),
        "BLOCK_K": min(padded(top_k), 2048),
        "num_warps": WARPS,
    }


@triton.jit
def radix_select(
    LOAD: tl.constexpr,
    source: tl.tuple,
    count: tl.tensor,
    KEY: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns `low`, `high` and `wanted`: the best keys are those above `high`, and the first `wanted` from `low`.

    `LOAD(source, index)` gives unsigned keys, or 0 for none, and their names. No token has one at `count` or later.
    The range narrows by a digit in each pass, until all of its keys are wanted or they are equal.
    """
    low = tl.full((BLOCK_T, 1), 0, KEY)
    wanted = tl.full((BLOCK_T, 1), TOP_K, tl.int32)
    digit, first_bin = tl.arange(0, DIGITS)[None, :], tl.arange(0, BLOCK_T)[:, None] * DIGITS
    shift, surplus = tl.full((), KEY.primitive_bitwidth, tl.int32), count - TOP_K
    high = low - 1  # which wraps around
    while (shift > 0) & (surplus > 0):
        shift -= DIGIT_BITS
        bins = tl.full((BLOCK_T * DIGITS,), 0, tl.int32)
        for first in range(0, count, BLOCK_N):
            keys, _names = LOAD(source, first + tl.arange(0, BLOCK_N)[None, :])
            digits = (keys ^ low) >> shift.to(KEY)
            is_in_range = tl.ravel((digits < DIGITS) & (keys != 0))
            bins += tl.histogram(tl.ravel(first_bin + digits.to(tl.int32)), BLOCK_T * DIGITS, is_in_range)
        counts = tl.reshape(bins, (BLOCK_T, DIGITS))
        at_or_above = tl.cumsum(counts, 1, reverse=True)
        found = tl.max(tl.where(at_or_above >= wanted, digit, 0), 1, keep_dims=True)
        surplus = tl.max(tl.where(digit == found, at_or_above - wanted, 0))
        wanted -= tl.sum(tl.where(digit > found, counts, 0), 1, keep_dims=True)
        low |= found.to(KEY) << shift.to(KEY)
        high = low | ((tl.full((), 1, KEY) << shift.to(KEY)) - 1)
    return low, high, wanted


@triton.jit
def compact(
    LOAD: tl.constexpr,
    source: tl.tuple,
    count: tl.tensor,
    bounds: tl.tuple,
    out_ptrs: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Stores, in order, the names of the keys that `radix_select`'s bounds admit. Returns how many each token has."""
    low, high, wanted = bounds
    above, within = wanted * 0, wanted * 0
    for first in range(0, count, BLOCK_N):
        keys, names = LOAD(source, first + tl.arange(0, BLOCK_N)[None, :])
        marks = tl.where(keys > high, 1 << 16, ((keys >= low) & (keys != 0)).to(tl.int32))  # One scan counts both.
        before = tl.cumsum(marks, 1) - marks
        rank = within + (before & 0xFFFF)
        is_kept = (marks > 1) | ((marks == 1) & (rank < wanted))
        tl.store(out_ptrs + (above + (before >> 16) + tl.minimum(rank, wanted)), names, is_kept)
        marked = tl.sum(marks, 1, keep_dims=True)
        above, within = above + (marked >> 16), within + (marked & 0xFFFF)
    return above + tl.minimum(within, wanted)


@triton.jit
def _load_maxima(source: tl.tuple, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    maxima_ptrs, groups = source
    return tl.load(maxima_ptrs + index, index < groups, 0).to(tl.uint32, bitcast=True), index


@triton.jit
def _load_chosen_groups(source: tl.tuple, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    scores_ptrs, groups_ptrs, groups = source
    is_chosen = index // GROUP < groups
    position = tl.load(groups_ptrs + index // GROUP, is_chosen, 0) * GROUP + index % GROUP
    return tl.load(scores_ptrs + position, is_chosen, 0).to(tl.uint32, bitcast=True), position


@triton.jit
def choose_rows(
    scores_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    groups_ptr: tl.tensor,
    table_ptrs: tl.tensor,
    entries_ptrs: tl.tensor | None,
    rows_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    packed_ptr: tl.tensor | None,
    positions: int,
    first_token: int,
    token: tl.tensor,
    is_token: tl.tensor,
    lengths: tl.tensor,
    TOP_K: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Writes the selection of some tokens of the slice that starts at `first_token`. The last three are [BLOCK_T, 1].

    Without `packed_ptr`, no score is read unless a length exceeds `TOP_K`.
    """
    scores_ptrs, rows_ptrs = scores_ptr + (token - first_token) * positions, rows_ptr + token.to(tl.int64) * TOP_K
    longest = tl.max(lengths)
    if longest > TOP_K:
        groups_ptrs = groups_ptr + (token - first_token) * tl.minimum(positions // GROUP, TOP_K)
        maxima = maxima_ptr + (token - first_token) * (positions // GROUP), tl.cdiv(lengths, GROUP)
        count = tl.cdiv(longest, GROUP)
        bounds = radix_select(_load_maxima, maxima, count, tl.uint32, TOP_K, BLOCK_T, BLOCK_N)
        groups = compact(_load_maxima, maxima, count, bounds, groups_ptrs, BLOCK_N // 2)
        tl.debug_barrier()
        scores, count = (scores_ptrs, groups_ptrs, groups), tl.minimum(count, TOP_K) * GROUP
        bounds = radix_select(_load_chosen_groups, scores, count, tl.uint32, TOP_K, BLOCK_T, BLOCK_N)
        compact(_load_chosen_groups, scores, count, bounds, rows_ptrs, BLOCK_N // 2)
        tl.debug_barrier()

    counts = tl.minimum(lengths, TOP_K)
    tl.store(counts_ptr + token, counts, is_token)
    for first in range(0, TOP_K, BLOCK_K):
        place = first + tl.arange(0, BLOCK_K)[None, :]
        is_place, is_chosen = is_token & (place < TOP_K), place < counts
        position = tl.load(rows_ptrs + place, is_chosen & (lengths > TOP_K), place)
        tl.debug_barrier()  # Several threads may have read a position that one of them now replaces.
        entry, offset = position // TOKENS_PER_BLOCK, position % TOKENS_PER_BLOCK
        row = tl.load(table_ptrs + entry, is_chosen, 0) * TOKENS_PER_BLOCK + offset
        tl.store(rows_ptrs + place, tl.where(is_chosen, row, 0), is_place)
        if packed_ptr is not None:
            score = (tl.load(scores_ptrs + position, is_chosen, 0) ^ -(2**31)).to(tl.int64)
            if entries_ptrs is not None:
                position = tl.load(entries_ptrs + entry, is_chosen, 0) * TOKENS_PER_BLOCK + offset
            packed = tl.where(is_chosen, score << 32 | (~position.to(tl.int64) & 0xFFFFFFFF), NO_CANDIDATE)
            tl.store(packed_ptr + token.to(tl.int64) * TOP_K + place, packed, is_place)
