"""This kernel sorts a rank's (token, choice) pairs by expert, in one launch and with no atomics."""

import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.triton_common import await_inputs, cdiv, widened
from kimi_launch.kernels.moe.fused_moe import SortedPairs as SortedPairs


def sort_pairs(expert_ids: Tensor, experts: int, first: int = 0) -> SortedPairs:
    pairs, order = expert_ids.numel(), SortedPairs.empty(expert_ids, experts)
    block_e, block_p = widened(1), 1024 if pairs <= 4096 else 8192
    _sort_kernel[(cdiv(experts, block_e),)](
        expert_ids,
        *order,
        pairs,
        expert_ids.stride(0),
        first,
        EXPERTS=experts,
        TOP_K=expert_ids.shape[1],
        BLOCK_E=block_e,
        BLOCK_P=block_p,
        num_warps=4 if block_p == 1024 else 16,
        launch_pdl=True,
    )
    return order


@triton.jit
def _load_ids(
    ids_ptr: tl.tensor, pair: tl.tensor, pairs: int, stride: int, first_expert: int, TOP_K: tl.constexpr
) -> tl.tensor:
    """Loads expert ids, counted from this rank's first expert. They are negative past the last pair."""
    return tl.load(ids_ptr + (pair // TOP_K).to(tl.int64) * stride + pair % TOP_K, pair < pairs, -1) - first_expert


@triton.jit(do_not_specialize=["ids_ptr", "pairs", "ids_stride", "first_expert"])
def _sort_kernel(
    ids_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    token_of_row_ptr: tl.tensor,
    row_of_pair_ptr: tl.tensor,
    pairs: int,
    ids_stride: int,
    first_expert: int,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    """Each expert counts the pairs that sort before its own, then numbers its own from there."""
    await_inputs()
    expert = tl.program_id(0) * BLOCK_E + tl.arange(0, BLOCK_E)[:, None]
    lane = tl.arange(0, BLOCK_P)[None, :]

    earlier = tl.full((BLOCK_E, BLOCK_P), 0, tl.int32)
    for first in range(0, pairs, BLOCK_P):
        ids = _load_ids(ids_ptr, first + lane, pairs, ids_stride, first_expert, TOP_K)
        earlier += ((ids >= 0) & (ids < expert)).to(tl.int32)
    next_row = tl.sum(earlier, 1, keep_dims=True)
    tl.store(bounds_ptr + expert, next_row, expert < EXPERTS)

    for first in range(0, pairs, BLOCK_P):
        pair = tl.broadcast_to(first + lane, (BLOCK_E, BLOCK_P))
        own = (_load_ids(ids_ptr, pair, pairs, ids_stride, first_expert, TOP_K) == expert) & (expert < EXPERTS)
        row = next_row + tl.cumsum(own.to(tl.int32), 1) - 1
        tl.store(token_of_row_ptr + row, pair // TOP_K, own)
        tl.store(row_of_pair_ptr + pair, row, own)
        next_row += tl.sum(own.to(tl.int32), 1, keep_dims=True)
    tl.store(bounds_ptr + expert + 1, next_row, expert == EXPERTS - 1)
