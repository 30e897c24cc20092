"""Sorts a rank's (token, choice) pairs by expert, in one launch and with no atomics."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.triton_common import cdiv, widened


class SortedPairs(NamedTuple):
    """Each of this rank's pairs has a row, and an expert's rows are consecutive. All are int32."""

    bounds: Tensor  # [experts + 1]: each expert's first row
    token_of_row: Tensor  # [pairs]; unset past the last expert's rows
    row_of_pair: Tensor  # [pairs]; unset for other ranks' pairs


def sort_pairs(expert_ids: Tensor, experts: int) -> SortedPairs:
    pairs = expert_ids.numel()
    order = SortedPairs(*(expert_ids.new_empty(size) for size in (experts + 1, pairs, pairs)))
    block_e, block_p = widened(1), 1024 if pairs <= 4096 else 8192
    _sort_kernel[(cdiv(experts, block_e),)](
        expert_ids,
        *order,
        pairs,
        EXPERTS=experts,
        CHOSEN=expert_ids.shape[1],
        BLOCK_E=block_e,
        BLOCK_P=block_p,
        num_warps=4 if block_p == 1024 else 16,
    )
    return order


@triton.jit(do_not_specialize=["pairs"])
def _sort_kernel(
    ids_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    token_of_row_ptr: tl.tensor,
    row_of_pair_ptr: tl.tensor,
    pairs: int,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    """Each expert counts the pairs that sort before its own, then numbers its own from there."""
    expert = tl.program_id(0) * BLOCK_E + tl.arange(0, BLOCK_E)[:, None]
    lane = tl.arange(0, BLOCK_P)[None, :]

    earlier = tl.full((BLOCK_E, BLOCK_P), 0, tl.int32)
    for first in range(0, pairs, BLOCK_P):
        ids = tl.load(ids_ptr + first + lane, first + lane < pairs, -1)
        earlier += ((ids >= 0) & (ids < expert)).to(tl.int32)
    next_row = tl.sum(earlier, 1, keep_dims=True)
    tl.store(bounds_ptr + expert, next_row, expert < EXPERTS)

    for first in range(0, pairs, BLOCK_P):
        pair = tl.broadcast_to(first + lane, (BLOCK_E, BLOCK_P))
        own = (tl.load(ids_ptr + pair, pair < pairs, -1) == expert) & (expert < EXPERTS)
        row = next_row + tl.cumsum(own.to(tl.int32), 1) - 1
        tl.store(token_of_row_ptr + row, pair // CHOSEN, own)
        tl.store(row_of_pair_ptr + pair, row, own)
        next_row += tl.sum(own.to(tl.int32), 1, keep_dims=True)
    tl.store(bounds_ptr + expert + 1, next_row, expert == EXPERTS - 1)
