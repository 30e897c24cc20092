"""One real deployment, as a browser, Prometheus and a collector of traces see it."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import httpx
import psutil
import pytest

from tests.orchestrator.server.harness import serving
from tests.support.deployments.browser import chromium, sign_in
from tests.support.deployments.collector import attributes, collecting
from tests.support.deployments.metrics import Scrape
from tests.support.deployments.prometheus import PANEL_QUERIES, RULES, documented_config, prometheus
from tests.support.deployments.server import served, wait_until

pytestmark = pytest.mark.whole_ray

KEY = "sesame"
REQUEST = {"prompt": list(range(40, 140)) * 2, "max_tokens": 12, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def key_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("key") / "key"
    path.write_text(KEY)
    return path


@pytest.fixture(scope="module")
def collector():
    with collecting() as collector:
        yield collector


@pytest.fixture(scope="module")
def server(key_file, collector):
    keys = (f"server.api_key_file={key_file}", f"server.otlp_traces_endpoint={collector.url}")
    quickly = {"RAY_metrics_report_interval_ms": "1000", "OTEL_BSP_SCHEDULE_DELAY": "200"}
    with served("mini", "instances=2", "tensor_parallel_size=1", *keys, env=quickly) as server:
        server.client.headers["Authorization"] = f"Bearer {KEY}"
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def ray_token_file(server):
    return Path(json.loads((server.run_dir / "endpoint.json").read_text())["dashboard_token_file"])


def ray_token(server):
    return ray_token_file(server).read_text().strip()


def open_actors(page, server):
    page.goto(f"{server.status()['dashboard_url']}/#/actors")
    page.get_by_role("dialog").locator("input").fill(ray_token(server))
    page.get_by_role("button", name="Submit").click()


@contextmanager
def under_load(server):
    done = threading.Event()

    def ask():
        while not done.is_set():
            server.client.post("/v1/completions", json=REQUEST).raise_for_status()

    client = threading.Thread(target=ask)
    client.start()
    try:
        yield
    finally:
        done.set()
        client.join()


@pytest.mark.browser
def test_rays_dashboard_names_every_rank_and_shows_its_log(browser, server):
    ranks, layout = server.status()["ranks"], server.status()["instances"][0]["layout"]
    assert [rank["instance"] for rank in ranks] == [0, 1]
    with browser.new_context() as context:
        page = context.new_page()
        open_actors(page, server)
        for rank in ranks:
            name = "instance {instance}, {layout} rank {rank} ({role}) on {node}".format(**rank, layout=layout)
            row = page.get_by_role("row").filter(has_text=name).filter(has_text="ALIVE").filter(has_not_text="holder")
            row.wait_for()
        row.get_by_role("link", name="Log").click()
        page.get_by_text(f"{name} is process {rank['pid']}").filter(visible=True).wait_for()


@pytest.mark.browser
def test_the_page_shows_two_instances_and_changes_under_load(browser, server):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(server.url)
        sign_in(page, KEY)
        page.locator("#state", has_text="serving").wait_for()
        assert page.locator("[data-rank]").count() == 2
        assert page.locator("[data-instance] .pill").all_inner_texts() == ["serving", "serving"]
        assert page.is_visible("#instances")
        changing = ("#generated", "#cached", "#instances", "#nodes")
        before = {part: page.inner_text(part) for part in changing}
        with under_load(server):
            for rate in ("#generated_per_s", "#per_token_s", "#device_hits_per_s"):
                page.locator(rate, has_text=re.compile("[1-9]")).wait_for()
            wait_until(lambda: all(page.inner_text(part) != before[part] for part in changing))
        assert page.locator("[data-series=per_token_s] .curve").count()


def test_a_request_is_in_the_log_and_in_a_trace(server, collector):
    for request_id in ("cold", "warm"):
        reply = server.client.post("/v1/completions", json=REQUEST, headers={"X-Request-Id": request_id})
    usage, log = reply.json()["usage"], server.run_dir / "requests.jsonl"
    text = wait_until(lambda: log.exists() and re.search(r'.*"warm".*\n', log.read_text()))[0]
    line = json.loads(text)
    assert (line["key_name"], line["prompt_tokens"], line["output_tokens"]) == ("default", 200, 12)
    assert line["cached_tokens"] == usage["prompt_tokens_details"]["cached_tokens"] > 0
    assert 0 < line["queue_s"] < line["first_token_s"] - line["prepare_s"]

    def is_root(span):
        return span.trace_id.hex() == line["trace_id"] and not span.parent_span_id

    root = wait_until(lambda: next((each for each in collector.spans if is_root(each)), None))
    assert attributes(root)["gen_ai.request.id"] == "warm"
    (controller,) = psutil.Process(server.process.pid).children()
    assert "RES_OPTIONS" not in controller.environ()  # It could have looked up a collector's name.


def test_prometheus_loads_the_manuals_config_and_the_alerts_and_answers_every_panel(server, key_file, model, tmp_path):
    ours, dashboard = (url.removeprefix("http://") for url in (server.url, server.status()["dashboard_url"]))
    files = {"KEY_FILE": key_file, "TOKEN_FILE": ray_token_file(server)}
    config = documented_config({"127.0.0.1:8000": ours, "127.0.0.1:8265": dashboard} | files)
    # A second deployment has the same model's name, five sequences waiting and a kernel fallback.
    with serving(replace(model, name="kimi-k3"), KEY) as neighbour:
        config["scrape_configs"][0]["static_configs"][0]["targets"].append(other := f"127.0.0.1:{neighbour.port}")
        with prometheus(config, tmp_path) as client:

            def answer(query, deployment):
                return client.values(query.replace("$deployment", deployment).replace("$__rate_interval", "1m"))

            def unanswered():
                return [query for query in PANEL_QUERIES if not answer(query, ours)]

            server.client.post("/v1/completions", json=REQUEST).raise_for_status()
            wait_until(lambda: client.values("ray_vllm_generation_tokens_total > 0"), 60)
            with suppress(AssertionError):
                wait_until(lambda: not unanswered())
            assert not unanswered()
            (waiting,) = (query for query in PANEL_QUERIES if "num_requests_waiting" in query)
            wait_until(lambda: (answer(waiting, ours), answer(waiting, other)) == ([0], [5]))
            alerts = wait_until(lambda: client.ask("alerts")["alerts"])
            assert [(each["labels"]["alertname"], each["labels"]["instance"]) for each in alerts] == [
                ("KimiKernelFallback", other)
            ]
            (group,) = client.ask("rules")["groups"]
            assert [(rule["name"], rule["health"]) for rule in group["rules"]] == [(r["alert"], "ok") for r in RULES]


def test_rays_metrics_port_carries_ours(server):
    for _ in range(2):
        server.client.post("/v1/completions", json=REQUEST).raise_for_status()
    with httpx.Client(headers={"Authorization": f"Bearer {ray_token(server)}"}, trust_env=False, timeout=30) as ray:
        discovery = f"{server.status()['dashboard_url']}/api/prometheus/sd"
        (group,) = ray.get(discovery).raise_for_status().json()
        url = f"http://{group['targets'][0]}/metrics"
        assert httpx.get(url, trust_env=False).status_code == 401

        def differences():
            ours, rays = Scrape(server.client.get("/metrics")), Scrape(ray.get(url))
            assert ours.value("kimi:rank_memory_bytes", rank="1") > 0
            found = []
            for name, labels, value, *_ in ours.samples:
                theirs = rays.values(f"ray_{name.replace(':', '_')}", **labels)
                inexact = name.endswith("_sum") or name == "kimi:rank_memory_bytes"
                if not (theirs if inexact else sum(theirs) == value):
                    found.append((name, labels, value, theirs))
            return found

        try:
            wait_until(lambda: not differences())
        except AssertionError:
            assert not differences()
