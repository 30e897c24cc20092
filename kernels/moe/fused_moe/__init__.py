"""The `experts` operator is the fused MoE kernel: two grouped GEMMs with the activation between them."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.kernels.registry.expert_kernels import ExpertsFormat


@dataclass(frozen=True)
class ExpertMatrices:
    """These tensors hold one [out, in] matrix for each of the rank's experts.

    plain: `values` is [experts, out, in] in the activations' dtype.
    mxfp4: `values` is uint8 [experts, out, in / 2], low nibble first. `scales` is uint8 [experts, out, in / 32], and a
           run of 32 inputs is multiplied by 2^(scale - 127).
    nvfp4: `values` is the same, and `scales` is e4m3 [experts, out, in / 16]. A product is multiplied by its matrix's
           global scale, of which gate and up have one each.
    """

    values: Tensor
    scales: Tensor | None = None
    format: ExpertsFormat = "plain"
    global_scales: Tensor | None = None  # FP32 [experts, 2] for gate and up, and [experts, 1] for down


class SortedPairs(NamedTuple):
    """These tables sort the rank's (token, choice) pairs by expert, as vLLM's `moe_align_block_size` does.

    Each pair has a row, and an expert's rows are consecutive and in the order of their tokens. All are int32.
    """

    bounds: Tensor  # [experts + 1]: each expert's first row
    token_of_row: Tensor  # [pairs]; unset past the last expert's rows
    row_of_pair: Tensor  # [pairs]; unset for other ranks' pairs

    @classmethod
    def empty(cls, expert_ids: Tensor, experts: int) -> "SortedPairs":
        return cls(*(expert_ids.new_empty(size) for size in (experts + 1, expert_ids.numel(), expert_ids.numel())))


class GroupedExperts(Protocol):
    """This operator runs the routed experts that one rank holds."""

    def __call__(
        self,
        x: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        gate_up: ExpertMatrices,
        down: ExpertMatrices,
        activation: Activation,
        *,
        first: int = 0,
        num_experts: int | None = None,
        order: SortedPairs | None = None,
        out: Tensor | None = None,
        fp8_activations: bool = False,
    ) -> Tensor:
        """Sums each token's chosen experts, by weight. Nothing is read back from a GPU.

        x:           [tokens, hidden]
        expert_ids:  int32 [tokens, top_k]. This rank's experts are numbered from `first`, and a token has each at
                     most once. Other ids add nothing
        weights:     FP32 [tokens, top_k]
        gate_up:     2 * width by hidden: all gate rows, then all up rows
        down:        hidden by width
        num_experts: on all ranks, if there are others. It says what share of the choices to expect here
        order:       what `route` may have made of these ids, for this rank's experts

        With `fp8_activations`, which needs MXFP4 matrices, the inputs of both products are rounded to MXFP8. The
        activations are rounded straight from FP32.

        Returns [tokens, hidden] in the dtype of `x`: `out`, or else a contiguous tensor. The rows of `x`,
        `expert_ids`, `weights` and `out` may be strided.
        """
