"""The `route` operator is the MoE router's top-k gating, by sigmoid scores with a correction bias."""

from typing import NamedTuple, Protocol

from torch import Tensor

from kimi_launch.kernels.moe.fused_moe import SortedPairs


class RoutingRule(NamedTuple):
    """The rule says how many experts a token takes, and how their weights are normalised and scaled."""

    top_k: int
    renormalize: bool
    scaling: float


class Routing(NamedTuple):
    """A routing gives each token's experts and their weights: vLLM's `topk_ids` and `topk_weights`."""

    expert_ids: Tensor  # int32 [tokens, top_k], in no particular order
    weights: Tensor  # FP32 [tokens, top_k]
    order: SortedPairs | None = None


class Cast(NamedTuple):
    """A cast copies the experts' input out of the FP32 sum that also holds the logits, which spares it a launch."""

    source: Tensor  # FP32 [tokens, width]; rows may be strided
    target: Tensor  # [tokens, width], contiguous


class Route(Protocol):
    """This operator turns the router's logits into each token's experts and their weights."""

    def __call__(
        self, logits: Tensor, bias: Tensor, rule: RoutingRule, held: range | None = None, cast: Cast | None = None
    ) -> Routing:
        """Chooses by `sigmoid(logits) + bias`, and weighs by the sigmoid alone.

        logits: FP32 [tokens, experts]; rows may be strided, and may be overwritten
        bias:   FP32 [experts]
        held:   the experts that `experts` is about to run on this routing. Their pairs may then come sorted, which
                spares it a launch.

        A row's ids are distinct and name experts, even where its logits are NaN.
        """
