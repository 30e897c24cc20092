"""In speculative decoding, the scheduler decides which requests draft in a step, which tokens, and how many.

The drafts come from the request's suffix automaton, or from the draft model's run at the end of the last step. The
ranks accept or reject them, as `Verify` describes.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from kimi_launch.workers.messages import TokenIds
from kimi_launch.workers.scheduler.backoff import FIRST_CREDIT, LOSING_BATCH_COOLDOWN, BatchSpecStats, RequestSpecStats
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import PLACEHOLDER, Load, ModelRunnerOutput, SchedulerOutput

# The automata index this many tokens a step beyond those computed, so that a long cached prompt stalls nobody.
INDEXED_TOKENS = 1024
GUESSES_TO_END_COOLDOWN = 3  # right ones in a row


class Automaton(Protocol):
    """This drafts from a request's own text. It is a `SuffixAutomaton`, or the simulator's stand-in for one."""

    def read(self, max_tokens: int) -> int: ...

    def propose(self, max_tokens: int) -> list[int]: ...


AutomatonFactory = Callable[[TokenIds, int | None], Automaton]


@dataclass(slots=True)
class RequestSpecState:
    """This is the speculation state of one request, which only `DraftPlanner` writes."""

    token_ids: TokenIds  # the request's own list
    automaton: Automaton | None  # None with a draft model
    num_confident: int  # drafts of the latest proposal that were worth verifying; it also sizes one still in flight
    stats: RequestSpecStats = field(default_factory=RequestSpecStats)
    proposal: list[int] = field(default_factory=list)  # the draft model's, from its last committed step
    proposals_in_flight: deque[bool] = field(default_factory=deque)  # whether each uncommitted step runs that model
    guess: list[int] = field(default_factory=list)  # what the automaton would have drafted first, during a cooldown
    num_right_guesses: int = 0

    def forget_proposals(self) -> None:
        self.proposal = []
        self.proposals_in_flight.clear()


@dataclass(slots=True)
class _Measurements:
    """These are what a replica has measured and not yet learnt from. `Load` explains them."""

    num_verified: int = 0
    num_accepted: int = 0
    step_us: int = 0
    step_verifies: int = 0
    step_decodes: int = 0


class DraftPlanner:
    """The planner chooses each request's drafts within the token budget, and backs off where drafting does not pay."""

    def __init__(self, settings: EngineSettings, automata: AutomatonFactory) -> None:
        self._automata = automata
        self.verifications = self.drafted_tokens = self.accepted_tokens = 0
        self._settings = settings
        # Batch sizes share their statistics within a power of two.
        self._stats_by_size: defaultdict[int, BatchSpecStats] = defaultdict(
            lambda: BatchSpecStats(mean_accepted=settings.max_draft_len)
        )
        self._batch_stats = self._stats_by_size[1]
        self._step = 0
        self._index_budget = 0  # what is left of `INDEXED_TOKENS` in this step
        self._draft_budget = 0  # what is left for drafts of this step's tokens
        self._last_step_timed = False  # While every step has a prefill, a plain step would tell nothing.
        self._unshared = _Measurements()
        self._most_streams: int | None = None  # on any replica
        self.needs_tokens = False  # An automaton is to draft in the next step, and so must see the last one's tokens.

    def new_request(self, token_ids: TokenIds) -> RequestSpecState:
        settings = self._settings
        automaton = None if settings.drafter else self._automata(token_ids, settings.max_matching_ngram_size)
        spec = RequestSpecState(token_ids, automaton, settings.max_draft_len)
        if settings.draft_backoff and self._batch_stats.mean_accepted < self._batch_stats.verify_cost:
            spec.stats.start_cooldown(self._step, LOSING_BATCH_COOLDOWN)
        return spec

    def begin_step(self, num_streams: int, num_prefill_tokens: int) -> None:
        """Reserves a token for each stream, and up to half the budget for prefill; more if chunking is off."""
        self._step += 1
        self._batch_stats = self._stats_by_size[max(self._most_streams or num_streams, 1).bit_length()]
        self._index_budget, self.needs_tokens = INDEXED_TOKENS, False
        if self._settings.enable_chunked_prefill:
            num_prefill_tokens = min(num_prefill_tokens, self._settings.max_num_tokens // 2)
        self._draft_budget = max(self._settings.max_num_tokens - num_streams - num_prefill_tokens, 0)

    def index(self, spec: RequestSpecState, num_scheduled: int) -> None:
        """Lets the automaton keep pace with the request's scheduled tokens, and catch up within the step's budget."""
        if spec.automaton:
            own_share = num_scheduled + self._settings.max_draft_len
            num_read = spec.automaton.read(own_share + self._index_budget)
            self._index_budget -= max(num_read - own_share, 0)

    def drafts(self, spec: RequestSpecState) -> list[int]:
        """Returns the drafts of a request that decodes in this step. It gets none while a plain step is timed."""
        automaton = spec.automaton
        if automaton and self._step < spec.stats.resumes_at:
            self._guess(spec, automaton)
        if self._settings.draft_backoff and self._last_step_timed and self._batch_stats.needs_plain_step:
            return []
        if automaton:
            is_due = self._step >= spec.stats.resumes_at and not spec.proposals_in_flight
            return automaton.propose(self._settings.max_draft_len) if is_due else []
        if spec.proposals_in_flight:
            return [PLACEHOLDER] * max(spec.num_confident, 1) if spec.proposals_in_flight[-1] else []
        return spec.proposal[: spec.num_confident]

    def within_budget(self, drafts: list[int]) -> list[int]:
        """Takes as many of the drafts as the step has tokens left for."""
        drafts = drafts[: self._draft_budget]
        self._draft_budget -= len(drafts)
        if drafts and self._settings.drafter is None:
            self.needs_tokens = True
        return drafts

    def plan_proposal(self, spec: RequestSpecState, *, has_room: bool) -> bool:
        """Tells whether the draft model is to run for a request, at the end of the step that gives it a token."""
        is_due = has_room and self._step + 1 >= spec.stats.resumes_at
        if spec.automaton and is_due:
            self.needs_tokens = True
        spec.proposals_in_flight.append(is_due and spec.automaton is None)
        return spec.proposals_in_flight[-1]

    def note_verified(self, spec: RequestSpecState, num_drafted: int, num_accepted: int) -> None:
        self.verifications += 1
        self.drafted_tokens += num_drafted
        self.accepted_tokens += num_accepted
        self._unshared.num_verified += 1
        self._unshared.num_accepted += num_accepted
        self._note_gain(spec, num_accepted - self._batch_stats.verify_cost)

    def note_proposed(self, spec: RequestSpecState, proposal: list[int] | None, num_confident: int | None) -> None:
        """Keeps the draft model's proposal at each of the request's commits. None means that the model did not run."""
        spec.proposals_in_flight.popleft()
        spec.proposal = proposal or []
        if num_confident is not None:
            spec.num_confident = num_confident
        if num_confident == 0 and not spec.proposals_in_flight:  # No verification will show that the run was wasted.
            self._note_gain(spec, -self._batch_stats.verify_cost / 2)

    def note_step(self, plan: SchedulerOutput, sampled: ModelRunnerOutput) -> None:
        """Measures a step, unless a prefill on this or another replica has distorted it."""
        measured = self._unshared
        if plan.runs_model and not (plan.prefills or plan.any_prefills):
            measured.step_verifies = plan.num_verifies_across_dp or len(plan.verifies)
            measured.step_decodes = plan.num_decodes_across_dp or len(plan.decode_slots)
            seconds = sampled.target_s + sampled.drafter_s if measured.step_verifies else sampled.target_s
            measured.step_us = max(round(seconds * 1e6), 1)
        if self._settings.parallel_config.dp_size == 1:
            self._learn(*self.take_measurements())

    def take_measurements(self) -> tuple[int, int, int, int, int]:
        """Returns the last fields of `Load`."""
        taken, self._unshared = self._unshared, _Measurements()
        return taken.num_verified, taken.num_accepted, taken.step_us, taken.step_verifies, taken.step_decodes

    def note_loads(self, loads: Load[list[int]]) -> None:
        """Learns from all replicas' drafts and the busiest one's clock, so that all measure and rest in step."""
        if self._settings.max_draft_len:
            self._most_streams = max(loads.num_streams)
            rank = loads.num_streams.index(self._most_streams)
            timing = loads.step_us[rank], loads.step_verifies[rank], loads.step_decodes[rank]
            self._learn(sum(loads.num_verified), sum(loads.num_accepted), *timing)

    def _learn(self, num_verified: int, num_accepted: int, step_us: int, step_verifies: int, step_decodes: int) -> None:
        stats, self._last_step_timed = self._batch_stats, step_us > 0
        if num_verified:
            stats.note_accepted(num_accepted / num_verified)
        if step_verifies:
            stats.note_drafted(step_us / 1e6, step_verifies + step_decodes, step_verifies)
        elif step_us:
            stats.note_plain(step_us / 1e6)

    def _note_gain(self, spec: RequestSpecState, gain: float) -> None:
        if self._settings.draft_backoff:
            spec.stats.note_gain(gain, self._step, max(self._settings.max_draft_len, FIRST_CREDIT))

    def _guess(self, spec: RequestSpecState, automaton: Automaton) -> None:
        """Ends a cooldown once the text has begun to repeat, which an automaton's guesses show at no cost."""
        spec.num_right_guesses = spec.num_right_guesses + 1 if spec.guess == spec.token_ids[-1:] else 0
        spec.guess = automaton.propose(1)
        could_pay = self._batch_stats.verify_cost < self._settings.max_draft_len
        if spec.num_right_guesses >= GUESSES_TO_END_COOLDOWN and could_pay:
            spec.stats.resumes_at = spec.num_right_guesses = 0
