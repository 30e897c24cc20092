"""One step's input to the model: a flat run of tokens, decodes first and then prefill spans."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from kimi_launch.kernels.spans import Spans

LayerArrays = Mapping[int, tuple[Tensor, ...]]  # a pool's arrays, by layer


@dataclass(frozen=True)
class StateAccess:
    """Where the batch's KDA states are."""

    arrays: LayerArrays  # (convolution windows, states)
    decode_slots: Tensor  # int32 [decodes]
    prefill_slots: Tensor  # int32 [spans]


@dataclass(frozen=True)
class PageAccess:
    """Where the batch's MLA rows are."""

    arrays: LayerArrays  # (pages,)
    new_rows: Tensor  # int64 [tokens]: page * page size + offset
    decode_table: Tensor  # int32 [decodes, width]
    decode_lengths: Tensor  # int32 [decodes], the new token included
    prefill_table: Tensor  # int32 [spans, width]


@dataclass(frozen=True, kw_only=True)
class Batch:
    """A cache group's metadata may be None, as when memory is profiled before the pools exist. Its layers
    then run their projections, touch no state, and attend to nothing.
    """

    token_ids: Tensor  # [tokens]
    decodes: int = 0
    spans: Spans | None = None
    states: StateAccess | None = None
    pages: PageAccess | None = None
    rank_tokens: tuple[int, ...] = ()  # under DEP: every rank's tokens in this step

    @property
    def decode_rows(self) -> slice:
        return slice(self.decodes)

    @property
    def prefill_rows(self) -> slice:
        return slice(self.decodes, None)
