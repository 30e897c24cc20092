"""The `short_conv` operator is KDA's causal depthwise convolution (causal conv1d), followed by SiLU."""

from typing import Protocol

from torch import Tensor

from kimi_launch.kernels.common.spans import KdaSpans


class ShortConv(Protocol):
    """This operator convolves a step's prefill spans. A sequence's window is its convolution state."""

    def __call__(self, x: Tensor, weight: Tensor, window: Tensor, slots: Tensor, spans: KdaSpans) -> Tensor:
        """Convolves each span, going on from its sequence's last inputs.

        x:      [tokens, channels]; rows may be strided
        weight: FP32 [channels, taps]
        window: [slots, taps - 1, channels], oldest first. Updated for each span and each state snapshot.
                A span with no prefix starts from zeros, whatever its slot holds.
        slots:  int32 [spans]

        Returns [tokens, channels] in the dtype of `x`.
        """
