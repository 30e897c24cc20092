"""This module times and counts sequences as their outputs pass."""

import asyncio
from bisect import bisect_left
from collections.abc import AsyncGenerator
from contextlib import aclosing
from time import perf_counter

from kimi_launch.workers.messages import Request, RequestOutput

# The buckets' upper bounds, in seconds, run from a GPU's decode step to the prefill of a million tokens.
BOUNDS = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.025, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 640.0, 2560.0),
)


class Durations:
    """This histogram has no lock, so only the event loop's thread may use it."""

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)  # not cumulative; the last has no upper bound
        self.sum_s = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.sum_s += seconds


class Traffic:
    """`Traffic` holds the token counts and latencies since the start. Each of a request's `n` answers counts alone."""

    def __init__(self) -> None:
        self.prompt_tokens = 0
        self.queried_tokens = 0  # of prompts that may take from the cache
        self.cached_tokens = 0
        self.generated_tokens = 0
        self.later_tokens = 0  # those whose waits make up `between_outputs`
        self.finished = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self.first_token = Durations()
        self.between_outputs = Durations()
        self.per_token = Durations()
        self.end_to_end = Durations()

    async def metered(
        self, request: Request, outputs: AsyncGenerator[RequestOutput, None]
    ) -> AsyncGenerator[RequestOutput, None]:
        began = first = latest = perf_counter()
        tokens = later_tokens = 0
        prefilled = False
        reason = "abort"
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    if not prefilled and output.finish_reason != "error" and (output.token_ids or output.finish_reason):
                        prefilled = True
                        self._count_prompt(request, output)
                    if count := len(output.token_ids):
                        now = perf_counter()
                        if tokens:
                            self.between_outputs.add(now - latest)
                            self.later_tokens += count
                            later_tokens += count
                        else:
                            self.first_token.add(now - began)
                            first = now
                        latest = now
                        tokens += count
                        self.generated_tokens += count
                    if output.finish_reason:
                        reason = output.finish_reason
                    yield output
        except GeneratorExit:
            # A reader that has met a stop string closes us too, but only a client's leaving cancels its task.
            task = asyncio.current_task()
            if reason == "abort" and task is not None and not task.cancelling():
                reason = "stop"
            raise
        except Exception:
            reason = "error"
            raise
        finally:
            self.finished[reason] += 1
            if reason in ("stop", "length"):
                self.end_to_end.add(perf_counter() - began)
                if later_tokens:
                    self.per_token.add((latest - first) / later_tokens)

    def _count_prompt(self, request: Request, first: RequestOutput) -> None:
        self.prompt_tokens += len(request.prompt)
        self.cached_tokens += first.cached_tokens
        if not request.score_prompt:
            self.queried_tokens += len(request.prompt)
