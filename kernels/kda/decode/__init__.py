"""One token of KDA for each sequence, fused from the convolution to the gated norm."""

from typing import Protocol

from torch import Tensor

from kimi_launch.kernels.kda.types import KdaInputs, KdaWeights


class KdaDecode(Protocol):
    def __call__(self, inputs: KdaInputs, weights: KdaWeights, window: Tensor, state: Tensor, slots: Tensor) -> Tensor:
        """Advance sequences that have a past by one token, in place.

        inputs: one row a sequence; `qkv` has not been convolved
        window: [slots, taps - 1, 3 * heads * dim], oldest first
        state:  FP32 [slots, heads, dim (keys), dim (values)]
        slots:  int32 [sequences]; only padding rows share a slot, and their results are never used

        Returns [sequences, heads * dim] in the inputs' dtype, normalised and gated.
        """
