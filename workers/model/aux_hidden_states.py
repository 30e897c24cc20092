"""Auxiliary hidden states are what a drafter reads of the target: some layers' outputs, projected and summed."""

from torch import Tensor

from kimi_launch.kernels.dense.linear import linear
from kimi_launch.workers.model.layers.attn_res import BlockInput, ResidualStream
from kimi_launch.workers.model.weights import Weights
from kimi_launch.workers.spec.stage import Stage
from kimi_launch.workers.spec.weights.drafter import TAP_PROJECTION


class Taps:
    """These are the matrices by which a stage projects the outputs of its tapped layers.

    Projecting each as it comes spares a buffer as wide as all of them, and only their sum crosses to the next stage.
    """

    def __init__(self, stage: Stage, drafter_weights: Weights | None = None) -> None:
        self._projections: dict[int, Tensor] = {}
        self._mixture = stage.drafter is not None and stage.drafter.taps == "mixture"
        if stage.drafter and stage.taps and drafter_weights:
            tapped = stage.drafter.target_layer_ids
            by_layer = dict(zip(tapped, drafter_weights[TAP_PROJECTION].chunk(len(tapped), 1), strict=True))
            self._projections = {layer: by_layer[layer] for layer in stage.taps}

    def add(self, total: Tensor | None, layer: int, stream: ResidualStream, next_block: BlockInput) -> Tensor | None:
        """Adds a tapped layer's output to `total`. That is the running sum or, as a mixture, the next block's input."""
        if layer not in self._projections:
            return total
        projected = linear(stream.peek(next_block if self._mixture else None), self._projections[layer])
        return projected if total is None else total.add_(projected)
