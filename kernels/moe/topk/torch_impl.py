"""The torch version of top-k gating leaves the sorting to the experts."""

import torch
from torch import Tensor

from kimi_launch.kernels.moe.topk import Cast, Routing, RoutingRule


def route(
    logits: Tensor, bias: Tensor, rule: RoutingRule, held: range | None = None, cast: Cast | None = None
) -> Routing:
    if cast:
        cast.target.copy_(cast.source)
    scores = logits.sigmoid_()
    ids = (scores + bias).topk(rule.top_k, sorted=False).indices
    weights = scores.gather(1, ids)
    if rule.renormalize:
        weights /= weights.sum(dim=1, keepdim=True).clamp_(min=torch.finfo(torch.float32).tiny)
    if rule.scaling != 1.0:
        weights *= rule.scaling
    return Routing(ids.int(), weights)
