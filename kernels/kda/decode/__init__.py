"""The `kda_decode` operator is the fused recurrent form of KDA, with the causal conv1d update and the gated norm."""

from typing import Protocol

from torch import Tensor

from kimi_launch.kernels.kda.types import KdaInputs, KdaWeights


class KdaDecode(Protocol):
    """This operator computes one token of KDA for each sequence."""

    def __call__(
        self,
        inputs: KdaInputs,
        weights: KdaWeights,
        window: Tensor,
        state: Tensor,
        slots: Tensor,
        decay_up: Tensor | None = None,
    ) -> Tensor:
        """Advances the state of each sequence, which must have one already, by one token and in place.

        inputs:   one row a sequence; `qkv` has not been convolved
        window:   [slots, taps - 1, 3 * heads * dim]: the convolution's state, oldest first
        state:    FP32 [slots, heads, dim (keys), dim (values)]
        slots:    int32 [sequences]; only padding rows share a slot, and their results are never used
        decay_up: [heads * dim, dim], contiguous. With it, `inputs.decay` is [sequences, dim] and is multiplied by it

        Returns [sequences, heads * dim] in the inputs' dtype, normalised and gated.
        """
