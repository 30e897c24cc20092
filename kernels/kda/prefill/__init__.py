"""The chunked delta rule over prefill spans, from convolved inputs to the gated norm."""

from typing import Protocol

from torch import Tensor

from kimi_launch.kernels.common.spans import PrefillMetadata
from kimi_launch.kernels.kda.types import KdaInputs, KdaWeights


class KdaPrefill(Protocol):
    def __call__(
        self, inputs: KdaInputs, weights: KdaWeights, state: Tensor, slots: Tensor, spans: PrefillMetadata
    ) -> Tensor:
        """Advance each sequence's state over its span.

        inputs: `qkv` has been through the short convolution
        state:  FP32 [slots, heads, dim (keys), dim (values)]. Updated for each span and each checkpoint.
                A span with no past starts from zeros, whatever its slot holds.
        slots:  int32 [spans]

        Returns [tokens, heads * dim] in the inputs' dtype, normalised and gated.
        """
