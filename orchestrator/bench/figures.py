"""This module summarises the requests of one concurrency as TTFT, inter-token latency and throughput."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from kimi_launch.orchestrator.bench.users import Exchange


@dataclass(frozen=True)
class Spread:
    """A spread is the median and the 99th percentile of a latency."""

    median: float
    p99: float


@dataclass(frozen=True, kw_only=True)
class Level:
    """A level holds the results at one concurrency. A figure is None if there was nothing to measure.

    Failed requests add to the duration and to nothing else.
    """

    concurrency: int
    requests: int
    failed: int
    errors: dict[str, int]
    duration_s: float
    output_tokens: int
    time_to_first_token_s: Spread | None
    time_between_tokens_s: Spread | None
    tokens_per_s_per_user: float | None  # the median request's, after its first chunk
    tokens_per_s: float
    tokens_per_s_per_gpu: float | None


def summarise(exchanges: Sequence[Exchange], concurrency: int, gpus: int | None) -> Level:
    answered = [each for each in exchanges if each.error is None]
    duration = max(each.ended for each in exchanges) - min(each.sent for each in exchanges)
    output_tokens = sum(each.tokens for each in answered)
    gaps = [gap for each in answered for gap in _gaps(each)]
    rates = [len(own) / sum(own) for own in map(_gaps, answered) if sum(own)]
    return Level(
        concurrency=concurrency,
        requests=len(exchanges),
        failed=len(exchanges) - len(answered),
        errors=dict(Counter(each.error for each in exchanges if each.error is not None).most_common()),
        duration_s=duration,
        output_tokens=output_tokens,
        time_to_first_token_s=_spread([each.chunks[0][0] - each.sent for each in answered]),
        time_between_tokens_s=_spread(gaps),
        tokens_per_s_per_user=float(np.median(rates)) if rates else None,
        tokens_per_s=output_tokens / duration,
        tokens_per_s_per_gpu=output_tokens / duration / gpus if gpus else None,
    )


def _gaps(exchange: Exchange) -> list[float]:
    """Returns a wait for each token after the first chunk. A chunk's tokens share the wait for it."""
    return [(now - then) / tokens for (then, _), (now, tokens) in pairwise(exchange.chunks) for _ in range(tokens)]


def _spread(values: Sequence[float]) -> Spread | None:
    return Spread(*map(float, np.percentile(values, [50, 99]))) if values else None
