"""This module times and counts sequences as their outputs pass."""

from bisect import bisect_left
from time import perf_counter

from kimi_launch.orchestrator.backend import OutputListener
from kimi_launch.orchestrator.monitoring.request_record import RequestRecord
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
        self.queue = Durations()
        self.first_token = Durations()
        self.between_outputs = Durations()
        self.per_token = Durations()
        self.end_to_end = Durations()


class SequenceMeter:
    """A meter adds one sequence's outputs to the traffic, and passes them on to their listener."""

    __slots__ = (
        "_began",
        "_ended",
        "_first",
        "_later_tokens",
        "_latest",
        "_listener",
        "_prefilled",
        "_record",
        "_request",
        "_traffic",
    )

    def __init__(self, traffic: Traffic, record: RequestRecord, request: Request, listener: OutputListener) -> None:
        self._traffic = traffic
        self._record = record
        self._request = request
        self._listener = listener
        self._began = self._first = self._latest = perf_counter()
        self._later_tokens = 0
        self._prefilled = self._ended = False

    def add(self, output: RequestOutput) -> bool:
        if not self._prefilled:
            self._count_first(output)
        elif count := len(output.token_ids):
            traffic, now = self._traffic, perf_counter()
            traffic.between_outputs.add(now - self._latest)
            traffic.generated_tokens += count
            traffic.later_tokens += count
            self._later_tokens += count
            self._latest = now
        wants_more = self._listener.add(output)
        if output.finish_reason or not wants_more:
            self.end(output.finish_reason or "stop")  # Only the listener sees a stop string.
        return wants_more

    def fail(self, error: Exception) -> None:
        self.end("error")
        self._listener.fail(error)

    def end(self, reason: str) -> None:
        """Counts the sequence as finished, unless it has been already."""
        if self._ended:
            return
        self._ended = True
        self._traffic.finished[reason] += 1
        if reason in ("stop", "length"):
            self._traffic.end_to_end.add(perf_counter() - self._began)
            if self._later_tokens:
                self._traffic.per_token.add((self._latest - self._first) / self._later_tokens)

    def _count_first(self, output: RequestOutput) -> None:
        """Counts the prompt and the first tokens, if this output ends the prefill."""
        if output.finish_reason == "error" or not (output.token_ids or output.finish_reason):
            return
        traffic, prompt_tokens = self._traffic, len(self._request.prompt)
        self._prefilled = True
        traffic.prompt_tokens += prompt_tokens
        traffic.cached_tokens += output.cached_tokens
        if not self._request.score_prompt:
            traffic.queried_tokens += prompt_tokens
        now, record = perf_counter(), self._record
        # The leader times only the prefill, so that the rest takes in every wait, here and there, by one clock.
        queue_s = max(now - self._began - (output.prefill_s or 0.0), 0.0)
        traffic.queue.add(queue_s)
        if record.queue_s is None:
            record.queue_s = queue_s
        if output.token_ids:
            self._first = self._latest = now
            record.first_token_s = record.first_token_s or record.elapsed_s()
            traffic.first_token.add(self._first - self._began)
            traffic.generated_tokens += len(output.token_ids)
