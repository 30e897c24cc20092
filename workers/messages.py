"""The controller and a replica's first rank exchange these messages."""

import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, Self, SupportsIndex, overload

FinishReason = Literal["stop", "length", "error"]
EventKind = Literal["mla_attention", "mamba"]
Medium = Literal["GPU", "CPU"]  # the device, even on a CPU rank, or the host tier

NOT_FINITE_ERROR = "the model's logits were not finite"


class TokenIds(array):  # type: ignore[type-arg]  # `array` takes a type argument only from Python 3.12 on
    """These token ids take 4 bytes each, so they copy and travel as one block, and cost the garbage collector nothing.

    They stand in for a list: a slice is a list, and they equal a list of the same ids.
    """

    __slots__ = ()

    def __new__(cls, ids: Iterable[int] | bytes = ()) -> Self:
        return array.__new__(cls, "i", ids)  # type: ignore[return-value]

    @overload  # type: ignore[override]
    def __getitem__(self, at: SupportsIndex) -> int: ...

    @overload
    def __getitem__(self, at: slice) -> list[int]: ...

    def __getitem__(self, at: Any) -> Any:
        found = super().__getitem__(at)
        return found.tolist() if isinstance(at, slice) else found

    def __eq__(self, other: object) -> bool:
        return self.tolist() == other if isinstance(other, list) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingParams:
    """These say how to pick each token. The noise depends only on `seed`, `choice`, the position and the token id."""

    temperature: float = 0.0  # 0: greedy
    top_p: float = 1.0
    top_k: int = 0  # 0: no limit
    min_p: float = 0.0  # the least share of the likeliest token's probability; after temperature, before top-k
    seed: int = 0  # any signed or unsigned 64-bit integer
    choice: int = 0  # which of a request's `n` answers this is
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # report log-probabilities, with this many alternatives

    @property
    def penalised(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1.0)


@dataclass(frozen=True, slots=True)
class Pixels:
    """This image has been resized, and padded to whole tokens. The ranks normalise it, so that it travels as bytes."""

    rgb: bytes = field(repr=False)  # [height, width, 3]
    width: int
    height: int
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)


@dataclass(frozen=True, slots=True)
class Image:
    """An image fills a run of a prompt's placeholder tokens, and is part of their blocks' hashes."""

    id: str  # a digest of the image, in hex
    start: int
    length: int  # at most `sizing.image_rows`
    pixels: Pixels | None = None  # None: its tokens keep their own embeddings


@dataclass(frozen=True, slots=True)
class Constraint:
    """A constraint is a grammar that the output must follow (structured output)."""

    grammar: str
    prefix: list[int] = field(default_factory=list)  # ids that the grammar has met already, in the prompt


@dataclass(frozen=True, slots=True)
class KVSource:
    """A source is a replica of a prefill instance, in one of that instance's starts."""

    instance: int
    start: int  # A later start has other memory, so nothing that an earlier one offered may be read from it.
    dp_rank: int


@dataclass(frozen=True, slots=True)
class KVTransferParams:
    """These say that a request's first tokens are prefilled on one replica, and decoded on another.

    The prefill replica *exports* them: it offers its pages and its KDA state, and holds both until the request is
    aborted there. The decode replica *imports* them, and computes the remaining tokens, of which there is at least one.
    """

    num_tokens: int
    source: KVSource | None = None  # None on the replica that exports


@dataclass(frozen=True, slots=True)
class KVOffer:
    """An offer names more of an export's memory, which all of the source's ranks have finished writing."""

    request_id: int
    pages: list[int]  # They follow those of the earlier offers.
    slot: int | None  # The last offer has the KDA state's.
    cached_tokens: int  # that the source did not have to compute


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """A request asks for one sequence. The sender has checked it against the vocabulary and the limits."""

    id: int
    prompt: Sequence[int]  # The server's are `TokenIds`, which a request's `n` choices share.
    block_hashes: bytes = field(default=b"", repr=False)  # by `hashing.hash_prompt`; if empty, the leader computes them
    max_tokens: int  # 0 only scores the prompt
    min_tokens: int = 0  # none of `stop_ids` is drawn until the answer has this many, unless nothing else can be
    priority: int = 0  # A lower one is admitted and prefilled first, and preempted last.
    sampling: SamplingParams = field(default_factory=SamplingParams)
    stop_ids: frozenset[int] = frozenset()  # the stop token is reported, as the last one
    score_prompt: bool = False  # needs `sampling.logprobs`, and takes nothing from the cache
    cache_salt: str | None = None  # only requests with the same salt share a prefix
    session: int | None = None  # a hash of the client's affinity hint, which only the router reads
    images: tuple[Image, ...] = ()
    constraint: Constraint | None = None
    # A resumed request goes on after the tokens and the prompt's scores that another replica has reported.
    output_ids: list[int] = field(default_factory=list)
    num_prompt_scores: int = 0
    kv_transfer_params: KVTransferParams | None = None


@dataclass(frozen=True, slots=True)
class EngineCoreInput:
    """The controller sends this to a replica, to add or abort requests, to reset its prefix cache or to stop it.

    Every replica of an instance gets an input whenever any does: an empty one wakes a leader that must take
    part in the others' steps, and the ranks compare how many they have seen before they sleep.
    """

    new_requests: list[Request] = field(default_factory=list)
    aborted_ids: list[int] = field(default_factory=list)  # request ids; an unknown or finished one is ignored
    stop: bool = False
    reset_prefix_cache: bool = False
    kv_offers: list[KVOffer] = field(default_factory=list)  # for its imports
    offload_cache: bool = False  # Before a planned restart, this moves the cached prefixes to the host tier.
    wake_ranks: bool = False  # Every rank gets the next plan even if it is empty, and so can end a profile.

    @property
    def concerns_requests(self) -> bool:
        return bool(self.new_requests or self.aborted_ids or self.kv_offers)


@dataclass(frozen=True, slots=True)
class Logprobs:
    """These come from the model's own distribution, before temperature, penalties and filters, and are all finite."""

    chosen: float
    top: list[tuple[int, float]]  # (token id, log-probability), likeliest first


@dataclass(slots=True)
class LogprobTable:
    """A table packs many tokens' `Logprobs` into bytes, which the garbage collector need not visit.

    A row is the chosen token's FP32 log-probability, the alternatives' int32 ids, and their log-probabilities.
    """

    alternatives: int
    data: bytearray = field(default_factory=bytearray, repr=False)

    def __len__(self) -> int:
        return len(self.data) // self._row_bytes

    def __iter__(self) -> Iterator[Logprobs]:
        return self.rows(slice(None))

    def append(self, row: Logprobs) -> None:
        ids, values = zip(*row.top, strict=True) if row.top else ((), ())
        self.data += struct.pack(self._row_format, row.chosen, *ids, *values)

    def extend(self, more: "LogprobTable") -> None:
        self.data += more.data

    def cut(self, span: slice) -> "LogprobTable":
        first, end, _ = span.indices(len(self))
        return LogprobTable(self.alternatives, self.data[first * self._row_bytes : end * self._row_bytes])

    def rows(self, span: slice) -> Iterator[Logprobs]:
        values = 1 + self.alternatives
        for row in struct.iter_unpack(self._row_format, self.cut(span).data):
            yield Logprobs(row[0], list(zip(row[1:values], row[values:], strict=True)))

    def chosen(self, span: slice = slice(None)) -> list[float]:
        return [value for (value,) in struct.iter_unpack(f"<f{self._row_bytes - 4}x", self.cut(span).data)]

    @property
    def _row_bytes(self) -> int:
        return 4 + 8 * self.alternatives

    @property
    def _row_format(self) -> str:
        return f"<f{self.alternatives}i{self.alternatives}f"


@dataclass(slots=True)
class RequestOutput:
    """This is what one step added to a request. An aborted request gets no last output."""

    request_id: int
    token_ids: list[int]
    logprobs: LogprobTable | None = None  # a row for each of `token_ids`
    # The next rows of those for every prompt token but the first. All have come by the first of `token_ids`.
    prompt_logprobs: LogprobTable | None = None
    finish_reason: FinishReason | None = None
    error: str | None = None
    cached_tokens: int = 0  # in the first output: prompt tokens that were not computed
    prefill_s: float | None = field(default=None, compare=False)  # in the first output: since its first step's plan


@dataclass(frozen=True, slots=True)
class SchedulerStats:
    """These figures give a replica's occupancy after a step, and its counts since the start."""

    running: int = 0
    waiting: int = 0
    used_pages: int = 0
    used_bytes: int = 0  # of pages and state slots, on one rank
    preemptions: int = 0  # since the start, as are the hits
    recomputed_tokens: int = 0  # that those lost
    device_hit_tokens: int = 0
    host_hit_tokens: int = 0  # of hits for which anything came from the host
    cached_bytes: int = 0  # kept on one rank's device only for reuse, beyond `used_bytes`
    host_bytes: int = 0  # in the host tier, over all of the replica's ranks
    verifications: int = 0  # these three since the start
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    imported_tokens: int = 0  # whose pages came from a prefill replica, since the start
    blocked: bool = False  # It can do nothing for its requests until an export is released or an import gets an offer.


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheEvent:
    """Blocks have entered or left a tier. A block's parent is always announced, in some tier, before it.

    A `mamba` event has one hash: that of the block at whose end the state snapshot lies. A prompt can resume
    at the last such block below its length, if that and all blocks before it are in either tier.
    """

    stored: bool  # else removed, and the fields after `hashes` are unset
    kind: EventKind
    medium: Medium
    hashes: list[int]  # by `hashing.event_hash`; if stored, of consecutive blocks
    parent: int | None = None  # None at the start of a sequence
    # Only with `EngineSettings.cache_events` at "full": the blocks' tokens, and each block's hash extras.
    token_ids: Sequence[int] = field(default_factory=list)  # packed until they are sent
    extras: list[list[tuple[str | int, ...]]] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class EngineCoreOutputs:
    """A replica sends this after each step in which it had requests or anything changed, even with no outputs.

    It also sends one as soon as it has reset its prefix cache, and one to acknowledge inputs before it acts on them.
    """

    outputs: list[RequestOutput]
    scheduler_stats: SchedulerStats
    events: list[CacheEvent] = field(default_factory=list)  # in order; they precede the outputs
    prefix_cache_reset: bool = False  # this confirms one reset, which voids all earlier events
    num_inputs: int = 0  # in an acknowledgement: the inputs that it has received since the start
    kv_offers: list[KVOffer] = field(default_factory=list)  # of its exports
    # Their sources may free them now: nothing that is read later will be used. By id, with whether each succeeded,
    # or None if the cache came to have all that it would have loaded.
    ended_imports: dict[int, bool | None] = field(default_factory=dict)


class EngineChannel(Protocol):
    """This is a replica's end of its connection to the controller."""

    def receive(self, *, wait: bool) -> list[EngineCoreInput]:
        """Returns all inputs that have arrived, in order. With `wait`, it sleeps until there is one."""

    def send(self, report: EngineCoreOutputs) -> None:
        """Queues a report without waiting for the controller."""
