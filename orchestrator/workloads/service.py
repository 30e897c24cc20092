"""A workload sends its requests to a service, which is a live server or a simulated deployment.

All times are the running event loop's, so the same workload runs against a real clock and a simulated one.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(slots=True)
class Exchange:
    """An exchange records one request and the arrival of its answer. A workload makes it, and a service fills it."""

    prompt_tokens: int
    sent_s: float
    cached_tokens: int = 0
    output_ids: list[int] = field(default_factory=list)  # The workload empties it once it has no use for them.
    output_tokens: int = 0
    first_s: float | None = None  # when the first chunk came
    first_chunk_tokens: int = 0
    last_s: float | None = None
    longest_gap_s: float = 0.0  # between two chunks
    error: str | None = None
    refused: bool = False  # The service turned it away, for the reason in `error`.
    # The workload sets these.
    reusable_tokens: int = 0  # They lie in whole blocks that an earlier prompt had.
    new_tokens: int = 0  # A perfect cache would have to prefill them.
    ended_s: float | None = None  # It stays None if the run ends first.

    def add_chunk(self, now_s: float, token_ids: list[int]) -> None:
        if self.last_s is None:
            self.first_s, self.first_chunk_tokens = now_s, len(token_ids)
        elif now_s - self.last_s > self.longest_gap_s:
            self.longest_gap_s = now_s - self.last_s
        self.last_s = now_s
        self.output_ids += token_ids
        self.output_tokens += len(token_ids)


class Service(Protocol):
    """A service answers prompts of token ids with exactly as many tokens as are asked for."""

    max_seq_len: int
    id_bound: int  # Prompts may use the ids below this.

    async def send(self, exchange: Exchange, prompt: list[int], max_tokens: int, session: str | None = None) -> None:
        """Returns when the answer has ended, failed or been refused. Cancelling it aborts the request.

        It records each chunk in `exchange` as it comes, so that a request which the run cuts short is still measured.
        """

    async def counters(self) -> Counter[str]:
        """Returns totals since the start, whose growth over the measured time goes into the report.

        Every service gives `output_tokens`, which includes those of unfinished answers. One that knows them also gives
        `device_hit_tokens`, `host_hit_tokens`, `preemptions`, and the `recomputed_tokens` that those cost.
        """
