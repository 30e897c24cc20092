"""A forward batch is one step's input to the model: a flat run of tokens, with decodes first and then prefill spans.

The decodes begin with the runs that verify drafts. In a prefill graph only the device knows where they end.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from kimi_launch.kernels.common.runs import VerifyMetadata
from kimi_launch.kernels.common.spans import PaddedSpans, PrefillMetadata
from kimi_launch.workers.distributed.dcp import PageShares

LayerArrays = Mapping[int, tuple[Tensor, ...]]  # each layer's tensors in the KV cache, by the layer's index


@dataclass(frozen=True)
class KDAMetadata:
    """The KDA layers' attention metadata says which state slot each of the batch's sequences uses."""

    arrays: LayerArrays  # (convolution windows, states)
    decode_slots: Tensor  # int32: the slots of the plain decodes, which follow the verified runs
    prefill_slots: Tensor  # int32 [spans]
    runs: VerifyMetadata | None = None
    # Each layer's `Records`, from which accepted drafts are replayed.
    records: LayerArrays = field(default_factory=dict)
    # A prefill graph has these two in place of the batch's `spans`. Its spans may begin among the batch's `decodes`.
    padded_spans: PaddedSpans | None = None
    is_decode: Tensor | None = None  # bool [decodes, 1]


@dataclass(frozen=True)
class IndexerShare:
    """These are the tokens of a prefill for which this rank's indexer chooses. There may be none."""

    rows: slice  # of the batch
    spans: PrefillMetadata
    table: Tensor  # int32 [those spans, width]
    counts: Tensor  # int32: `Selection.counts` of all the prefill's tokens


@dataclass(frozen=True)
class MLAPrefillMetadata:
    """This metadata names the rows and the pages of one call of the MLA prefill kernel."""

    rows: slice  # the rows of the batch that it covers
    spans: PrefillMetadata
    table: Tensor  # int32 [spans, width]: the block table
    shares: PageShares | None = None  # under DCP: what to gather into the temporary pool that `table` refers to
    indexer_share: IndexerShare | None = None  # None: an indexer chooses for all of its tokens


@dataclass(frozen=True)
class MLAMetadata:
    """The MLA layers' attention metadata says where the batch's cached rows are, and where its new ones go.

    Under DCP a decode's table and length cover only the rows that this rank holds, which may be none, and a
    new row that belongs to another rank goes to the reserved page.
    """

    arrays: LayerArrays  # (pages,), and then any `IndexKeys`
    slot_mapping: Tensor  # int64 [tokens]: page * page size + offset
    decode_table: Tensor  # int32 [decodes, width]: the block table
    decode_seq_lens: Tensor  # int32 [decodes], the new token included
    prefills: Sequence[MLAPrefillMetadata]  # the batch's spans, in order
    runs: VerifyMetadata | None = None  # the first of the decodes
    decode_entries: Tensor | None = None  # for an indexer under DCP: each page's place in the sequence's whole table


@dataclass(frozen=True)
class MLAGraphBreak:
    """A prefill graph has this in place of `MLAMetadata`, since the launches of MLA's attention depend on the contexts.

    The graph stops for it in each layer, and the attention runs eagerly between buffers that all the layers share.
    """

    arrays: LayerArrays
    slot_mapping: Tensor
    query: Tensor  # [tokens, heads, nope + rope]
    gate: Tensor  # [tokens, heads * value]
    indexer_inputs: Tensor  # [tokens, query rank + the indexer's heads]; no columns without an indexer
    heads: Tensor  # [tokens, heads * value]; zeros in the rows of padding
    # It has a function called at this point of every replay, with that step's own metadata.
    run: Callable[[Callable[[MLAMetadata], None]], None]


@dataclass(frozen=True)
class ImageRows:
    """These multimodal embeddings, from the vision tower, replace the embeddings of the images' tokens."""

    rows: Tensor  # int64 [count]: the rows of the batch that they replace
    features: Tensor  # [count, hidden]


@dataclass(frozen=True, kw_only=True)
class ForwardBatch:
    """A forward batch holds one step's tokens, and the attention metadata of each kind of layer.

    That metadata may be None, as when memory is profiled before the KV cache exists. The layers then run their
    projections, touch no state, and attend to nothing.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor | None = None  # [tokens]; only a drafter has a use for them
    decodes: int = 0  # the rows before the prefills, with verified drafts and padding
    spans: PrefillMetadata | None = None
    kda: KDAMetadata | None = None
    mla: MLAMetadata | MLAGraphBreak | None = None
    images: ImageRows | None = None
    num_tokens_across_dp: tuple[int, ...] = ()  # with several replicas: the rows of each in this step

    @property
    def prefill_rows(self) -> slice:
        return slice(self.decodes, None)
