"""This module gives each metric's name, meaning and source. A name is vLLM's where vLLM has one that means the same."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from kimi_launch.orchestrator.monitoring.request_counts import RequestCounts
from kimi_launch.orchestrator.monitoring.traffic import Durations, Traffic

Kind = Literal["counter", "gauge", "histogram"]

INSTANCE_STATES = ("starting", "serving", "draining", "restarting", "failed", "stopping")


@dataclass(frozen=True, slots=True)
class Reading:
    """A reading is the current value of one metric with one set of labels."""

    kind: Kind
    name: str  # A counter's name lacks its `_total`.
    meaning: str
    labels: dict[str, str]
    value: float  # For a histogram, this is the sum.
    counts: tuple[int, ...] = ()  # Only a histogram has these, as in `Durations`.


def read_metrics(
    model_name: str, traffic: Traffic, requests: RequestCounts, unlogged: int, status: dict[str, Any] | None
) -> list[Reading]:
    readings = [*_of_traffic(traffic), *_of_requests(requests, unlogged)]
    if status is not None:
        readings += [*_of_engines(status), *_of_fleet(status), *_of_cache(status["cache"]), *_of_ranks(status["ranks"])]
    for reading in readings:
        reading.labels["model_name"] = model_name
    return readings


def share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def _of_traffic(traffic: Traffic) -> Iterator[Reading]:
    yield _counter("vllm:prompt_tokens", "Prompt tokens, cached or not.", traffic.prompt_tokens)
    yield _counter("vllm:prompt_tokens_cached", "Prompt tokens that were not computed.", traffic.cached_tokens)
    yield _counter("vllm:prefix_cache_queries", "Prompt tokens looked up in the cache.", traffic.queried_tokens)
    yield _counter("vllm:generation_tokens", "Generated tokens.", traffic.generated_tokens)
    for reason, count in traffic.finished.items():
        yield _counter("vllm:request_success", "Finished sequences.", count, finished_reason=reason)
    yield _histogram("vllm:request_queue_time_seconds", "From submission to the first step.", traffic.queue)
    yield _histogram("vllm:time_to_first_token_seconds", "From submission to the first token.", traffic.first_token)
    yield _histogram("vllm:inter_token_latency_seconds", "Between a sequence's outputs.", traffic.between_outputs)
    yield _histogram(
        "vllm:request_time_per_output_token_seconds", "A sequence's mean wait for a later token.", traffic.per_token
    )
    yield _histogram("vllm:e2e_request_latency_seconds", "From submission to the last token.", traffic.end_to_end)


def _of_requests(requests: RequestCounts, unlogged: int) -> Iterator[Reading]:
    """As in vLLM, `status` is a class such as `4xx`. The status itself is in `code`."""
    for (route, method, code), count in requests.by_status.items():
        labels = {"handler": route, "method": method, "status": f"{str(code)[0]}xx", "code": code}
        yield _counter("http_requests", "Finished HTTP requests, but for polling.", count, **labels)
    for name, tokens in requests.tokens.items():
        for kind, count in tokens.items():
            yield _counter("kimi:key_tokens", "Tokens of finished requests, by key.", count, key_name=name, kind=kind)
    yield _counter("kimi:unlogged_requests", "Requests whose line could not be written.", unlogged)


def _of_engines(status: dict[str, Any]) -> Iterator[Reading]:
    yield _gauge("kimi:healthy", "1 while /health answers 200.", status["trouble"] is None)
    yield _counter("kimi:restarts", "Restarts of the ranks.", status["restarts"])
    yield _counter("kimi:non_finite_failures", "Steps with non-finite logits.", status["non_finite_failures"])
    yield _gauge("kimi:kernel_fallbacks", "Fallbacks in force, as /status lists.", len(status["kernel_fallbacks"]))
    for replica in status["replicas"]:
        engine = replica["replica"]
        yield _gauge("vllm:num_requests_running", "Sequences in the batch.", replica["running"], engine=engine)
        yield _gauge("vllm:num_requests_waiting", "Sequences in the queue.", replica["waiting"], engine=engine)
        yield _counter(
            "vllm:num_preemptions", "Sequences put back in the queue.", replica["preemptions"], engine=engine
        )
        yield _counter(
            "kimi:recomputed_tokens", "Tokens that preemptions lost.", replica["recomputed_tokens"], engine=engine
        )
    drafting = status["speculation"]
    yield _counter("vllm:spec_decode_num_drafts", "Drafts verified.", drafting["verifications"])
    yield _counter("vllm:spec_decode_num_draft_tokens", "Tokens drafted.", drafting["drafted_tokens"])
    yield _counter("vllm:spec_decode_num_accepted_tokens", "Drafted tokens accepted.", drafting["accepted_tokens"])


def _of_fleet(status: dict[str, Any]) -> Iterator[Reading]:
    """An instance's label is `instance_index`, because Prometheus puts the scraped address in `instance`."""
    yield _counter("kimi:resumed_requests", "Sequences sent on after losing an instance.", status["resumed_requests"])
    yield _gauge("kimi:paused_requests", "Sequences that wait for an instance to serve.", status["paused_requests"])
    yield _counter("kimi:handed_over_requests", "Prompts prefilled apart.", status["handed_over_requests"])
    yield _counter("kimi:failed_handovers", "Handovers that cost a recompute.", status["failed_handovers"])
    yield _counter("kimi:transferred_tokens", "Tokens read from the prefill side.", status["transferred_tokens"])
    labels = [{"instance_index": each["instance"], "instance_role": each["role"]} for each in status["instances"]]
    for instance, own in zip(status["instances"], labels, strict=True):
        for state in INSTANCE_STATES:
            yield _gauge("kimi:instance_state", "1 for its state.", instance["state"] == state, **own, state=state)
        yield _counter("kimi:instance_restarts", "An instance's restarts.", instance["restarts"], **own)
        yield _counter("kimi:instance_served_requests", "Sequences that it served.", instance["served"], **own)
    for replica in status["replicas"]:
        own = labels[replica["instance"]]
        yield _gauge("kimi:engine_info", "Names a replica's instance.", 1, engine=replica["replica"], **own)
    for rank in status["ranks"]:
        yield _gauge("kimi:rank_info", "Names a rank's instance.", 1, rank=rank["rank"], **labels[rank["instance"]])


def _of_cache(cache: dict[str, Any]) -> Iterator[Reading]:
    device, host = cache["device"], cache["host"]
    usage = share(device["running_bytes"], device["capacity_bytes"])
    yield _gauge("vllm:kv_cache_usage_perc", "Share of the device cache that running sequences hold, 0 to 1.", usage)
    yield _counter("vllm:prefix_cache_hits", "Tokens found in the device tier.", device["hit_tokens"])
    yield _counter("vllm:external_prefix_cache_hits", "Tokens of hits that needed the host tier.", host["hit_tokens"])
    for tier in ("device", "host"):
        yield _gauge("kimi:cache_used_bytes", "In use, or kept for reuse.", cache[tier]["used_bytes"], tier=tier)
        yield _gauge("kimi:cache_capacity_bytes", "The tier's size.", cache[tier]["capacity_bytes"], tier=tier)


def _of_ranks(ranks: list[dict[str, Any]]) -> Iterator[Reading]:
    for rank in ranks:
        if rank["node"] is None:  # not placed yet
            continue
        labels = {"rank": rank["rank"], "node": rank["node"], "role": rank["role"]}
        for key, meaning in (
            ("memory_bytes", "A rank's memory."),
            ("predicted_memory_bytes", "A rank's memory, as preflight predicted it."),
            ("weights_bytes", "A rank's weights."),
            ("cache_bytes", "A rank's device cache."),
        ):
            yield _gauge(f"kimi:rank_{key}", meaning, rank[key], **labels)


def _counter(name: str, meaning: str, value: float, **labels: object) -> Reading:
    return Reading("counter", name, meaning, _as_text(labels), float(value))


def _gauge(name: str, meaning: str, value: float, **labels: object) -> Reading:
    return Reading("gauge", name, meaning, _as_text(labels), float(value))


def _histogram(name: str, meaning: str, durations: Durations) -> Reading:
    return Reading("histogram", name, meaning, {}, durations.sum_s, tuple(durations.counts))


def _as_text(labels: dict[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in labels.items()}
