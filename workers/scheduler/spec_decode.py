"""The scheduler's side of speculative decoding: which requests draft in a step, which tokens, and how many.

The drafts come from the request's suffix automaton, or from the draft model's run after the last step. They are
accepted or rejected in `Verify.rejection_sample`.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from kimi_launch.workers.scheduler.backoff import FIRST_CREDIT, LOSING_BATCH_COOLDOWN, BatchSpecStats, RequestSpecStats
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import ModelRunnerOutput, SchedulerOutput

# The automata index this many tokens a step beyond those computed, so that a long cached prompt stalls nobody.
INDEXED_TOKENS = 1024
GUESSES_TO_END_COOLDOWN = 3  # right ones in a row


class Automaton(Protocol):
    """This drafts from a request's own text. It is a `SuffixAutomaton`, or the simulator's stand-in for one."""

    def read(self, max_tokens: int) -> int: ...

    def propose(self, max_tokens: int) -> list[int]: ...


AutomatonFactory = Callable[[list[int], int | None], Automaton]


@dataclass(slots=True)
class RequestSpecState:
    """This is the speculation state of one request, which only `DraftPlanner` writes."""

    token_ids: list[int]  # the request's own list
    automaton: Automaton | None  # None with a draft model
    stats: RequestSpecStats = field(default_factory=RequestSpecStats)
    proposal: list[int] = field(default_factory=list)  # the draft model's, from the last step
    guess: list[int] = field(default_factory=list)  # what the automaton would have drafted first, during a cooldown
    num_right_guesses: int = 0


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
        self._reserved_tokens = 0  # of this step's budget, which drafts may not take
        self._last_step_timed = False  # While every step has a prefill, a plain step would tell nothing.

    def new_request(self, token_ids: list[int]) -> RequestSpecState:
        settings = self._settings
        automaton = None if settings.drafter else self._automata(token_ids, settings.max_matching_ngram_size)
        spec = RequestSpecState(token_ids, automaton)
        if settings.draft_backoff and self._batch_stats.mean_accepted < self._batch_stats.verify_cost:
            spec.stats.start_cooldown(self._step, LOSING_BATCH_COOLDOWN)
        return spec

    def begin_step(self, num_running: int, num_prefill_tokens: int) -> None:
        """Reserves a token for each running request, and up to half the budget for prefill; more if chunking is off."""
        self._step += 1
        self._batch_stats = self._stats_by_size[max(num_running, 1).bit_length()]
        self._index_budget = INDEXED_TOKENS
        if self._settings.enable_chunked_prefill:
            num_prefill_tokens = min(num_prefill_tokens, self._settings.max_num_tokens // 2)
        self._reserved_tokens = num_running + num_prefill_tokens

    def index(self, spec: RequestSpecState, num_scheduled: int) -> None:
        """Lets the automaton keep pace with the request's scheduled tokens, and catch up within the step's budget."""
        if spec.automaton:
            own_share = num_scheduled + self._settings.max_draft_len
            num_read = spec.automaton.read(own_share + self._index_budget)
            self._index_budget -= max(num_read - own_share, 0)

    def drafts_within(self, spec: RequestSpecState, budget: int) -> list[int]:
        """Returns as many of the request's drafts as fit into what is left of the step's token budget."""
        return self.drafts(spec)[: max(budget - self._reserved_tokens, 0)]

    def drafts(self, spec: RequestSpecState) -> list[int]:
        """Returns the drafts of a request that decodes in this step. It gets none while a plain step is timed."""
        automaton = spec.automaton
        if automaton and self._step < spec.stats.resumes_at:
            self._guess(spec, automaton)
        if self._settings.draft_backoff and self._last_step_timed and self._batch_stats.needs_plain_step:
            return []
        if automaton is None:
            return spec.proposal
        return automaton.propose(self._settings.max_draft_len) if self._step >= spec.stats.resumes_at else []

    def wants_proposal(self, spec: RequestSpecState) -> bool:
        """Tells whether the draft model is to run for this request once the step has given it a token."""
        return spec.automaton is None and self._step + 1 >= spec.stats.resumes_at

    def note_verified(self, spec: RequestSpecState, num_drafted: int, num_accepted: int) -> None:
        self.verifications += 1
        self.drafted_tokens += num_drafted
        self.accepted_tokens += num_accepted
        self._note_gain(spec, num_accepted - self._batch_stats.verify_cost)

    def note_proposed(self, spec: RequestSpecState, proposal: list[int] | None) -> None:
        """Keeps the draft model's proposal after each of the request's steps. None means that the model did not run."""
        spec.proposal = proposal or []
        if proposal == []:  # It ran, and had no confidence.
            self._note_gain(spec, -self._batch_stats.verify_cost / 2)

    def note_step(self, plan: SchedulerOutput, sampled: ModelRunnerOutput, num_accepted: int) -> None:
        """Records the step's time, unless a prefill on this or another DEP rank has distorted it."""
        ranks_are_even = len(set(plan.num_tokens_across_dp)) <= 1
        self._last_step_timed = not plan.prefills and ranks_are_even
        if not self._last_step_timed:
            return
        if plan.verifies:
            seconds, num_requests = sampled.target_s + sampled.drafter_s, len(plan.verifies) + len(plan.decode_slots)
            self._batch_stats.note_drafted(seconds, num_requests, len(plan.verifies), num_accepted)
        elif plan.decode_slots:
            self._batch_stats.note_plain(sampled.target_s)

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
