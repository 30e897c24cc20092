"""Auxiliary hidden states are what a drafter reads of the target: some layers' outputs, projected and summed."""

from collections.abc import Mapping

from torch import Tensor

from kimi_launch.kernels.dense.linear import linear
from kimi_launch.workers.model.layers.attn_res import BlockInput, ResidualStream


class AuxHiddenStates:
    """This object collects the auxiliary hidden states of one forward pass, in `total`.

    Projecting each layer's output as it comes spares a buffer as wide as all of them. With `mixture` it reads the next
    block's input, and otherwise the running sum.
    """

    def __init__(self, projections: Mapping[int, Tensor], *, mixture: bool) -> None:
        self.total: Tensor | None = None
        self._projections = projections
        self._mixture = mixture

    def after_layer(self, layer: int, stream: ResidualStream, next_block: BlockInput) -> None:
        if layer in self._projections:
            projected = linear(stream.peek(next_block if self._mixture else None), self._projections[layer])
            self.total = projected if self.total is None else self.total.add_(projected)
