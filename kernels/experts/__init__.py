"""The routed experts that one rank holds: two grouped GEMMs with the activation between them."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from kimi_launch.kernels.activation import Activation


@dataclass(frozen=True)
class ExpertMatrices:
    """One [out, in] matrix for each expert.

    Without `scales`, `values` is [experts, out, in] in the activations' dtype. With them it is MXFP4:
    uint8 [experts, out, in / 2], low nibble first, and a run of 32 inputs is multiplied by 2^(scale - 127).
    """

    values: Tensor
    scales: Tensor | None = None  # uint8 [experts, out, in / 32]


class GroupedExperts(Protocol):
    def __call__(
        self,
        x: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        gate_up: ExpertMatrices,
        down: ExpertMatrices,
        activation: Activation,
    ) -> Tensor:
        """Sum each token's chosen experts, by weight. Nothing is read back from a GPU.

        x:          [tokens, hidden]; rows may be strided
        expert_ids: int32 [tokens, chosen], counted from this rank's first expert. An id below 0 or past
                    the last expert belongs to another rank and adds nothing.
        weights:    FP32 [tokens, chosen]
        gate_up:    2 * width by hidden: all gate rows, then all up rows
        down:       hidden by width

        Returns [tokens, hidden] in the dtype of `x`.
        """
