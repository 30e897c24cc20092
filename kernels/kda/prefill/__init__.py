"""The `kda_prefill` operator is the chunked gated delta rule, like flash-linear-attention's `chunk_kda`."""

from typing import Protocol

from torch import Tensor

from kimi_launch.kernels.common.spans import KdaSpans
from kimi_launch.kernels.kda.types import KdaInputs, KdaWeights


class KdaPrefill(Protocol):
    """This operator computes KDA over a step's prefill spans, from convolved inputs to the gated norm."""

    def __call__(self, inputs: KdaInputs, weights: KdaWeights, state: Tensor, slots: Tensor, spans: KdaSpans) -> Tensor:
        """Advances each sequence's state over its span.

        inputs: `qkv` has been through the short convolution
        state:  FP32 [slots, heads, dim (keys), dim (values)]. Updated for each span and each state snapshot.
                A span with no prefix starts from zeros, whatever its slot holds.
        slots:  int32 [spans]

        Returns [tokens, heads * dim] in the inputs' dtype, normalised and gated.
        """
