"""This module turns a run into figures. Their names are the keys of the report's JSON."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from kimi_launch.orchestrator.workloads.run import Run
from kimi_launch.orchestrator.workloads.service import Exchange

Outcome = Literal["answered", "unfinished", "refused", "failed"]
Percentiles = dict[str, float | None]

OUTCOMES: tuple[Outcome, ...] = ("answered", "unfinished", "refused", "failed")
TIERS = ("device", "host")


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestFigures:
    """These are one request's figures. One that the run cut short counts its wait until then."""

    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    first_token_s: float | None
    longest_gap_s: float | None
    tokens_per_s: float | None  # after its first chunk
    sent_s: float  # after the start of the measured window
    outcome: Outcome
    refused: bool
    error: str | None


@dataclass(frozen=True, kw_only=True)
class Figures:
    """These are a run's figures. One is None if there was nothing to measure, or the service does not count it."""

    duration_s: float
    hit_rate: float | None
    ideal_hit_rate: float | None
    hit_rate_by_tier: dict[str, float] | None
    prefilled_over_new_tokens: float | None
    output_tokens_per_s: float | None
    output_tokens_per_s_per_gpu: float | None
    first_token_s: Percentiles
    tokens_per_s_per_user: Percentiles
    longest_gap_s: Percentiles
    preemptions: int | None
    answered: int
    unfinished: int
    refused: int
    failed: int
    errors: dict[str, int]
    requests: list[RequestFigures]


def summarise(run: Run, gpus: int | None) -> Figures:
    requests = [_of_request(each, run) for each in run.exchanges]
    outcomes = Counter(each.outcome for each in requests)
    # What a request found cached is known only once it has stopped waiting.
    settled = [each for each in run.exchanges if each.first_s is not None or each.ended_s is not None]
    prompt_tokens = sum(each.prompt_tokens for each in settled)
    hit_rate = _ratio(sum(each.cached_tokens for each in settled), prompt_tokens)
    tokens_per_s = _ratio(run.counters["output_tokens"], run.duration_s)
    return Figures(
        duration_s=run.duration_s,
        hit_rate=hit_rate,
        ideal_hit_rate=_ratio(sum(each.reusable_tokens for each in settled), prompt_tokens),
        hit_rate_by_tier=_by_tier(hit_rate, run.counters),
        prefilled_over_new_tokens=_prefilled_over_new(run),
        output_tokens_per_s=tokens_per_s,
        output_tokens_per_s_per_gpu=tokens_per_s / gpus if tokens_per_s is not None and gpus else None,
        first_token_s=_percentiles([each.first_token_s for each in requests], (50, 90, 99)),
        tokens_per_s_per_user=_percentiles([each.tokens_per_s for each in requests], (10, 50, 90)),
        longest_gap_s=_percentiles([each.longest_gap_s for each in requests], (50, 90, 99)),
        preemptions=run.counters.get("preemptions"),
        answered=outcomes["answered"],
        unfinished=outcomes["unfinished"],
        refused=outcomes["refused"],
        failed=outcomes["failed"],
        errors=dict(Counter(each.error for each in requests if each.error is not None).most_common()),
        requests=requests,
    )


def _outcome(exchange: Exchange) -> Outcome:
    if exchange.refused:
        return "refused"
    if exchange.error is not None:
        return "failed"
    return "unfinished" if exchange.ended_s is None else "answered"


def _of_request(exchange: Exchange, run: Run) -> RequestFigures:
    outcome = _outcome(exchange)
    first_token_s = longest_gap_s = tokens_per_s = None
    if outcome in ("answered", "unfinished"):
        if exchange.first_s is None or exchange.last_s is None:
            first_token_s = run.stopped_s - exchange.sent_s
        else:
            until_s = exchange.last_s if outcome == "answered" else max(run.stopped_s, exchange.last_s)
            first_token_s = exchange.first_s - exchange.sent_s
            longest_gap_s = max(exchange.longest_gap_s, until_s - exchange.last_s)
            tokens_per_s = _ratio(exchange.output_tokens - exchange.first_chunk_tokens, until_s - exchange.first_s)
    return RequestFigures(
        prompt_tokens=exchange.prompt_tokens,
        cached_tokens=exchange.cached_tokens,
        output_tokens=exchange.output_tokens,
        first_token_s=first_token_s,
        longest_gap_s=longest_gap_s,
        tokens_per_s=tokens_per_s,
        sent_s=exchange.sent_s - run.start_s,
        outcome=outcome,
        refused=exchange.refused,
        error=exchange.error,
    )


def _by_tier(hit_rate: float | None, counters: Counter[str]) -> dict[str, float] | None:
    """Splits the hit rate as the service's own counters split its hits."""
    if hit_rate is None or not any(f"{tier}_hit_tokens" in counters for tier in TIERS):
        return None
    hits = {tier: counters[f"{tier}_hit_tokens"] for tier in TIERS}
    if hit_rate and not any(hits.values()):
        return None
    return {tier: hit_rate * tokens / (sum(hits.values()) or 1) for tier, tokens in hits.items()}


def _prefilled_over_new(run: Run) -> float | None:
    prefilled = [each for each in run.exchanges if each.first_s is not None]
    missed = sum(each.prompt_tokens - each.cached_tokens for each in prefilled)
    return _ratio(missed + run.counters["recomputed_tokens"], sum(each.new_tokens for each in prefilled))


def _percentiles(values: Sequence[float | None], ranks: Sequence[int]) -> Percentiles:
    known = [value for value in values if value is not None]
    return {f"p{rank}": float(np.percentile(known, rank)) if known else None for rank in ranks}


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole > 0 else None
