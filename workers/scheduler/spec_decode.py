"""The scheduler's side of drafting: which requests draft in a step, and what."""

from collections import defaultdict
from dataclasses import dataclass, field

from kimi_launch.workers.scheduler.backoff import FIRST_CREDIT, LOSING_BATCH_REST, BatchSpecStats, RequestSpecStats
from kimi_launch.workers.scheduler.suffix_automaton import SuffixAutomaton
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import ModelRunnerOutput, SchedulerOutput

INDEXED_TOKENS = 1024  # in a step, besides those that it computes: a long cached prompt must not stall the others
WAKING_GUESSES = 3  # right in a row, which end an automaton's rest


@dataclass(slots=True)
class RequestSpecState:
    """One request's."""

    token_ids: list[int]  # the sequence's own list
    automaton: SuffixAutomaton | None
    account: RequestSpecStats = field(default_factory=RequestSpecStats)
    proposal: list[int] = field(default_factory=list)  # the drafter's, from the last step
    guess: list[int] = field(default_factory=list)  # what a resting automaton would have drafted first
    right_guesses: int = 0


class DraftPlanner:
    def __init__(self, settings: EngineSettings) -> None:
        self.verifications = self.drafted_tokens = self.accepted_tokens = 0
        self._settings = settings
        self._ledgers: defaultdict[int, BatchSpecStats] = defaultdict(
            lambda: BatchSpecStats(gain=settings.max_draft_len)
        )
        self._ledger = self._ledgers[1]
        self._step = self._indexing = 0
        self._timed = False  # the last step; while all have prefills, a plain one would tell nothing

    def begin_step(self, sequences: int) -> None:
        self._step += 1
        self._ledger = self._ledgers[max(sequences, 1).bit_length()]
        self._indexing = INDEXED_TOKENS

    def start(self, token_ids: list[int]) -> RequestSpecState:
        automaton = (
            None if self._settings.drafter else SuffixAutomaton(token_ids, self._settings.max_matching_ngram_size)
        )
        drafting = RequestSpecState(token_ids, automaton)
        if self._settings.draft_backoff and self._ledger.gain < self._ledger.price:
            drafting.account.rest(self._step, LOSING_BATCH_REST)
        return drafting

    def index(self, drafting: RequestSpecState, computed: int) -> None:
        if drafting.automaton:
            read = drafting.automaton.read(computed + self._settings.max_draft_len + self._indexing)
            self._indexing -= max(read - computed - self._settings.max_draft_len, 0)

    def drafts(self, drafting: RequestSpecState) -> list[int]:
        """For a sequence that decodes in this step."""
        automaton = drafting.automaton
        if automaton and self._step < drafting.account.resumes_at:
            self._guess(drafting, automaton)
        if self._settings.draft_backoff and self._timed and self._ledger.needs_plain_step:
            return []
        if automaton is None:
            return drafting.proposal
        return automaton.propose(self._settings.max_draft_len) if self._step >= drafting.account.resumes_at else []

    def wants_proposal(self, drafting: RequestSpecState) -> bool:
        """Whether the drafter is to run for this sequence once the step has given it a token."""
        return drafting.automaton is None and self._step + 1 >= drafting.account.resumes_at

    def note_verified(self, drafting: RequestSpecState, drafted: int, accepted: int) -> None:
        self.verifications += 1
        self.drafted_tokens += drafted
        self.accepted_tokens += accepted
        self._settle(drafting, accepted - self._ledger.price)

    def note_proposed(self, drafting: RequestSpecState, proposal: list[int] | None) -> None:
        """After each token that a sequence gets. None: the drafter did not run for it."""
        drafting.proposal = proposal or []
        if proposal == []:  # it ran, and had no confidence
            self._settle(drafting, -self._ledger.price / 2)

    def note_step(self, plan: SchedulerOutput, sampled: ModelRunnerOutput, accepted: int) -> None:
        self._timed = (
            not plan.prefills and len(set(plan.num_tokens_across_dp)) <= 1
        )  # uneven: another DEP rank prefills
        if not self._timed:
            return
        if plan.verifies:
            sequences = len(plan.verifies) + len(plan.decode_slots)
            self._ledger.note_drafted(sampled.target_s + sampled.drafter_s, sequences, len(plan.verifies), accepted)
        elif plan.decode_slots:
            self._ledger.note_plain(sampled.target_s)

    def _settle(self, drafting: RequestSpecState, profit: float) -> None:
        if self._settings.draft_backoff:
            drafting.account.settle(profit, self._step, max(self._settings.max_draft_len, FIRST_CREDIT))

    def _guess(self, drafting: RequestSpecState, automaton: SuffixAutomaton) -> None:
        """An automaton's guesses cost nothing to check, so it can tell when the text has begun to repeat."""
        drafting.right_guesses = drafting.right_guesses + 1 if drafting.guess == drafting.token_ids[-1:] else 0
        drafting.guess = automaton.propose(1)
        if drafting.right_guesses >= WAKING_GUESSES and self._ledger.price < self._settings.max_draft_len:
            drafting.account.resumes_at = drafting.right_guesses = 0
