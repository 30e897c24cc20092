"""KDA's causal depthwise convolution, followed by SiLU, over prefill spans."""

from typing import Protocol

from torch import Tensor

from kimi_launch.kernels.common.spans import PrefillMetadata


class ShortConv(Protocol):
    def __call__(self, x: Tensor, weight: Tensor, window: Tensor, slots: Tensor, spans: PrefillMetadata) -> Tensor:
        """Convolve each span, going on from its sequence's last inputs.

        x:      [tokens, channels]; rows may be strided
        weight: FP32 [channels, taps]
        window: [slots, taps - 1, channels], oldest first. Updated for each span and each checkpoint.
                A span with no past starts from zeros, whatever its slot holds.
        slots:  int32 [spans]

        Returns [tokens, channels] in the dtype of `x`.
        """
