from contextlib import contextmanager

import pytest

import kimi_launch
from kimi_launch.orchestrator.monitoring import recorders, tracing
from kimi_launch.orchestrator.recipe import read_recipe
from kimi_launch.orchestrator.recipe.schema import Server
from tests.orchestrator.server.harness import serving, wait_until
from tests.support.deployments.collector import attributes, collecting

TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture
def collector():
    with collecting() as collector:
        yield collector


@pytest.fixture
def traced(model, log_path):
    """Leaving its context sends the last spans, as a deployment's stop does."""

    @contextmanager
    def serve(url):
        with (
            recorders.open_recorders(Server(otlp_traces_endpoint=url), log_path) as opened,
            serving(model, recorders=opened) as api,
        ):
            yield api

    return serve


def test_a_request_continues_its_callers_trace(traced, collector, logged):
    with traced(collector.url) as api:
        api.backend.play(b"ab", b"c", pause_s=0.01, cached_tokens=2)
        api.headers.update({"traceparent": f"00-{TRACE}-{CALLER}-01", "X-Request-Id": "mine"})
        api.events(prompt="rosebud")
        api.get("/health")
    *phases, root = collector.spans
    (line,) = logged(1)
    assert {span.trace_id.hex() for span in collector.spans} == {line["trace_id"]} == {TRACE}
    assert (root.name, root.kind, root.parent_span_id.hex()) == ("POST /v1/completions", root.SPAN_KIND_SERVER, CALLER)
    expected = {
        "gen_ai.request.id": "mine",
        "gen_ai.usage.prompt_tokens": 7,
        "gen_ai.usage.completion_tokens": 3,
        "kimi.cached_tokens": 2,
        "http.response.status_code": 200,
    }
    assert expected.items() <= attributes(root).items()
    assert [span.name for span in phases] == ["prepare", "queue", "prefill", "decode"]
    assert {span.parent_span_id for span in phases} == {root.span_id}
    starts, ends = [span.start_time_unix_nano for span in phases], [span.end_time_unix_nano for span in phases]
    assert [*starts, root.end_time_unix_nano] == [root.start_time_unix_nano, *ends] == sorted([starts[0], *ends])
    assert attributes(collector.batches[0].resource)["service.name"] == "kimi-launch"
    assert "rosebud" not in str(collector.batches)


def test_a_bad_traceparent_begins_a_new_trace_and_an_unsampled_one_is_not_sent(traced, collector, logged):
    with traced(collector.url) as api:
        for traceparent in (b"nonsense \xff", f"00-{'0' * 32}-{CALLER}-01", f"00-{TRACE}-{CALLER}-00"):
            assert api.get("/version", headers={"traceparent": traceparent}).is_success
    assert [line["trace_id"] for line in logged(3)] == [*(span.trace_id.hex() for span in collector.spans), None]
    assert [span.parent_span_id for span in collector.spans] == [b"", b""]


def test_only_the_servers_own_failures_are_errors(traced, collector):
    with traced(collector.url) as api:
        api.backend.play(b"a", "no good", pause_s=0.01)
        api.complete(n=0)
        api.events()
    roots = [span for span in collector.spans if not span.parent_span_id]
    found = [(attributes(span)["error.type"], span.status.code == span.status.STATUS_CODE_ERROR) for span in roots]
    assert found == [("400", False), ("500", True)]


def test_a_collector_that_hangs_holds_up_neither_a_request_nor_the_stop(traced, collector, logged, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "3600")
    monkeypatch.setattr(tracing, "CLOSE_TIMEOUT_S", 0.01)
    with collector.hanging, traced(collector.url) as api:
        api.choice()
        assert collector.asked.wait(20)
        for _ in range(5):
            api.choice()
        logged(6)
        assert not collector.spans
    wait_until(lambda: sum(not span.parent_span_id for span in collector.spans) == 6)


@pytest.mark.parametrize("url", ["grpc://collector:4317", "collector:4318", "http://", "http://a b", "http://a:99999"])
def test_an_endpoint_that_is_no_http_url_is_refused(url):
    with pytest.raises(kimi_launch.RecipeError, match="such as http://collector:4318"):
        read_recipe("mini", [f"server.otlp_traces_endpoint={url}"])


@pytest.mark.parametrize(
    ("given", "url"), [("http://[::1]:4318/", "http://[::1]:4318/v1/traces"), ("https://a.b/otlp", "https://a.b/otlp")]
)
def test_only_an_endpoint_without_a_path_gets_the_usual_one(given, url):
    assert Server(otlp_traces_endpoint=given).otlp_traces_endpoint == url


def test_a_launch_without_the_extra_is_refused_before_it_begins(collector, monkeypatch, tmp_path):
    monkeypatch.setattr(recorders, "_OTLP_EXPORTER", "absent-exporter")
    keys = [f"server.otlp_traces_endpoint={collector.url}"]
    with (
        pytest.raises(kimi_launch.LaunchError, match="install the otel extra"),
        kimi_launch.launch("mini", keys, port=0, run_dir=tmp_path / "run"),
    ):
        pass
    assert not (tmp_path / "run").exists()
