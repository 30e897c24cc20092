"""In Triton's top-k gating, programs take a token each, and the last one to finish sorts the rank's pairs.

The only atomic counts finished programs. Whichever is last, the result is the same.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.triton_common import cdiv, padded, widened
from kimi_launch.kernels.moe.fused_moe import SortedPairs
from kimi_launch.kernels.moe.topk import Routing, RoutingRule
from kimi_launch.kernels.registry.support import MAX_SORTED_CELLS

MIN_TILE = 1024  # logits; short rows share a program
SORT_TILE = 1024  # (token, held expert) cells
TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


def route(logits: Tensor, bias: Tensor, rule: RoutingRule, held: range | None = None) -> Routing:
    tokens, experts = logits.shape
    ids, weights = logits.new_empty(tokens, rule.top_k, dtype=torch.int32), logits.new_empty(tokens, rule.top_k)
    if tokens == 0:
        return Routing(ids, weights)
    held = held or range(0)
    block_e, block_held = padded(experts), padded(len(held))
    block_t = max(1, widened(MIN_TILE) // block_e)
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
        tokens,
        held.start,
        float(rule.scaling),
        EXPERTS=experts,
        TOP_K=rule.top_k,
        RENORMALIZE=rule.renormalize,
        HELD=len(held) if order else 0,
        BLOCK_T=block_t,
        BLOCK_E=block_e,
        SORT_T=max(1, widened(SORT_TILE) // block_held) if order else 0,
        SORT_E=block_held if order else 0,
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
    tokens: int,
    first_held: int,
    scaling: float,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    HELD: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_E: tl.constexpr,
    SORT_T: tl.constexpr,
    SORT_E: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    expert = tl.arange(0, BLOCK_E)[None, :]
    is_token, is_expert = token < tokens, expert < EXPERTS

    scores = tl.sigmoid(tl.load(logits_ptr + token * EXPERTS + expert, is_token & is_expert, 0.0))
    keys = scores + tl.load(bias_ptr + expert, is_expert, 0.0)
    # NaN ranks last, but above the lanes that are no expert or already taken.
    keys = tl.where(is_expert, tl.where(keys > LOWEST, keys, LOWEST), float("-inf"))
    choice = tl.full((BLOCK_T, BLOCK_E), -1, tl.int32)
    for place in range(TOP_K):
        is_best = expert == tl.argmax(keys, 1)[:, None]
        choice = tl.where(is_best, place, choice)
        keys = tl.where(is_best, float("-inf"), keys)

    weights = tl.where(choice >= 0, scores, 0.0)
    if RENORMALIZE:
        weights /= tl.maximum(tl.sum(weights, 1, keep_dims=True), TINY)
    pair, is_pair = token * TOP_K + choice, is_token & (choice >= 0)
    tl.store(ids_ptr + pair, expert, is_pair)
    tl.store(weights_ptr + pair, weights * scaling, is_pair)

    if choices_ptr is not None:
        own = expert - first_held
        tl.store(choices_ptr + token * HELD + own, choice, is_token & (own >= 0) & (own < HELD))
        tl.debug_barrier()  # one thread counts for the program, and must publish every thread's stores
        if tl.atomic_add(finished_ptr, 1, sem="acq_rel", scope="gpu") == tl.num_programs(0) - 1:
            tl.store(finished_ptr, 0)
            _sort_choices(
                choices_ptr, bounds_ptr, token_of_row_ptr, row_of_pair_ptr, tokens, TOP_K, HELD, SORT_T, SORT_E
            )
