"""The scheduler decides a step in these types, and its results come back in them. A replica's ranks run one plan."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

from kimi_launch.workers.messages import KVSource, Logprobs, LogprobTable, Pixels, SamplingParams

Extents = tuple[tuple[int, int], ...]  # (offset, size) runs in a rank's host buffer
HostCopy = tuple[Extents, ...]  # for the ranks of each owner; every rank has its own part of a state snapshot


class KVTransfer(NamedTuple):
    """A transfer is a batch of copies between device and host, which runs beside the steps."""

    id: int
    to_host: bool
    pages: list[int]
    states: list[int]  # slots
    host_pages: HostCopy  # Each owner's pages lie one after another in its runs, as do the states in theirs.
    host_states: HostCopy


class KVLoad(NamedTuple):
    """A load is a transfer from a prefill replica: some of an import's pages, and in the end its KDA state."""

    id: int
    source: KVSource
    remote_pages: list[int]
    pages: list[int]
    remote_slot: int | None
    slot: int


@dataclass(slots=True)
class CacheOps:
    """The ranks make these copies for the KV cache before the forward pass, in the order of the fields."""

    gathers: list[int] = field(default_factory=list)  # restored pages, of which each holder has only its share
    copies: list[tuple[int, int]] = field(default_factory=list)  # (from, to) state slots, one after another
    transfers: list[KVTransfer] = field(default_factory=list)
    loads: list[KVLoad] = field(default_factory=list)
    awaited: list[int] = field(default_factory=list)  # the transfers and loads to report on, these included

    def __bool__(self) -> bool:
        return bool(self.gathers or self.copies or self.awaited)


NOT_FINITE = -1  # in place of a token whose logits were NaN or infinite
PLACEHOLDER = -2  # in place of a token or a draft that an uncommitted step gives, and that the ranks have by slot
MAX_DRAFT_STOP_IDS = 16  # The ranks compare drafts with so many. A request that has more gets no drafts.
MAX_GRAPH_PREFILLS, MAX_GRAPH_SNAPSHOTS = 8, 16  # A graph's tables have room for so many.


class NewRequestData(NamedTuple):
    """A request takes over a slot, for the first time or after a preemption."""

    slot: int
    sampling: SamplingParams
    # These two are sent only where penalties need them.
    prompt: Sequence[int]
    output: list[int]
    stop_ids: frozenset[int] = frozenset()  # after which a verification keeps no more tokens
    min_length: int = 0  # of the prompt and the output, below which none of `stop_ids` is drawn; 0 for no limit


class PageTableUpdate(NamedTuple):
    """An update replaces a slot's page table from `first_entry` on.

    Ranks keep the tables, so a plan does not grow with the context. Under DCP the owners come in any order.
    """

    slot: int
    first_entry: int
    pages: list[int]


class ImagePart(NamedTuple):
    """These rows of the ranks' encoder cache stand in for a run of a chunk's embeddings."""

    row: int  # of the chunk
    length: int
    source: int  # in the buffer
    encode: tuple[Pixels, int] | None  # the whole image and its place in the buffer, unless it is there already


class Prefill(NamedTuple):
    """A prefill computes a chunk of one request's tokens, after the `prefix_len` that are cached already."""

    slot: int
    prefix_len: int
    token_ids: list[int]
    samples: bool  # it reaches the request's last token
    scored_ids: list[int]  # prompt tokens whose log-probabilities its first rows give
    snapshots: tuple[tuple[int, int], ...] = ()  # (tokens of this chunk, the slot that gets the state after them)
    images: tuple[ImagePart, ...] = ()  # to be read in the plan's order: a later image may overwrite an earlier


class Verify(NamedTuple):
    """A verification is a decode with draft tokens, whose rows are called a run.

    Every row is sampled as plain decoding would sample it, with the noise of its position. Rejection sampling therefore
    needs no probabilities: a draft is accepted if it equals the sample of the row before it, and the first that does
    not is rejected with all after it. A run keeps nothing past a stop token, even one that an earlier step sampled.
    """

    slot: int
    prefix_len: int  # if the step in flight accepts no drafts; the ranks know the true one
    token_ids: list[int]  # the newest, then the drafts; any may be a `PLACEHOLDER`
    snapshot_slot: int | None = None  # gets the state at the last page boundary that the kept tokens reach, if any
    slack: int = 0  # the drafts in flight, by up to which the true prefix is longer


class Replay(NamedTuple):
    """A replay applies the first tokens of a slot's last verification to its KDA state."""

    num_tokens: int
    slot: int
    target_slot: int  # its own, or that of a state snapshot


@dataclass(slots=True)
class SchedulerOutput:
    """This is the plan of one step. Its batch has the verifications' rows, then the decodes', then the prefills'."""

    new_requests: list[NewRequestData] = field(default_factory=list)
    page_table_updates: list[PageTableUpdate] = field(default_factory=list)
    decode_slots: list[int] = field(default_factory=list)
    decode_positions: list[int] = field(default_factory=list)
    decode_token_ids: list[int] = field(default_factory=list)
    prefills: list[Prefill] = field(default_factory=list)
    verifies: list[Verify] = field(default_factory=list)
    proposing: list[int] = field(default_factory=list)  # slots for which the drafter runs after the step
    # Only the last stage sees which drafts it accepts. The others learn it from these, before they do anything else.
    replays: list[Replay] = field(default_factory=list)
    cache: CacheOps = field(default_factory=CacheOps)
    masked: bool = False  # The grammars' bitmasks follow the plan, and sampling waits for them.
    ahead: bool = False  # It was planned before the last step was committed.
    eager: bool = False  # No graph may run it, as when a prefill of another replica or stage fits none.
    wakes_ranks: bool = False  # The ranks get it even if it is empty.
    # With several replicas, `DPSync` fills in the rows of each in this step, padding included, and what any does.
    num_tokens_across_dp: tuple[int, ...] = ()
    any_prefills: bool = False
    num_verifies_across_dp: int = 0
    num_decodes_across_dp: int = 0

    @property
    def any_verifies(self) -> bool:
        return bool(self.verifies or self.num_verifies_across_dp)

    @property
    def runs_model(self) -> bool:
        return bool(self.decode_slots or self.verifies or self.prefills or self.num_tokens_across_dp)

    @property
    def decodes(self) -> int:
        """Counts the rows that are not prefills', drafts included."""
        return len(self.decode_slots) + sum(len(run.token_ids) for run in self.verifies)

    @property
    def tokens(self) -> int:
        return self.decodes + sum(len(prefill.token_ids) for prefill in self.prefills)

    @property
    def has_work(self) -> bool:
        return bool(self.decode_slots or self.verifies or self.prefills or self.cache or self.replays)

    @property
    def reaches_ranks(self) -> bool:
        """Tells whether the ranks have anything to do, if only for another replica."""
        return self.has_work or self.runs_model or self.wakes_ranks

    @property
    def fits_graph(self) -> bool:
        """Tells whether a graph that has rows enough could run it."""
        return not (
            self.eager
            or len(self.prefills) > MAX_GRAPH_PREFILLS
            or sum(len(prefill.snapshots) for prefill in self.prefills) > MAX_GRAPH_SNAPSHOTS
            or any(prefill.images for prefill in self.prefills)
        )

    def without_images(self) -> "SchedulerOutput":
        """Returns the plan as the later stages need it."""
        prefills = [prefill._replace(images=()) for prefill in self.prefills]
        return replace(self, prefills=prefills, eager=not self.fits_graph)

    def as_runs(self) -> "SchedulerOutput":
        """Returns the same rows, with each plain decode as a run that has no drafts."""
        decodes = zip(self.decode_slots, self.decode_positions, self.decode_token_ids, strict=True)
        runs = self.verifies + [Verify(slot, prefix_len, [token_id]) for slot, prefix_len, token_id in decodes]
        return replace(self, verifies=runs, decode_slots=[], decode_positions=[], decode_token_ids=[])

    def prefill_starts(self, rows: int) -> list[int]:
        """Returns each prefill's first row, in a batch of that many rows that ends with the prefills."""
        lengths = [len(prefill.token_ids) for prefill in self.prefills]
        return list(accumulate(lengths, initial=rows - sum(lengths)))[:-1]

    def decode_rows(self) -> tuple[list[int], list[int], list[int]]:
        """Returns the slots, positions and ids of the verified runs' tokens, and then of the plain decodes."""
        runs = self.verifies
        return (
            [run.slot for run in runs for _ in run.token_ids] + self.decode_slots,
            [run.prefix_len + row for run in runs for row in range(len(run.token_ids))] + self.decode_positions,
            [token_id for run in runs for token_id in run.token_ids] + self.decode_token_ids,
        )

    def sampled_rows(self) -> tuple[list[int], list[int]]:
        """Returns the slot and the position of each sampled row: `decode_rows`, then the prefills that end."""
        (slots, positions, _), ending = self.decode_rows(), [prefill for prefill in self.prefills if prefill.samples]
        return (
            slots + [prefill.slot for prefill in ending],
            positions + [prefill.prefix_len + len(prefill.token_ids) - 1 for prefill in ending],
        )

    def sampled_requests(self) -> tuple[list[int], list[int]]:
        """Returns the slot and the first sampled row of each request that gets tokens, the verifications first."""
        slots, rows, row = [], [], 0
        for run in self.verifies:
            slots.append(run.slot)
            rows.append(row)
            row += len(run.token_ids)
        others = self.decode_slots + [prefill.slot for prefill in self.prefills if prefill.samples]
        return slots + others, [*rows, *range(row, row + len(others))]


@dataclass(slots=True)
class ModelRunnerOutput:
    """This is what a step sampled and measured, as the scheduler gets it back."""

    token_ids: list[int] = field(default_factory=list)  # in the order of `SchedulerOutput.sampled_rows`
    logprobs: dict[int, Logprobs] = field(default_factory=dict)  # by row, where asked for
    prompt_logprobs: dict[int, LogprobTable] = field(default_factory=dict)  # by slot
    num_kept: list[int] = field(default_factory=list)  # for each verification, how many of its samples stand
    drafts: dict[int, list[int]] = field(default_factory=dict)  # all `max_draft_len` of each slot that is `proposing`
    draft_lengths: dict[int, int] = field(default_factory=dict)  # how many of those the draft model is confident of
    target_s: float = 0.0  # the step's time on the device, in two parts, if the engine drafts
    drafter_s: float = 0.0


Count = TypeVar("Count", int, list[int])


class Load(NamedTuple, Generic[Count]):
    """Replicas tell each other these in every step, to prefill together and to back off from drafting together."""

    num_streams: Count
    prefill_backlog: Count  # tokens that the next step could prefill
    # These are of the verifications that were committed since the last exchange.
    num_verified: Count
    num_accepted: Count
    # These are of the latest such step that had no prefill on any rank, or else 0.
    step_us: Count
    step_verifies: Count  # on all ranks
    step_decodes: Count
