"""In Triton's top-k gating, programs take a token each, and the last one to finish sorts the rank's pairs.

An expert's place is the number that rank above it, so no choice waits for the one before. Only the best groups of
experts can hold the best experts, which keeps those comparisons few.

The only atomic counts finished programs. Whichever is last, the result is the same.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.triton_common import await_inputs, cdiv, padded, widened
from kimi_launch.kernels.moe.fused_moe import SortedPairs
from kimi_launch.kernels.moe.topk import Cast, Routing, RoutingRule
from kimi_launch.kernels.registry.support import MAX_SORTED_CELLS

MAX_GROUPS = 128
MIN_TILE = 4096  # comparisons; short rows share a program
SORT_TILE = 1024  # (token, held expert) cells
TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


def route(
    logits: Tensor, bias: Tensor, rule: RoutingRule, held: range | None = None, cast: Cast | None = None
) -> Routing:
    tokens, experts = logits.shape
    ids, weights = logits.new_empty(tokens, rule.top_k, dtype=torch.int32), logits.new_empty(tokens, rule.top_k)
    if tokens == 0:
        return Routing(ids, weights)
    held = held or range(0)
    block_e, block_held = padded(experts), padded(len(held))
    groups = min(block_e, max(MAX_GROUPS, padded(rule.top_k)))
    block_t = max(1, widened(MIN_TILE) // groups**2)
    cast_width = cast.target.shape[1] if cast else 0
    order = choices = finished = None
    if held and tokens * block_held <= MAX_SORTED_CELLS:
        order = SortedPairs.empty(ids, len(held))
        choices, finished = ids.new_empty(tokens, len(held)), _finished_programs(logits.device)
    _route_kernel[(cdiv(tokens, block_t),)](
        logits,
        bias,
        ids,
        weights,
        choices,
        finished,
        *(order or (None, None, None)),
        *(cast or (None, None)),
        tokens,
        logits.stride(0),
        cast.source.stride(0) if cast else 0,
        held.start,
        float(rule.scaling),
        EXPERTS=experts,
        TOP_K=rule.top_k,
        RENORMALIZE=rule.renormalize,
        HELD=len(held) if order else 0,
        BLOCK_T=block_t,
        GROUPS=groups,
        GROUP_SIZE=block_e // groups,
        BLOCK_K=padded(rule.top_k, 1),
        CAST_WIDTH=cast_width,
        BLOCK_CAST=padded(cast_width),
        SORT_T=max(1, widened(SORT_TILE) // block_held) if order else 0,
        SORT_E=block_held if order else 0,
        num_warps=8,
        launch_pdl=True,
    )
    return Routing(ids, weights, order)


@cache
def _finished_programs(device: torch.device) -> Tensor:
    """Returns the counter of finished programs.

    Each launch leaves it at zero, so that none needs a memset. Launches on two streams must not overlap.
    """
    return torch.zeros(1, dtype=torch.int32, device=device)


@triton.jit
def _load_choices(
    choices_ptr: tl.tensor, token: tl.tensor, expert: tl.tensor, tokens: int, HELD: tl.constexpr
) -> tl.tensor:
    """Loads them from L2, since other multiprocessors wrote them."""
    return tl.load(choices_ptr + token * HELD + expert, (token < tokens) & (expert < HELD), -1, cache_modifier=".cg")


@triton.jit
def _sort_choices(
    choices_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    token_of_row_ptr: tl.tensor,
    row_of_pair_ptr: tl.tensor,
    tokens: int,
    TOP_K: tl.constexpr,
    HELD: tl.constexpr,
    SORT_T: tl.constexpr,
    SORT_E: tl.constexpr,
) -> None:
    """`choices` is [tokens, held]: which of a token's choices an expert is, or -1."""
    lane, expert = tl.arange(0, SORT_T)[:, None], tl.arange(0, SORT_E)[None, :]
    taken = tl.full((SORT_T, SORT_E), 0, tl.int32)
    for first in range(0, tokens, SORT_T):
        taken += (_load_choices(choices_ptr, first + lane, expert, tokens, HELD) >= 0).to(tl.int32)
    counts = tl.sum(taken, 0, keep_dims=True)
    ends = tl.cumsum(counts, 1)
    tl.store(bounds_ptr, 0)
    tl.store(bounds_ptr + 1 + expert, ends, expert < HELD)

    next_row = ends - counts
    for first in range(0, tokens, SORT_T):
        token = first + lane
        choice = _load_choices(choices_ptr, token, expert, tokens, HELD)
        own = choice >= 0
        row = next_row + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(token_of_row_ptr + row, token, own)
        tl.store(row_of_pair_ptr + token * TOP_K + choice, row, own)
        next_row += tl.sum(own.to(tl.int32), 0, keep_dims=True)


@triton.jit
def _load_scores(
    row_ptrs: tl.tensor, bias_ptr: tl.tensor, expert: tl.tensor, EXPERTS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns the experts' scores, and the keys by which they rank. NaN is last, but above lanes that are no expert."""
    is_expert = expert < EXPERTS
    scores = tl.sigmoid(tl.load(row_ptrs + expert, is_expert, 0.0))
    keys = scores + tl.load(bias_ptr + expert, is_expert, 0.0)
    return scores, tl.where(is_expert, tl.where(keys > LOWEST, keys, LOWEST), float("-inf"))


@triton.jit
def _places(keys: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Returns each key's place in its row, from 0 for the greatest. The lower id wins a tie."""
    own, other = keys[:, None, :], keys[:, :, None]
    is_above = (other > own) | ((other == own) & (ids[:, :, None] < ids[:, None, :]))
    return tl.sum(is_above.to(tl.int32), 1)


@triton.jit
def _contenders(
    row_ptrs: tl.tensor,
    bias_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Returns the experts of each token's `BLOCK_K` best groups."""
    group, member = tl.arange(0, GROUPS)[None, :], tl.arange(0, GROUP_SIZE)[None, None, :]
    _, keys = _load_scores(row_ptrs[:, :, None], bias_ptr, group[:, :, None] * GROUP_SIZE + member, EXPERTS)
    has_place = _places(tl.max(keys, 2), group)[:, None, :] == tl.arange(0, BLOCK_K)[None, :, None]
    best = tl.sum(tl.where(has_place, group[:, None, :], 0), 2)
    return tl.reshape(best[:, :, None] * GROUP_SIZE + member, (row_ptrs.shape[0], BLOCK_K * GROUP_SIZE))


@triton.jit(do_not_specialize=["tokens", "first_held"])
def _route_kernel(
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    choices_ptr: tl.tensor,
    finished_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    token_of_row_ptr: tl.tensor,
    row_of_pair_ptr: tl.tensor,
    source_ptr: tl.tensor | None,
    target_ptr: tl.tensor | None,
    tokens: int,
    logits_stride: int,
    source_stride: int,
    first_held: int,
    scaling: float,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    HELD: tl.constexpr,
    BLOCK_T: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CAST_WIDTH: tl.constexpr,
    BLOCK_CAST: tl.constexpr,
    SORT_T: tl.constexpr,
    SORT_E: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    is_token, row_ptrs = token < tokens, logits_ptr + tl.minimum(token, tokens - 1) * logits_stride
    await_inputs()
    if target_ptr is not None:
        column = tl.arange(0, BLOCK_CAST)[None, :]
        in_row = is_token & (column < CAST_WIDTH)
        values = tl.load(source_ptr + token * source_stride + column, in_row, 0.0)
        tl.store(target_ptr + token * CAST_WIDTH + column, values, in_row)
    if choices_ptr is not None:
        held = tl.arange(0, SORT_E)[None, :]
        tl.store(choices_ptr + token * HELD + held, -1, is_token & (held < HELD))

    if GROUP_SIZE == 1:
        expert = tl.broadcast_to(tl.arange(0, GROUPS)[None, :], (BLOCK_T, GROUPS))
    else:
        expert = _contenders(row_ptrs, bias_ptr, EXPERTS, GROUPS, GROUP_SIZE, BLOCK_K)
    scores, keys = _load_scores(row_ptrs, bias_ptr, expert, EXPERTS)
    choice = _places(keys, expert)

    weights = tl.where(choice < TOP_K, scores, 0.0)
    if RENORMALIZE:
        weights /= tl.maximum(tl.sum(weights, 1, keep_dims=True), TINY)
    pair, is_pair = token * TOP_K + choice, is_token & (choice < TOP_K)
    tl.store(ids_ptr + pair, expert, is_pair)
    tl.store(weights_ptr + pair, weights * scaling, is_pair)

    if choices_ptr is not None:
        own = expert - first_held
        tl.debug_barrier()  # Other threads have marked these experts as not chosen.
        tl.store(choices_ptr + token * HELD + own, choice, is_pair & (own >= 0) & (own < HELD))
        tl.debug_barrier()  # one thread counts for the program, and must publish every thread's stores
        if tl.atomic_add(finished_ptr, 1, sem="acq_rel", scope="gpu") == tl.num_programs(0) - 1:
            tl.store(finished_ptr, 0)
            _sort_choices(
                choices_ptr, bounds_ptr, token_of_row_ptr, row_of_pair_ptr, tokens, TOP_K, HELD, SORT_T, SORT_E
            )
