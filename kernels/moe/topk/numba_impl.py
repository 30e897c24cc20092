"""The Numba version of top-k gating keeps each token's best experts so far, and leaves the sorting to the experts."""

import math

import torch
from torch import Tensor

from kimi_launch.kernels.common.jit.language import Pointer, load, row, scratch, sigmoid, store
from kimi_launch.kernels.common.jit.launch import Kernel
from kimi_launch.kernels.common.jit.target import LANES
from kimi_launch.kernels.moe.topk import Cast, Routing, RoutingRule

_TINY = torch.finfo(torch.float32).tiny


def route(
    logits: Tensor, bias: Tensor, rule: RoutingRule, held: range | None = None, cast: Cast | None = None
) -> Routing:
    if cast:
        cast.target.copy_(cast.source)
    tokens, experts = logits.shape
    ids, weights = logits.new_empty(tokens, rule.top_k, dtype=torch.int32), logits.new_empty(tokens, rule.top_k)
    _route(tokens, logits, bias, ids, weights, experts, rule.top_k, rule.renormalize, float(rule.scaling))
    return Routing(ids, weights)


@Kernel
def _route(
    token: int,
    logits: Pointer,
    bias: Pointer,
    all_ids: Pointer,
    all_weights: Pointer,
    experts: int,
    top_k: int,
    renormalize: int,
    scaling: float,
) -> None:
    scores, best, ids, weights = scratch(1, experts), scratch(1, top_k), row(all_ids, token), row(all_weights, token)
    for at in range(0, experts, LANES):
        store(scores + at, sigmoid(load(row(logits, token) + at, experts - at)), LANES)
    for expert in range(experts):
        key, place = scores[expert] + bias[expert], min(expert, top_k - 1)
        if math.isnan(key):  # It wins, as in torch, so that the fault shows.
            key = math.inf
        if expert < top_k or key > best[place]:
            while place > 0 and key > best[place - 1]:
                best[place], ids[place] = best[place - 1], ids[place - 1]
                place -= 1
            best[place], ids[place] = key, expert
    weight_sum = 0.0
    for place in range(top_k):
        weight_sum += scores[ids[place]]
    for place in range(top_k):
        weights[place] = scores[ids[place]] * (scaling / max(weight_sum, _TINY) if renormalize else scaling)
