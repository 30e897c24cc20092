"""A request's progress, as its replica's scheduler keeps it."""

import math

from kimi_launch.workers.engine.messages import FinishReason, Logprobs, Output, Request
from kimi_launch.workers.engine.plan import NOT_FINITE
from kimi_launch.workers.spec.cache import RESERVED


class Sequence:
    __slots__ = ("cached", "length_limit", "pages", "prompt_logprobs", "request", "slot", "token_ids")

    def __init__(self, request: Request, max_seq_len: int) -> None:
        self.request = request
        self.token_ids = list(request.prompt)  # then the output
        self.length_limit = min(len(request.prompt) + request.max_tokens, max_seq_len)
        self.cached = 0  # tokens that the caches have seen
        self.slot = RESERVED
        self.pages: list[int] = []
        # Gathered over the prefill chunks; None once reported, or if not asked for.
        self.prompt_logprobs: list[Logprobs] | None = [] if request.score_prompt else None

    @property
    def output_ids(self) -> list[int]:
        return self.token_ids[len(self.request.prompt) :]

    def forget_cache(self) -> None:
        self.cached, self.slot, self.pages = 0, RESERVED, []
        if self.prompt_logprobs:
            self.prompt_logprobs = []

    def extend(self, token_id: int, logprobs: Logprobs | None) -> Output:
        """Take the token sampled after the last one."""
        scores, self.prompt_logprobs = self.prompt_logprobs, None
        if token_id == NOT_FINITE or (scores and not all(math.isfinite(score.chosen) for score in scores)):
            return Output(self.request.id, [], finish_reason="error", error="the model's logits were not finite")
        if len(self.token_ids) >= self.length_limit:
            return Output(self.request.id, [], None if logprobs is None else [], scores, "length")
        self.token_ids.append(token_id)
        reason: FinishReason | None = None
        if token_id in self.request.stop_ids:
            reason = "stop"
        elif len(self.token_ids) == self.length_limit:
            reason = "length"
        return Output(self.request.id, [token_id], None if logprobs is None else [logprobs], scores, reason)
