"""The Triton version of the merge is one launch: a radix select over all candidates, and a compaction of our own."""

import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.triton_common import await_inputs, cdiv, padded, widened
from kimi_launch.kernels.dsa.triton_top_k import NO_CANDIDATE, WARPS, compact, radix_select
from kimi_launch.kernels.dsa.types import Selection


def indexer_merge(packed: Tensor, owner: int, rows: Tensor) -> Selection:
    (owners, tokens, top_k), block_t = packed.shape, widened(1)
    selection = Selection(rows.new_empty(tokens, top_k), rows.new_empty(tokens))
    _merge_kernel[(cdiv(tokens, block_t),)](
        packed,
        rows,
        *selection,
        tokens,
        owner,
        OWNERS=owners,
        TOP_K=top_k,
        BLOCK_T=block_t,
        BLOCK_N=min(padded(owners * top_k), 2048),
        BLOCK_K=min(padded(top_k), 2048),
        num_warps=WARPS,
        launch_pdl=True,
    )
    return selection


@triton.jit
def _unsigned(ptrs: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return (tl.load(ptrs, mask, NO_CANDIDATE) ^ NO_CANDIDATE).to(tl.uint64, bitcast=True)


@triton.jit
def _load_all(source: tl.tuple, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    packed_ptrs, owner_stride, top_k, count = source
    return _unsigned(packed_ptrs + index // top_k * owner_stride + index % top_k, index < count), index


@triton.jit
def _load_own(source: tl.tuple, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    packed_ptrs, rows_ptrs, count = source
    return _unsigned(packed_ptrs + index, index < count), tl.load(rows_ptrs + index, index < count, 0)


@triton.jit(do_not_specialize=["tokens", "owner"])
def _merge_kernel(
    packed_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    out_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    tokens: tl.tensor,
    owner: int,
    OWNERS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """No two candidates are equal, so every one in the select's last range is wanted, whichever rank has it."""
    await_inputs()
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    is_token, top_k = token < tokens, tl.full((), TOP_K, tl.int32)
    first, owner_stride, each = token * TOP_K, tokens.to(tl.int64) * TOP_K, tl.where(is_token, TOP_K, 0)
    everyone = packed_ptr + first, owner_stride, top_k, OWNERS * each
    bounds = radix_select(_load_all, everyone, OWNERS * top_k, tl.uint64, TOP_K, BLOCK_T, BLOCK_N)
    own = packed_ptr + owner * owner_stride + first, rows_ptr + first, each
    counts = compact(_load_own, own, top_k, bounds, out_ptr + first, BLOCK_K)
    tl.store(counts_ptr + token, counts, is_token)
    for first_place in range(0, TOP_K, BLOCK_K):
        place = first_place + tl.arange(0, BLOCK_K)[None, :]
        tl.store(out_ptr + first + place, 0, (counts <= place) & (place < each))
