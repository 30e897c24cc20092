"""A request's progress, as its replica's scheduler keeps it."""

import math
from itertools import takewhile

from kimi_launch.workers.kv_cache.hashing import BlockHasher
from kimi_launch.workers.kv_cache.request_blocks import RequestBlocks
from kimi_launch.workers.messages import NOT_FINITE_ERROR, FinishReason, Logprobs, LogprobTable, Request, RequestOutput
from kimi_launch.workers.scheduler.grammar import Matcher, is_allowed
from kimi_launch.workers.scheduler.spec_decode import RequestSpecState
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import NOT_FINITE


class PromptScoring:
    """This passes on a prompt's scores with each chunk of its prefill, so that no message grows with the prompt."""

    def __init__(self) -> None:
        self.finite = True
        self.unreported: LogprobTable | None = None
        self.num_scored = 0  # since the request was last admitted
        self._num_known = 0  # A preempted request scores these again.

    def add(self, scores: LogprobTable) -> None:
        new = scores.cut(slice(self._num_known - self.num_scored, None))
        self.num_scored += len(scores)
        self._num_known += len(new)
        self.finite = self.finite and all(map(math.isfinite, new.chosen()))
        self.unreported = new if new and self.finite else None


class RequestState:
    """This holds all that the scheduler knows of one request, waiting or running, and decides when it stops."""

    __slots__ = (
        "blocks",
        "hasher",
        "length_limit",
        "matcher",
        "num_cached_tokens",
        "plain_decode",
        "request",
        "scoring",
        "spec",
        "started",
        "token_ids",
    )

    blocks: RequestBlocks  # exists only while the request is running

    def __init__(self, request: Request, settings: EngineSettings) -> None:
        self.request = request
        self.token_ids = list(request.prompt)  # the prompt, and then the output
        self.length_limit = min(len(request.prompt) + request.max_tokens, settings.max_seq_len)
        self.hasher = BlockHasher(settings.tokens_per_block, request.cache_salt, request.images)
        self.started = False  # the ranks have been told of it since it was last admitted
        self.plain_decode = False  # it decodes with no drafts or grammar, and so may take the scheduler's short cut
        self.num_cached_tokens: int | None = None  # the prefix hit with which it first ran; 0 once reported
        self.matcher: Matcher | None = None  # from the first step on, if the request has a constraint
        self.spec: RequestSpecState | None = None  # from the first step on, if the engine drafts
        self.scoring = PromptScoring() if request.score_prompt else None  # until the first token

    @property
    def output_ids(self) -> list[int]:
        return self.token_ids[len(self.request.prompt) :]

    def reset_for_readmission(self) -> None:
        """Forgets what lasts only while the request runs. Its tokens, grammar and drafting record stay."""
        del self.blocks
        self.started = self.plain_decode = False
        if self.scoring:
            self.scoring.num_scored = 0

    def report_scores(self) -> list[RequestOutput]:
        """Returns an output for what the last chunk scored, unless there is nothing new or a token has taken it."""
        if self.scoring is None or self.scoring.unreported is None:
            return []
        scores, self.scoring.unreported = self.scoring.unreported, None
        return [RequestOutput(self.request.id, [], LogprobTable(scores.alternatives), scores)]

    def verifiable(self, drafts: list[int]) -> tuple[list[int], tuple[bytes, ...]]:
        """Returns the leading drafts that cannot end the request and that its grammar allows, and each row's mask."""
        room = max(self.length_limit - len(self.token_ids) - 1, 0)
        drafts = list(takewhile(lambda draft: draft not in self.request.stop_ids, drafts[:room]))
        if self.matcher is None or not drafts or self.matcher.free_tokens() > len(drafts):
            return drafts, ()
        masks = [self.matcher.allowed()]
        for draft in drafts:
            if not (is_allowed(masks[-1], draft) and self.matcher.accept(draft)):
                break
            masks.append(self.matcher.allowed())
        self.matcher.take_back(len(masks) - 1)
        return drafts[: len(masks) - 1], tuple(masks)

    def append_token(self, token_id: int, logprobs: Logprobs | None) -> RequestOutput:
        """Takes the next sampled token, checks the stop conditions, and returns what is to be reported."""
        scoring, self.scoring = self.scoring, None
        scores = scoring.unreported if scoring else None
        cached, self.num_cached_tokens = self.num_cached_tokens or 0, 0
        if token_id == NOT_FINITE or (scoring and not scoring.finite):
            return RequestOutput(self.request.id, [], finish_reason="error", error=NOT_FINITE_ERROR)
        table = None if logprobs is None else LogprobTable(len(logprobs.top))
        if len(self.token_ids) >= self.length_limit:  # The prompt left no room for an output.
            return RequestOutput(self.request.id, [], table, scores, "length", None, cached)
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
        return RequestOutput(self.request.id, [token_id], table, scores, reason, None, cached)

    def extend_output(self, output: RequestOutput, token_id: int, logprobs: Logprobs | None) -> None:
        """Takes a further token of the same step into `output`, unless the request has finished."""
        if output.finish_reason:
            return
        more = self.append_token(token_id, logprobs)
        output.token_ids += more.token_ids
        output.finish_reason, output.error = more.finish_reason, more.error
        if output.logprobs and more.logprobs:
            output.logprobs.extend(more.logprobs)
