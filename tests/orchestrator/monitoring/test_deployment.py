"""One real deployment, as a browser and Prometheus see it."""

import json
import re
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from tests.support.deployments.browser import chromium, sign_in
from tests.support.deployments.metrics import Scrape
from tests.support.deployments.server import served, wait_until

pytestmark = pytest.mark.whole_ray

KEY = "sesame"
REQUEST = {"prompt": list(range(40, 140)) * 2, "max_tokens": 12, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    key = tmp_path_factory.mktemp("key") / "key"
    key.write_text(KEY)
    with served("mini", f"server.api_key_file={key}", env={"RAY_metrics_report_interval_ms": "1000"}) as server:
        server.client.headers["Authorization"] = f"Bearer {KEY}"
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def ray_token(server):
    endpoint = json.loads((server.run_dir / "endpoint.json").read_text())
    return Path(endpoint["dashboard_token_file"]).read_text().strip()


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
    ranks = server.status()["ranks"]
    assert [rank["role"] for rank in ranks] == ["leader", "follower"]
    with browser.new_context() as context:
        page = context.new_page()
        open_actors(page, server)
        for rank in ranks:
            name = "TEP2 rank {rank} ({role}) on {node}".format(**rank)
            row = page.get_by_role("row").filter(has_text=name).filter(has_text="ALIVE")
            row.wait_for()
        row.get_by_role("link", name="Log").click()
        page.get_by_text(f"{name} is process {rank['pid']}").filter(visible=True).wait_for()


@pytest.mark.browser
def test_the_page_changes_under_load(browser, server):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(server.url)
        sign_in(page, KEY)
        page.locator("#state", has_text="serving").wait_for()
        assert page.locator("[data-rank]").count() == 2
        changing = ("#generated", "#cached", "[data-rank='1']")
        before = {part: page.inner_text(part) for part in changing}
        with under_load(server):
            for rate in ("#generated_per_s", "#per_token_s", "#device_hits_per_s"):
                page.locator(rate, has_text=re.compile("[1-9]")).wait_for()
            wait_until(lambda: all(page.inner_text(part) != before[part] for part in changing))
        assert page.locator("[data-series=per_token_s] .curve").count()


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
