"""Auxiliary hidden states are what a drafter reads of the target: some layers' outputs, projected and summed."""

from torch import Tensor

from kimi_launch.kernels.dense.linear import linear
from kimi_launch.workers.distributed.communicator import LayerCommunicator
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.layers.attn_res import BlockInput, ResidualStream
from kimi_launch.workers.model.weights import Weights
from kimi_launch.workers.spec.weights.drafter import TAP_PROJECTION


class Taps:
    """These are the matrices by which a stage projects the outputs of its tapped layers.

    Projecting each as it comes spares a buffer as wide as all of them, and only their sum crosses to the next stage.
    """

    def __init__(self, ctx: ModelContext, drafter_weights: Weights | None = None) -> None:
        stage, self._ctx = ctx.settings.stage, ctx
        self._columns: dict[int, range] = {}  # of the matrix, by layer
        self._mixture = stage.drafter is not None and stage.drafter.taps == "mixture"
        if stage.drafter and stage.taps and drafter_weights:
            self._matrix, width = drafter_weights[TAP_PROJECTION], stage.drafter.target_hidden_size
            places = {layer: stage.drafter.target_layer_ids.index(layer) for layer in stage.taps}
            self._columns = {layer: range(at * width, (at + 1) * width) for layer, at in places.items()}

    def add(
        self, total: Tensor | None, layer: int, stream: ResidualStream, next_block: BlockInput, comm: LayerCommunicator
    ) -> Tensor | None:
        """Adds a tapped layer's output to `total`. That is the running sum or, as a mixture, the next block's input."""
        if (columns := self._columns.get(layer)) is None:
            return total
        tapped = stream.peek(next_block if self._mixture else None)
        inputs = comm.own_inputs(len(columns)) if self._is_sliced(comm) else range(len(columns))
        matrix = self._matrix.narrow(1, columns.start + inputs.start, len(inputs))
        projected = linear(tapped.narrow(1, inputs.start, len(inputs)), matrix)
        return projected if total is None else total.add_(projected)

    def whole(self, total: Tensor, comm: LayerCommunicator) -> Tensor:
        """Returns the finished sum for every row, in the last stage."""
        return comm.all_reduce(total) if self._is_sliced(comm) else comm.gather(total)

    def _is_sliced(self, comm: LayerCommunicator) -> bool:
        """Stages may differ in whether they split, so what crosses between them is never a partial sum."""
        return self._ctx.settings.parallel_config.pp_size == 1 and self._ctx.splits_projections(comm.num_rows)
