"""The router's choice: from logits to each token's experts and their weights."""

from typing import NamedTuple, Protocol

from torch import Tensor

from kimi_launch.kernels.moe.fused_moe import SortedPairs


class RoutingRule(NamedTuple):
    top_k: int
    renormalize: bool
    scaling: float


class Routing(NamedTuple):
    expert_ids: Tensor  # int32 [tokens, chosen], in no particular order
    weights: Tensor  # FP32 [tokens, chosen]
    order: SortedPairs | None = None


class Route(Protocol):
    def __call__(self, logits: Tensor, bias: Tensor, rule: RoutingRule, held: range | None = None) -> Routing:
        """Choose by `sigmoid(logits) + bias`, and weigh by the sigmoid alone.

        logits: FP32 [tokens, experts], contiguous; may be overwritten
        bias:   FP32 [experts]
        held:   the experts that `experts` is about to run on this routing. Their pairs may then come sorted, which
                spares it a launch.

        A row's ids are distinct and name experts, even where its logits are NaN.
        """
