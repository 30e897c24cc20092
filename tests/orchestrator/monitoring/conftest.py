from dataclasses import replace

import pytest

from kimi_launch.orchestrator.monitoring import monitor
from tests.orchestrator.server.harness import served_model, serving


@pytest.fixture(scope="session")
def model():
    return served_model()


@pytest.fixture(autouse=True)
def _sample_often(monkeypatch):
    monkeypatch.setattr(monitor, "SAMPLE_S", 0.02)


@pytest.fixture
def api(request, model):
    """A fresh server, since its counters run from the start. The module may give `NAME` and `KEY`."""
    key = getattr(request.module, "KEY", None)
    with serving(replace(model, name=getattr(request.module, "NAME", "mini")), key) as api:
        if key:
            api.headers["Authorization"] = f"Bearer {key}"
        yield api
