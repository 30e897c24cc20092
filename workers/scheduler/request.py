"""A replica's scheduler keeps each request's progress in these types."""

import math
from concurrent.futures import Future
from itertools import takewhile
from time import perf_counter

from kimi_launch.workers.kv_cache.hashing import BlockHasher
from kimi_launch.workers.kv_cache.request_blocks import RequestBlocks
from kimi_launch.workers.messages import (
    NOT_FINITE_ERROR,
    FinishReason,
    Logprobs,
    LogprobTable,
    Request,
    RequestOutput,
    TokenIds,
)
from kimi_launch.workers.scheduler.grammar import Matcher, is_allowed
from kimi_launch.workers.scheduler.spec_decode import RequestSpecState
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import NOT_FINITE, PLACEHOLDER, Verify


class PromptScoring:
    """This passes on a prompt's scores with each chunk of its prefill, so that no message grows with the prompt."""

    def __init__(self, num_known: int) -> None:
        self.finite = True
        self.unreported: LogprobTable | None = None
        self.num_scored = 0  # since the request was last admitted
        self._num_known = num_known  # A preempted or resumed request scores these again.

    def add(self, scores: LogprobTable) -> None:
        new = scores.cut(slice(self._num_known - self.num_scored, None))
        self.num_scored += len(scores)
        self._num_known += len(new)
        self.finite = self.finite and all(map(math.isfinite, new.chosen()))
        self.unreported = new if new and self.finite else None


class RequestState:
    """This holds all that the scheduler knows of one request, waiting or running, and decides when it stops."""

    __slots__ = (
        "admitted_at",
        "blocks",
        "compiling",
        "hasher",
        "length_limit",
        "looked_up_at",
        "matcher",
        "num_cached_tokens",
        "num_drafts_in_flight",
        "num_expected_hits",
        "num_left_to_importer",
        "num_snapshots_in_flight",
        "num_tokens_when_preempted",
        "overdue_at",
        "page_due_at",
        "plain_until",
        "prefill_began",
        "refused_at",
        "request",
        "scoring",
        "spec",
        "started",
        "token_ids",
        "urgency",
    )

    blocks: RequestBlocks  # exists only once the request has been admitted

    def __init__(self, request: Request, settings: EngineSettings, arrival: int) -> None:
        self.request = request
        # These are the prompt, and then the output that has been committed. Until admission they may be shared.
        self.token_ids = request.prompt if isinstance(request.prompt, TokenIds) else TokenIds(request.prompt)
        if request.output_ids:
            self.token_ids = TokenIds(self.token_ids)
            self.token_ids.extend(request.output_ids)
        params = request.kv_transfer_params
        # These are an export's last tokens, which it does not compute. No other request has any.
        self.num_left_to_importer = len(self.token_ids) - params.num_tokens if params and not params.source else 0
        self.length_limit = min(len(request.prompt) + request.max_tokens, settings.max_seq_len)
        self.hasher = BlockHasher(settings.tokens_per_block, request.cache_salt, request.images, request.block_hashes)
        self.urgency = request.priority, arrival  # The least is the most urgent.
        self.overdue_at = 0.0  # on the clock of the `PrefillPolicy`
        # This is the prefix hit with which it first ran, and 0 once that has been reported.
        self.num_cached_tokens: int | None = 0 if request.output_ids else None
        self.prefill_began: float | None = None  # from its first step until its first output
        self.num_tokens_when_preempted = 0
        self.compiling: Future[Matcher] | None = None
        self.matcher: Matcher | None = None  # once it has been compiled, if the request has a constraint
        self.spec: RequestSpecState | None = None  # from the first step on, if the engine drafts
        self.scoring = PromptScoring(request.num_prompt_scores) if request.score_prompt else None  # until a token
        self._begin_waiting()

    def _begin_waiting(self) -> None:
        self.admitted_at: int | None = None  # the number of the step that was being planned; None unless it is running
        self.num_expected_hits = 0
        self.looked_up_at = -1  # This and the next are versions of the cache.
        self.refused_at: int | None = None
        self.started = False  # The ranks have been told of it since it was last admitted.
        self.page_due_at = 0  # the position from which it needs its next page
        self.plain_until = 0  # Up to this position its decodes need no page, snapshot, draft or mask.
        self.num_drafts_in_flight = 0  # which `blocks.num_computed_tokens` counts as accepted
        self.num_snapshots_in_flight = 0  # verifications that may overwrite its rolling snapshot

    @property
    def num_tokens_left(self) -> int:
        """Counts the tokens that it has yet to prefill, or while it waits those that it is expected to."""
        known = self.num_expected_hits if self.admitted_at is None else self.blocks.num_computed_tokens
        return len(self.token_ids) - self.num_left_to_importer - known

    @property
    def output_ids(self) -> list[int]:
        return self.token_ids[len(self.request.prompt) :]

    def has_grammar_ready(self) -> bool:
        """Takes the matcher once it has been compiled. A request without a constraint is always ready."""
        if self.compiling and self.compiling.done():
            self.matcher, self.compiling = self.compiling.result(), None
        return self.compiling is None

    def admit(self, blocks: RequestBlocks, step: int) -> None:
        self.blocks, self.admitted_at, self.refused_at = blocks, step, None
        if self.token_ids is self.request.prompt:
            self.token_ids = blocks.token_ids = TokenIds()
            self.token_ids.extend(self.request.prompt)  # This leaves room to grow, so the first token copies nothing.

    def start(self) -> None:
        """Notes that a step has been planned for it, for the first time since it was admitted."""
        self.started = True
        if self.prefill_began is None and len(self.token_ids) == len(self.request.prompt):
            self.prefill_began = perf_counter()

    def reset_for_readmission(self) -> None:
        """Forgets what lasts only while the request runs. Its tokens, grammar and drafting record stay."""
        del self.blocks
        self._begin_waiting()
        if self.spec:
            self.spec.forget_proposals()
        if self.scoring:
            self.scoring.num_scored = 0

    def report_scores(self) -> list[RequestOutput]:
        """Returns an output for what the last chunk scored, unless there is nothing new or a token has taken it."""
        if self.scoring is None or self.scoring.unreported is None:
            return []
        scores, self.scoring.unreported = self.scoring.unreported, None
        return [RequestOutput(self.request.id, [], LogprobTable(scores.alternatives), scores)]

    def before_stop(self, drafts: list[int]) -> list[int]:
        """Returns the drafts before the first that would end the request, which its own row can sample just as well."""
        return list(takewhile(lambda draft: draft not in self.request.stop_ids, drafts))

    def drafts_in(self, run: Verify) -> list[int]:
        """Returns a run's drafts. Those that were placeholders have come with the commit of the step before it."""
        drafts = run.token_ids[1:]
        return self.spec.proposal[: len(drafts)] if self.spec and PLACEHOLDER in drafts else drafts

    def masks(self, drafts: list[int]) -> list[bytes]:
        """Returns the bitmask of each of its rows, up to the one whose mask rejects the next draft."""
        assert self.matcher is not None
        if self.matcher.free_tokens() > len(drafts):
            return []
        masks = [self.matcher.allowed()]
        for draft in self.before_stop(drafts):
            if not (is_allowed(masks[-1], draft) and self.matcher.accept(draft)):
                break
            masks.append(self.matcher.allowed())
        if len(masks) > 1:
            self.matcher.take_back(len(masks) - 1)
        return masks

    def append_token(self, token_id: int, logprobs: Logprobs | None) -> RequestOutput:
        """Takes the next sampled token, checks the stop conditions, and returns what is to be reported."""
        scoring, self.scoring = self.scoring, None
        scores = scoring.unreported if scoring else None
        cached, self.num_cached_tokens = self.num_cached_tokens or 0, 0
        prefill_s = None
        if self.prefill_began is not None:
            prefill_s, self.prefill_began = perf_counter() - self.prefill_began, None
        if token_id == NOT_FINITE or (scoring and not scoring.finite):
            return RequestOutput(self.request.id, [], finish_reason="error", error=NOT_FINITE_ERROR)
        table = None if logprobs is None else LogprobTable(len(logprobs.top))
        if len(self.token_ids) >= self.length_limit:  # The prompt left no room for an output.
            return RequestOutput(self.request.id, [], table, scores, "length", None, cached, prefill_s)
        if self.matcher and not self.matcher.accept(token_id):
            return RequestOutput(self.request.id, [], finish_reason="error", error=self.matcher.failure())
        self.token_ids.append(token_id)
        if table is not None and logprobs:
            table.append(logprobs)
        reason: FinishReason | None = None
        if token_id in self.request.stop_ids:
            reason = "stop"
        elif len(self.token_ids) == self.length_limit:
            reason = "length"
        return RequestOutput(self.request.id, [token_id], table, scores, reason, None, cached, prefill_s)

    def extend_output(self, output: RequestOutput, token_id: int, logprobs: Logprobs | None) -> None:
        """Takes a further token of the same step into `output`, unless the request has finished."""
        if output.finish_reason:
            return
        more = self.append_token(token_id, logprobs)
        output.token_ids += more.token_ids
        output.finish_reason, output.error = more.finish_reason, more.error
        if output.logprobs and more.logprobs:
            output.logprobs.extend(more.logprobs)
