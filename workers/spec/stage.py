"""A pipeline stage is a run of the model's layers, with all that belongs to them."""

from dataclasses import dataclass

from kimi_launch.workers.spec.drafter_config import DrafterConfig
from kimi_launch.workers.spec.model_config import ModelConfig


@dataclass(frozen=True)
class Stage:
    """A stage says what its ranks hold and run. Without pipeline parallelism, one stage has all the layers.

    The first stage embeds tokens and images. The last has the final norm and the LM head, and samples and drafts.
    """

    model: ModelConfig
    layers: range
    drafter: DrafterConfig | None = None

    @classmethod
    def whole(cls, model: ModelConfig) -> "Stage":
        return cls(model, range(len(model.layer_types)))

    @property
    def is_first(self) -> bool:
        return self.layers.start == 0

    @property
    def is_last(self) -> bool:
        return self.layers.stop == len(self.model.layer_types)

    @property
    def has_embedding(self) -> bool:
        """Tells whether the stage holds the embedding, which a drafter borrows."""
        return self.is_first or (self.is_last and self.drafter is not None)

    @property
    def layer_types(self) -> tuple[str, ...]:
        return self.model.layer_types[self.layers.start : self.layers.stop]

    @property
    def taps(self) -> tuple[int, ...]:
        """Returns the layers whose outputs this stage projects for the drafter.

        A tap may need the next layer's weights, so it belongs to the stage that holds those.
        """
        last = len(self.model.layer_types) - 1
        tapped = self.drafter.target_layer_ids if self.drafter else ()
        return tuple(layer for layer in tapped if min(layer + 1, last) in self.layers)

    @property
    def receives_taps(self) -> bool:
        return self._has_taps_before(self.layers.start)

    @property
    def num_vectors_received(self) -> int:
        """Returns how many vectors of the hidden size come from the stage before, for each token."""
        return 0 if self.is_first else self._num_vectors_before(self.layers.start)

    @property
    def num_vectors_sent(self) -> int:
        return 0 if self.is_last else self._num_vectors_before(self.layers.stop)

    @property
    def num_vectors_held(self) -> int:
        """Returns the vectors in the residual stream's buffer: those that arrive, and its own block residuals."""
        return self.num_vectors_received + self.num_block_residuals - self.num_block_residuals_received

    @property
    def num_block_residuals(self) -> int:
        """Returns how many there are after the stage's last layer."""
        return self.model.first_layers(self.layers.stop).num_block_residuals

    @property
    def num_block_residuals_received(self) -> int:
        return self.model.first_layers(self.layers.start).num_block_residuals

    def _has_taps_before(self, layer: int) -> bool:
        return self.drafter is not None and min(self.drafter.target_layer_ids) + 1 < layer

    def _num_vectors_before(self, layer: int) -> int:
        """The sum of the taps, the running sum and the block residuals cross a boundary."""
        return self._has_taps_before(layer) + 1 + self.model.first_layers(layer).num_block_residuals
