"""This module defines what is noted about one HTTP request, for the request log, the metrics and the trace."""

import time
from dataclasses import dataclass, field

CLIENT_LEFT = 499  # nginx's status for a client that left before the reply began


@dataclass(slots=True, kw_only=True)
class RequestRecord:
    """A record is filled in while its request is served. Of the client's own text, it holds only the id."""

    request_id: str
    traceparent: str | None = None
    trace_id: str | None = None
    method: str = "other"
    route: str = "none"  # a route's pattern, never the path that was asked for
    key_name: str | None = None
    status: int | None = None
    client_left: bool = False
    stream: bool = False

    error_status: int | None = None  # A stream that fails has had the status 200, and this is the one of its error.
    error_code: str | None = None
    error_param: str | None = None

    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    finish_reasons: dict[str, int] = field(default_factory=dict)  # sequences, by reason

    arrived_at: float = field(default_factory=time.time)
    _clock_at_arrival: float = field(default_factory=time.perf_counter)
    prepare_s: float | None = None  # from the arrival until the first sequence was submitted
    queue_s: float | None = None  # of the sequence that answered first
    first_token_s: float | None = None  # from the arrival, as is the total
    total_s: float = 0.0

    def elapsed_s(self) -> float:
        return time.perf_counter() - self._clock_at_arrival
