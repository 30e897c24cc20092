"""What the scheduler decides for one step, and what comes back. Every rank of a replica runs the same plan."""

from dataclasses import dataclass, field, replace
from itertools import accumulate, islice
from typing import NamedTuple

from kimi_launch.workers.messages import Logprobs, LogprobTable, Pixels, SamplingParams

Extents = tuple[tuple[int, int], ...]  # (offset, size) runs in a rank's host buffer


class HostCopy(NamedTuple):
    """This says where a page or a state snapshot lies on the host."""

    owner: int | None  # a page's; None for a snapshot, of which every rank has its own part
    extents: tuple[Extents, ...]  # for the ranks of each owner


class KVTransfer(NamedTuple):
    """A transfer is a batch of copies between device and host, which runs beside the steps."""

    id: int
    to_host: bool
    pages: list[tuple[int, HostCopy]]
    states: list[tuple[int, HostCopy]]  # by slot


@dataclass(slots=True)
class CacheOps:
    """The ranks make these copies for the KV cache before the forward pass, in the order of the fields."""

    gathers: list[int] = field(default_factory=list)  # restored pages, of which each holder has only its share
    copies: list[tuple[int, int]] = field(default_factory=list)  # (from, to) state slots, one after another
    transfers: list[KVTransfer] = field(default_factory=list)
    awaited: list[int] = field(default_factory=list)  # the transfers to report on, these included

    def __bool__(self) -> bool:
        return bool(self.gathers or self.copies or self.awaited)


NOT_FINITE = -1  # in place of a token whose logits were NaN or infinite


class NewRequestData(NamedTuple):
    """A request takes over a slot, for the first time or after a preemption."""

    slot: int
    sampling: SamplingParams
    # These two are sent only where penalties need them.
    prompt: list[int]
    output: list[int]
    stop_ids: frozenset[int] = frozenset()  # after which the drafter need not run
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

    Every row is sampled as plain decoding would sample it, with the noise of its position.
    """

    slot: int
    prefix_len: int
    token_ids: list[int]  # the newest, then the drafts; none of those ends the request
    snapshot_slot: int | None = None  # gets the state at the last page boundary that the kept tokens reach
    allowed: tuple[bytes, ...] = ()  # for each row, under a grammar

    def rejection_sample(self, samples: list[int]) -> list[int]:
        """Returns the accepted drafts and the target's own token after them, given the sample of each row.

        This is where drafts are accepted, on every rank alike. Rejection sampling needs no probabilities here: each
        sample is the very token that plain decoding would give, so a draft is accepted if it equals the sample of the
        row before it, and the first that does not is rejected with all after it.
        """
        for row, draft in enumerate(self.token_ids[1:]):
            if samples[row] != draft:
                return samples[: row + 1]
        return samples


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
    allowed: dict[int, bytes] = field(default_factory=dict)  # by slot, where a grammar limits the next token
    proposing: list[int] = field(default_factory=list)  # slots for which the drafter runs after the step
    cache: CacheOps = field(default_factory=CacheOps)
    overlaps: bool = False  # only plain decodes, which the next step may follow before they are read
    ahead: bool = False  # it follows such a step, and `decode_token_ids` are rows of that one's samples
    # Under DEP, `DPSync` fills in every rank's rows in this step, padding included, and what any rank does.
    num_tokens_across_dp: tuple[int, ...] = ()
    any_prefills: bool = False
    any_verifies: bool = False

    @property
    def decodes(self) -> int:
        """Counts the rows that are not prefills', drafts included."""
        return len(self.decode_slots) + sum(len(run.token_ids) for run in self.verifies)

    @property
    def tokens(self) -> int:
        return self.decodes + sum(len(prefill.token_ids) for prefill in self.prefills)

    @property
    def has_work(self) -> bool:
        return bool(self.decode_slots or self.verifies or self.prefills or self.cache)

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

    def masks(self) -> dict[int, bytes]:
        """Returns the grammar's bitmask for each sampled row that has one."""
        slots = self.sampled_rows()[0] if self.allowed else []
        masks, first = {row: self.allowed[slot] for row, slot in enumerate(slots) if slot in self.allowed}, 0
        for run in self.verifies:
            masks |= dict(enumerate(run.allowed, first))
            first += len(run.token_ids)
        return masks

    def sampled_requests(self) -> tuple[list[int], list[int]]:
        """Returns the slot and the first sampled row of each request that gets tokens, the verifications first."""
        slots, rows, row = [], [], 0
        for run in self.verifies:
            slots.append(run.slot)
            rows.append(row)
            row += len(run.token_ids)
        others = self.decode_slots + [prefill.slot for prefill in self.prefills if prefill.samples]
        return slots + others, [*rows, *range(row, row + len(others))]

    def verified(self, samples: list[int]) -> list[tuple[int, int, list[int]]]:
        """Returns the slot, the first sampled row and the new tokens of each verification."""
        verified, row = [], 0
        for run in self.verifies:
            end = row + len(run.token_ids)
            verified.append((run.slot, row, run.rejection_sample(samples[row:end])))
            row = end
        return verified

    def emitted(self, samples: list[int]) -> list[tuple[int, int, list[int]]]:
        """Returns `verified`, followed by the same for each request that gets exactly one token."""
        others = islice(zip(*self.sampled_requests(), strict=True), len(self.verifies), None)
        return self.verified(samples) + [(slot, row, [samples[row]]) for slot, row in others]


@dataclass(slots=True)
class ModelRunnerOutput:
    """This is what a step sampled and measured, as the scheduler gets it back."""

    token_ids: list[int] = field(default_factory=list)  # in the order of `SchedulerOutput.sampled_rows`
    logprobs: dict[int, Logprobs] = field(default_factory=dict)  # by row, where asked for
    prompt_logprobs: dict[int, LogprobTable] = field(default_factory=dict)  # by slot
    drafts: dict[int, list[int]] = field(default_factory=dict)  # by slot, for the next step
    target_s: float = 0.0  # the step's time, in two parts
    drafter_s: float = 0.0
    transfers: dict[int, bool] = field(default_factory=dict)  # those that have ended, with whether they succeeded
