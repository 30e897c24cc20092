import json
from contextlib import closing
from copy import deepcopy
from dataclasses import replace

import pytest

from kimi_launch.orchestrator.monitoring import monitor, request_log
from kimi_launch.orchestrator.monitoring.recorders import Recorders
from tests.orchestrator.server.harness import served_model, serving, wait_until


@pytest.fixture(scope="session")
def model():
    return served_model()


@pytest.fixture(autouse=True)
def _sample_often(monkeypatch):
    monkeypatch.setattr(monitor, "SAMPLE_S", 0.02)
    monkeypatch.setattr(request_log, "WRITE_INTERVAL_S", 0.01)


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "requests.jsonl"


@pytest.fixture
def logged(log_path):
    """A function that returns the request log's lines, once there are so many."""

    def read(count):
        wait_until(lambda: log_path.exists() and log_path.read_bytes().count(b"\n") >= count)
        lines = [json.loads(line) for line in log_path.read_text().splitlines()]
        assert len(lines) == count
        return lines

    return read


@pytest.fixture
def api(request, model, log_path):
    """A fresh server, since its counters run from the start. The module may give `NAME` and `KEY`."""
    key = getattr(request.module, "KEY", None)
    model = replace(model, name=getattr(request.module, "NAME", "mini"))
    with closing(request_log.RequestLog(log_path)) as log, serving(model, key, recorders=Recorders(log)) as api:
        if key:
            api.headers["Authorization"] = f"Bearer {key}"
        yield api


@pytest.fixture
def fleet(api):
    """The server's two nodes become a prefill instance, and a decode instance that is restarting."""
    report = deepcopy(api.backend.report)
    (instance,), (replica,) = report["instances"], report["replicas"]
    instance |= {"role": "prefill", "layout": "TEP2"}
    down = {"state": "restarting", "trouble": "rank 3 <b>[died]", "served": 12, "restarts": 1}
    report["instances"].append(instance | {"instance": 1, "role": "decode"} | down)
    report["replicas"].append(replica | {"replica": 1, "instance": 1, "running": 0, "waiting": 9})
    for rank in report["ranks"]:
        rank["instance"] = rank["rank"] // 2
    api.backend.report = report | {"handed_over_requests": 10, "failed_handovers": 8, "transferred_tokens": 5000}
    wait_until(lambda: len(api.get("/overview").json()["instances"]) == 2)
    return api
