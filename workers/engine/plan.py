"""What the scheduler decides for one step, and what comes back. Every rank of a replica runs the same plan."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kimi_launch.workers.cache.orders import CacheOrders
from kimi_launch.workers.engine.messages import Logprobs, Pixels, Sampling

NOT_FINITE = -1  # in place of a token whose logits were NaN or infinite


class Admission(NamedTuple):
    """A request takes over a slot, for the first time or after a preemption."""

    slot: int
    sampling: Sampling
    # Only sent where penalties need them.
    prompt: list[int]
    output: list[int]


class PageGrant(NamedTuple):
    """A slot's page table from `first_entry` on, in place of whatever it had there.

    Ranks keep the tables, so a plan does not grow with the context. Under DCP the owners come in any order.
    """

    slot: int
    first_entry: int
    pages: list[int]


class ImagePart(NamedTuple):
    """Rows of the ranks' feature buffer, which stand in for a run of a chunk's embeddings."""

    row: int  # of the chunk
    length: int
    source: int  # in the buffer
    encode: tuple[Pixels, int] | None  # the whole image and its place in the buffer, unless it is there already


class Prefill(NamedTuple):
    slot: int
    past: int
    token_ids: list[int]
    samples: bool  # it reaches the sequence's end
    scored_ids: list[int]  # prompt tokens whose log-probabilities its first rows give
    checkpoints: tuple[tuple[int, int], ...] = ()  # (tokens of this chunk, the slot that gets the state after them)
    images: tuple[ImagePart, ...] = ()  # to be read in the plan's order: a later image may overwrite an earlier


@dataclass(slots=True)
class StepPlan:
    admissions: list[Admission] = field(default_factory=list)
    grants: list[PageGrant] = field(default_factory=list)
    decode_slots: list[int] = field(default_factory=list)
    decode_positions: list[int] = field(default_factory=list)
    decode_token_ids: list[int] = field(default_factory=list)
    prefills: list[Prefill] = field(default_factory=list)
    allowed: dict[int, bytes] = field(default_factory=dict)  # by slot, where a grammar limits the next token
    cache: CacheOrders = field(default_factory=CacheOrders)
    # Under DEP: every rank's rows in this step, padding included.
    rank_tokens: tuple[int, ...] = ()

    @property
    def tokens(self) -> int:
        return len(self.decode_slots) + sum(len(prefill.token_ids) for prefill in self.prefills)

    @property
    def has_work(self) -> bool:
        return bool(self.decode_slots or self.prefills or self.cache)

    def sampled_rows(self) -> tuple[list[int], list[int]]:
        """The slot and the last position of each sequence that gets a token: decodes, then prefills."""
        ending = [prefill for prefill in self.prefills if prefill.samples]
        return (
            self.decode_slots + [prefill.slot for prefill in ending],
            self.decode_positions + [prefill.past + len(prefill.token_ids) - 1 for prefill in ending],
        )


@dataclass(slots=True)
class Sampled:
    token_ids: list[int] = field(default_factory=list)  # in the order of `StepPlan.sampled_rows`
    logprobs: dict[int, Logprobs] = field(default_factory=dict)  # by slot, where asked for
    prompt_logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)
    transfers: dict[int, bool] = field(default_factory=dict)  # those that have ended, with whether they succeeded
