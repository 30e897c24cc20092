"""A request's progress, as its replica's scheduler keeps it."""

import math
from itertools import takewhile

from kimi_launch.workers.kv_cache.hashing import BlockHasher
from kimi_launch.workers.messages import NOT_FINITE_ERROR, FinishReason, Logprobs, Request, RequestOutput
from kimi_launch.workers.scheduler.grammar import Matcher
from kimi_launch.workers.scheduler.spec_decode import RequestSpecState
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import NOT_FINITE


class RequestState:
    __slots__ = (
        "cached_tokens",
        "drafting",
        "hasher",
        "length_limit",
        "matcher",
        "prompt_logprobs",
        "request",
        "token_ids",
    )

    def __init__(self, request: Request, settings: EngineSettings) -> None:
        self.request = request
        self.token_ids = list(request.prompt)  # then the output
        self.length_limit = min(len(request.prompt) + request.max_tokens, settings.max_seq_len)
        self.hasher = BlockHasher(settings.tokens_per_block, request.cache_salt, request.images)
        self.cached_tokens: int | None = None  # the hit with which it first ran
        self.matcher: Matcher | None = None  # from the first step on, if the request has a constraint
        self.drafting: RequestSpecState | None = None  # likewise, if the engine drafts
        # Gathered over the prefill chunks; None once reported, or if not asked for.
        self.prompt_logprobs: list[Logprobs] | None = [] if request.score_prompt else None

    @property
    def output_ids(self) -> list[int]:
        return self.token_ids[len(self.request.prompt) :]

    def verifiable(self, drafts: list[int]) -> tuple[list[int], tuple[bytes, ...]]:
        """The drafts that cannot end the request and that its grammar allows, with the mask for each row."""
        room = max(self.length_limit - len(self.token_ids) - 1, 0)
        drafts = list(takewhile(lambda draft: draft not in self.request.stop_ids, drafts[:room]))
        if self.matcher is None or not drafts:
            return drafts, ()
        masks = [self.matcher.allowed()]
        for draft in drafts:
            if not (masks[-1][draft // 8] >> draft % 8 & 1 and self.matcher.accept(draft)):
                break
            masks.append(self.matcher.allowed())
        self.matcher.take_back(len(masks) - 1)
        return drafts[: len(masks) - 1], tuple(masks)

    def extend_by(self, token_ids: list[int], logprobs: dict[int, Logprobs], first_row: int) -> RequestOutput:
        """Take a step's tokens. Only the last can end the request, unless it fails."""
        output = self.extend(token_ids[0], logprobs.get(first_row))
        for row, token_id in enumerate(token_ids[1:], first_row + 1):
            if output.finish_reason:
                break
            more = self.extend(token_id, logprobs.get(row))
            output.token_ids += more.token_ids
            output.finish_reason, output.error = more.finish_reason, more.error
            if output.logprobs and more.logprobs:
                output.logprobs += more.logprobs
        return output

    def extend(self, token_id: int, logprobs: Logprobs | None) -> RequestOutput:
        """Take the token sampled after the last one."""
        scores, self.prompt_logprobs = self.prompt_logprobs, None
        cached, self.cached_tokens = self.cached_tokens or 0, 0
        if token_id == NOT_FINITE or (scores and not all(math.isfinite(score.chosen) for score in scores)):
            return RequestOutput(self.request.id, [], finish_reason="error", error=NOT_FINITE_ERROR)
        if len(self.token_ids) >= self.length_limit:
            return RequestOutput(self.request.id, [], None if logprobs is None else [], scores, "length", None, cached)
        if self.matcher and not self.matcher.accept(token_id):
            return RequestOutput(self.request.id, [], finish_reason="error", error=self.matcher.failure())
        self.token_ids.append(token_id)
        reason: FinishReason | None = None
        if token_id in self.request.stop_ids:
            reason = "stop"
        elif len(self.token_ids) == self.length_limit:
            reason = "length"
        return RequestOutput(
            self.request.id, [token_id], None if logprobs is None else [logprobs], scores, reason, None, cached
        )
