"""One step's input to the model: a flat run of tokens, decodes first and then prefill spans.

The decodes begin with the runs that verify drafts. To MLA each token of those is a decode like any other.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from kimi_launch.kernels.common.runs import VerifyMetadata
from kimi_launch.kernels.common.spans import PrefillMetadata
from kimi_launch.workers.distributed.dcp import PageShares

LayerArrays = Mapping[int, tuple[Tensor, ...]]  # a pool's arrays, by layer


@dataclass(frozen=True)
class KDAMetadata:
    """Where the batch's KDA states are."""

    arrays: LayerArrays  # (convolution windows, states)
    decode_slots: Tensor  # int32: of the decodes that follow the runs
    prefill_slots: Tensor  # int32 [spans]
    runs: VerifyMetadata | None = None
    records: LayerArrays = field(default_factory=dict)  # as `Records`


@dataclass(frozen=True)
class MLAPrefillMetadata:
    """The pages that one call of the prefill kernel attends to."""

    rows: slice  # of the batch
    spans: PrefillMetadata
    table: Tensor  # int32 [spans, width]
    shares: PageShares | None = None  # under DCP: what to gather into the temporary pool that `table` refers to


@dataclass(frozen=True)
class MLAMetadata:
    """Where the batch's MLA rows are.

    Under DCP a decode's table and length cover only the rows that this rank holds, which may be none, and a
    new row that belongs to another rank goes to the reserved page.
    """

    arrays: LayerArrays  # (pages,)
    slot_mapping: Tensor  # int64 [tokens]: page * page size + offset
    decode_table: Tensor  # int32 [decodes, width]
    decode_seq_lens: Tensor  # int32 [decodes], the new token included
    prefills: Sequence[MLAPrefillMetadata]  # the batch's spans, in order


@dataclass(frozen=True)
class ImageRows:
    """The projector's vectors, in place of the embeddings of images' tokens."""

    rows: Tensor  # int64 [count], of the batch
    features: Tensor  # [count, hidden]


@dataclass(frozen=True, kw_only=True)
class ForwardBatch:
    """A cache group's metadata may be None, as when memory is profiled before the pools exist. Its layers
    then run their projections, touch no state, and attend to nothing.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor | None = None  # [tokens]; only a drafter has a use for them
    decodes: int = 0
    spans: PrefillMetadata | None = None
    kda: KDAMetadata | None = None
    mla: MLAMetadata | None = None
    images: ImageRows | None = None
    num_tokens_across_dp: tuple[int, ...] = ()  # under DEP: every rank's tokens in this step

    @property
    def decode_rows(self) -> slice:
        return slice(self.decodes)

    @property
    def prefill_rows(self) -> slice:
        return slice(self.decodes, None)
