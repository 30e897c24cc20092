import asyncio
import json
import re
from importlib.resources import files
from pathlib import Path
from typing import get_args

import httpx
import pytest

from kimi_launch.orchestrator.backend import Unavailable
from kimi_launch.orchestrator.controller.instance import State
from kimi_launch.orchestrator.monitoring import monitor, request_counts
from kimi_launch.orchestrator.monitoring.history import SPAN_S, History
from kimi_launch.orchestrator.monitoring.request_record import RequestRecord
from kimi_launch.orchestrator.monitoring.traffic import Traffic
from kimi_launch.workers.messages import RequestOutput
from tests.orchestrator.server.harness import EOS, HANG, serving, status_report, wait_until
from tests.support.deployments.metrics import Scrape

NAME = 'a "model"\\ with\nbreaks'
KEY = "sesame"
METRIC = re.compile(r"\b(?:(?:vllm|kimi):|http_requests)\w+")


def scrape(api):
    api.get("/overview").raise_for_status()  # waits for the first sample
    return Scrape(api.get("/metrics"))


def finished(api):
    return {reason: count for reason, count in api.get("/overview").json()["totals"]["finished"].items() if count}


def test_tokens_and_times_of_outputs_that_hold_several_tokens(api):
    api.backend.play(b"ab", b"cde", b"f", pause_s=0.06, cached_tokens=2)
    api.choice(prompt="Hello")
    metrics = scrape(api)
    expected = {
        "vllm:prompt_tokens_total": 5,
        "vllm:prompt_tokens_cached_total": 2,
        "vllm:prefix_cache_queries_total": 5,
        "vllm:generation_tokens_total": 6,
        "vllm:time_to_first_token_seconds_count": 1,
        "vllm:inter_token_latency_seconds_count": 2,
        "vllm:e2e_request_latency_seconds_count": 1,
    }
    assert {name: metrics.value(name, model_name=NAME) for name in expected} == expected
    gaps_s = metrics.value("vllm:inter_token_latency_seconds_sum")
    assert 0.12 <= gaps_s <= metrics.value("vllm:e2e_request_latency_seconds_sum")
    assert metrics.value("vllm:request_time_per_output_token_seconds_sum") == pytest.approx(gaps_s / 4)
    assert [metrics.value("vllm:inter_token_latency_seconds_bucket", le=le) for le in ("0.05", "+Inf")] == [0, 2]


def test_a_scored_prompt_has_no_first_token_and_asks_nothing_of_the_cache(api):
    api.choice(prompt="Hello", echo=True, logprobs=1, max_tokens=0)
    metrics = scrape(api)
    assert metrics.value("vllm:prompt_tokens_total") == 5
    assert metrics.value("vllm:prefix_cache_queries_total") == 0
    assert metrics.value("vllm:time_to_first_token_seconds_count") == 0


@pytest.mark.parametrize(
    ("script", "fields", "reason"),
    [
        ([b"a", b"b"], {}, "length"),
        ([b"a", [EOS]], {}, "stop"),
        ([b"a", b"b", HANG], {"stop": "b"}, "stop"),
        ([b"a", "no good"], {}, "error"),
        ([b"a", Unavailable("rank 1 died")], {}, "error"),
    ],
)
def test_finish_reasons(api, script, fields, reason):
    api.backend.play(*script)
    api.complete(**fields)
    assert finished(api) == {reason: 1}
    metrics = scrape(api)
    assert metrics.value("vllm:request_success_total", finished_reason=reason) == 1
    assert metrics.value("vllm:e2e_request_latency_seconds_count") == (reason != "error")


def test_a_client_that_leaves_aborts_each_of_its_sequences(api):
    api.backend.play(b"a", HANG)
    with api.stream("POST", "/v1/completions", json={"prompt": "Hi", "n": 2, "stream": True}) as response:
        next(response.iter_lines())
    wait_until(lambda: finished(api) == {"abort": 2})
    assert len(api.backend.cancelled) == 2


def test_http_statuses_are_counted_under_labels_that_no_client_chooses(api):
    api.backend.play(b"a", "no good")
    api.complete(stream=True)
    for number in range(3):
        api.complete(n=0)
        api.get(f"/v1/models/name-{number}")
        api.request(f"METHOD{number}", f"/path-{number}")
    api.post("/v1/messages", headers={"Authorization": "Bearer wrong"})
    samples = [each for each in scrape(api).samples if each.name == "http_requests_total"]
    assert {tuple(map(each.labels.get, ("method", "handler", "status", "code"))): each.value for each in samples} == {
        ("POST", "/v1/completions", "2xx", "200"): 1,
        ("POST", "/v1/completions", "4xx", "400"): 3,
        ("GET", "/v1/models/{name}", "4xx", "404"): 3,
        ("other", "none", "4xx", "404"): 3,
        ("POST", "/v1/messages", "4xx", "401"): 1,
    }
    assert api.get("/overview").json()["totals"]["failed_requests"] == {"400": 3, "401": 1, "404": 6, "500": 1}


def test_tokens_by_key_are_those_of_the_usage(api):
    api.backend.play(b"ab", b"cde", cached_tokens=2)
    usage = api.complete(prompt="Hello", n=2, stop="d").json()["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (5, 8)
    assert [scrape(api).value("kimi:key_tokens_total", kind=kind) for kind in ("prompt", "cached", "output")] == [
        5,
        2,
        8,
    ]


def test_the_names_of_keys_are_bounded(monkeypatch):
    monkeypatch.setattr(request_counts, "MAX_KEY_NAMES", 2)
    counts = request_counts.RequestCounts()
    for name in "abcda":
        counts.add(RequestRecord(request_id="id", key_name=name, queue_s=0.0, output_tokens=1))
    assert {name: tokens["output"] for name, tokens in counts.tokens.items()} == {"a": 2, "b": 1, "(other)": 2}


def test_queue_time_is_the_wait_for_the_first_token_less_the_prefill(api, logged):
    def answer_late(request, listener):
        output = RequestOutput(request.id, [65], finish_reason="length", prefill_s=0.02)
        return asyncio.get_running_loop().call_later(0.05, listener.add, output).cancel

    api.backend.submit = answer_late
    api.choice()
    metrics = scrape(api)
    queue_s = metrics.value("vllm:request_queue_time_seconds_sum")
    assert queue_s == pytest.approx(metrics.value("vllm:time_to_first_token_seconds_sum") - 0.02)
    assert logged(1)[0]["queue_s"] == pytest.approx(queue_s, abs=1e-6)


def test_the_status_becomes_gauges_and_counters(api):
    metrics = scrape(api)
    expected = {
        "kimi:healthy": 1,
        "kimi:restarts_total": 2,
        "kimi:non_finite_failures_total": 1,
        "kimi:kernel_fallbacks": 1,
        "vllm:num_requests_running": 3,
        "vllm:num_requests_waiting": 5,
        "vllm:num_preemptions_total": 7,
        "kimi:recomputed_tokens_total": 900,
        "vllm:kv_cache_usage_perc": 0.25,
        "vllm:prefix_cache_hits_total": 640,
        "vllm:external_prefix_cache_hits_total": 128,
        "vllm:spec_decode_num_drafts_total": 50,
        "vllm:spec_decode_num_draft_tokens_total": 200,
        "vllm:spec_decode_num_accepted_tokens_total": 150,
    }
    assert {name: metrics.value(name) for name in expected} == expected
    assert metrics.value("kimi:cache_used_bytes", tier="host") == 8 << 30
    assert metrics.value("kimi:cache_capacity_bytes", tier="device") == 40 << 30
    assert metrics.value("kimi:rank_memory_bytes", rank="3", node="node-1", role="follower") == 153 << 30
    api.backend.reason = "rank 1 died"
    assert scrape(api).value("kimi:healthy") == 0


def test_instances_and_roles_are_named_without_a_new_label_on_older_series(fleet):
    metrics, decode = scrape(fleet), {"instance_index": "1", "instance_role": "decode"}
    states = {state: metrics.value("kimi:instance_state", **decode, state=state) for state in get_args(State)}
    assert states == dict.fromkeys(get_args(State), 0) | {"restarting": 1}
    assert metrics.value("kimi:instance_state", instance_role="prefill", state="serving") == 1
    assert metrics.value("kimi:instance_restarts_total", **decode) == 1
    assert metrics.value("kimi:instance_served_requests_total", **decode) == 12
    assert metrics.value("kimi:engine_info", engine="1", **decode) == 1
    assert metrics.value("kimi:rank_info", rank="2", **decode) == 1
    expected = {
        "kimi:resumed_requests_total": 4,
        "kimi:paused_requests": 6,
        "kimi:handed_over_requests_total": 10,
        "kimi:failed_handovers_total": 8,
        "kimi:transferred_tokens_total": 5000,
    }
    assert {name: metrics.value(name) for name in expected} == expected
    labels = {each.name: set(each.labels) - {"model_name"} for each in metrics.samples}
    assert labels["vllm:num_requests_running"] == {"engine"}
    assert labels["kimi:rank_memory_bytes"] == {"rank", "node", "role"}
    assert not any("instance" in names for names in labels.values())


def test_the_key_guards_all_but_health_and_the_empty_shell(api):
    with httpx.Client(base_url=api.base_url, trust_env=False) as stranger:
        paths = ("/metrics", "/overview", f"/overview?key={KEY}", "/health", "/")
        assert [stranger.get(path).status_code for path in paths] == [401, 401, 401, 200, 200]
        shell = stranger.get("/")
    assert not any(secret in shell.text for secret in (KEY, "breaks", "TEP4", "node-0"))
    assert shell.headers["content-security-policy"].startswith("default-src 'none'; script-src 'sha256-")


def test_watchers_do_not_make_it_ask_the_ranks(model, monkeypatch):
    monkeypatch.setattr(monitor, "SAMPLE_S", 60)
    with serving(model) as api:
        assert scrape(api).value("kimi:restarts_total") == 2
        api.backend.report["restarts"] = 3
        assert scrape(api).value("kimi:restarts_total") == 2
        assert api.get("/status").json()["restarts"] == 3


def test_sampling_outlives_a_failure_and_logs_it_once(model, caplog):
    calls = []

    def exporter(readings):
        calls.append(readings)
        if len(calls) <= 3:
            raise RuntimeError("no good")

    with serving(model, exporter=exporter):
        wait_until(lambda: len(calls) > 4)
    assert len([record for record in caplog.records if record.exc_info]) == 1


def test_history_holds_rates_and_means_for_a_bounded_time():
    history, traffic, status = History(), Traffic(), status_report()
    history.add(0, traffic, status)
    traffic.generated_tokens, traffic.later_tokens = 10, 8
    traffic.between_outputs.add(0.4)
    status["cache"]["host"]["hit_tokens"] += 64
    history.add(2, traffic, status)
    (point,) = history.points()
    expected = {"generated_per_s": 5, "per_token_s": 0.05, "first_token_s": None, "host_hits_per_s": 32}
    assert expected.items() <= point.items()
    history.add(SPAN_S + 3, traffic, status)
    assert [point["generated_per_s"] for point in history.points()] == [0]


def test_grafana_queries_only_metrics_that_exist(api):
    text = (files("kimi_launch.orchestrator.monitoring") / "assets/grafana.json").read_text()
    queries = [target["expr"] for panel in json.loads(text)["panels"] for target in panel["targets"]]
    assert all(METRIC.search(query) for query in queries)
    api.choice()
    metrics = scrape(api)
    assert set(METRIC.findall(text)) <= metrics.names
    assert set(re.findall(r"{{(\w+)}}", text)) - {"instance"} <= {
        key for each in metrics.samples for key in each.labels
    }


def test_the_docs_list_every_metric(api):
    api.choice()
    documented = set(METRIC.findall((Path(__file__).parents[3] / "docs/monitoring.md").read_text()))
    assert documented == {re.sub("_(bucket|count|sum)$", "", name) for name in scrape(api).names}
