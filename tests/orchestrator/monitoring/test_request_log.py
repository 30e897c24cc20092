import json
import re
import resource
import socket
import threading
from contextlib import closing
from datetime import datetime
from pathlib import Path

import pytest

from kimi_launch.orchestrator.backend import Unavailable
from kimi_launch.orchestrator.monitoring import request_log
from kimi_launch.orchestrator.monitoring.recorders import open_recorders
from kimi_launch.orchestrator.monitoring.request_log import RequestLog
from kimi_launch.orchestrator.monitoring.request_record import RequestRecord
from kimi_launch.orchestrator.recipe.schema import Server
from tests.orchestrator.server.harness import HANG, wait_until
from tests.support.deployments.metrics import Scrape

KEY = "sesame"
SECRET = "rosebud"


def write(path, *ids):
    with closing(RequestLog(path)) as log:
        for request_id in ids:
            log.add(RequestRecord(request_id=request_id))
    return log


def ids_in(path):
    return [json.loads(line)["request_id"] for line in path.read_text().splitlines()]


def unlogged(api):
    return Scrape(api.get("/metrics")).value("kimi:unlogged_requests_total")


@pytest.mark.parametrize("stream", [False, True])
def test_a_line_says_what_became_of_a_request(api, logged, stream):
    api.backend.play(b"ab", b"cde", pause_s=0.02, cached_tokens=2)
    response = api.complete(prompt=["Hello", "Hi"], n=2, stream=stream)
    (line,) = logged(1)
    assert datetime.fromisoformat(line.pop("time")).tzinfo
    prepare_s, queue_s, first_token_s, total_s = map(line.pop, ("prepare_s", "queue_s", "first_token_s", "total_s"))
    assert 0 < prepare_s <= prepare_s + queue_s <= first_token_s < total_s
    assert line == {
        "request_id": response.headers["x-request-id"],
        "trace_id": None,
        "key_name": "default",
        "method": "POST",
        "route": "/v1/completions",
        "stream": stream,
        "status": 200,
        "client_left": False,
        "error": None,
        "finish_reasons": {"length": 4},
        "prompt_tokens": 7,
        "cached_tokens": 4,
        "output_tokens": 20,
    }


def test_the_manual_explains_every_field(api, logged):
    api.choice()
    manual = (Path(__file__).parents[3] / "docs/monitoring.md").read_text()
    table = manual.partition("## The request log")[2].partition("\n## ")[0]
    assert set(re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|.*?\|", table)))) == logged(1)[0].keys()


def test_failures_are_logged_without_any_of_the_requests_text(api, logged, log_path):
    refusals = [
        api.complete(model=SECRET),
        api.chat(messages=[{"role": SECRET, "content": SECRET}]),
        api.get(f"/v1/models/{SECRET}?{SECRET}"),
        api.get(f"/{SECRET}"),
        api.post("/restart", json={SECRET: 1}),
    ]
    assert all(SECRET in each.text for each in refusals)
    api.request(SECRET, "/v1/messages", headers={"Authorization": f"Bearer {SECRET}", "X-Request-Id": f'"{SECRET}'})
    api.respond(input=SECRET * 100, stream=True)
    api.backend.play(SECRET.encode(), Unavailable(SECRET), pause_s=0.01)
    assert SECRET in api.complete(prompt=SECRET, user=SECRET, stream=True).text
    lines = logged(8)
    assert [(line["status"], *line["error"].values()) for line in lines] == [
        (404, 404, "model_not_found", "model"),
        (400, 400, None, "messages"),
        (404, 404, "model_not_found", "model"),
        (404, 404, None, None),
        (400, 400, None, None),
        (401, 401, "invalid_api_key", None),
        (200, 400, "context_length_exceeded", "input"),
        (200, 503, "unavailable", None),
    ]
    assert (lines[5]["key_name"], lines[7]["finish_reasons"]) == (None, {"error": 1})
    assert not re.search(f"{SECRET}|{KEY}", log_path.read_text())


@pytest.mark.parametrize(("stream", "missing", "status"), [(False, 0, 499), (True, 0, 200), (False, 5, 499)])
def test_a_client_that_left_is_marked_and_is_no_failure(api, logged, stream, missing, status):
    api.backend.play(b"a", HANG)
    body = json.dumps({"prompt": "Hi", "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nX-Api-Key: {KEY}\r\nContent-Length: {len(body) + missing}"
    with socket.create_connection(("127.0.0.1", api.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_until(lambda: missing or api.get("/overview").json()["totals"]["generated_tokens"])
        assert not stream or connection.recv(1)
    (line,) = logged(1)
    assert (line["status"], line["client_left"], line["error"]) == (status, True, None)
    assert (line["finish_reasons"], line["output_tokens"]) == (({}, 0) if missing else ({"abort": 1}, 1))


def test_polling_is_left_out(api, logged):
    api.backend.reason = "it is starting"
    for path in ("/", "/health", "/metrics", "/overview", "/status", "/version"):
        api.get(path)
    assert logged(1)[0]["route"] == "/version"


def test_a_later_launch_appends_even_after_half_a_line(log_path):
    write(log_path, "a")
    write(log_path, "b")
    assert ids_in(log_path) == ["a", "b"]
    log_path.write_bytes(log_path.read_bytes()[:-20])
    write(log_path, "c")
    assert json.loads(log_path.read_text().splitlines()[2])["request_id"] == "c"


def test_it_rotates_and_keeps_the_newest_files(log_path, monkeypatch):
    monkeypatch.setattr(request_log, "MAX_FILE_BYTES", 1)
    for request_id in "abcdefg":
        write(log_path, request_id)
    found = {path.name.removeprefix(log_path.name): ids_in(path) for path in log_path.parent.iterdir()}
    assert found == {"": ["g"], ".1": ["f"], ".2": ["e"], ".3": ["d"], ".4": ["c"]}


def test_a_write_that_runs_out_of_room_leaves_no_half_line(log_path, monkeypatch):
    monkeypatch.setattr(request_log.logger, "disabled", True)  # The limit holds for pytest's own files too.
    write(log_path, "a")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (log_path.stat().st_size + 10, limits[1]))
    try:
        log = write(log_path, "b")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    write(log_path, "c")
    assert (ids_in(log_path), log.num_dropped) == (["a", "c"], 1)


def test_serving_goes_on_while_it_cannot_be_written_with_one_warning(api, logged, log_path, caplog):
    log_path.mkdir()
    for count in (1, 2):
        api.choice()
        wait_until(lambda: unlogged(api) == count)  # noqa: B023
    log_path.rmdir()
    api.choice()
    logged(1)
    assert caplog.text.count("requests go unlogged") == 1


def test_serving_goes_on_while_the_disk_hangs_and_what_waits_is_bounded(api, logged, monkeypatch):
    hanging, back, append = threading.Event(), threading.Event(), request_log._append
    monkeypatch.setattr(request_log, "MAX_WAITING_LINES", 2)
    monkeypatch.setattr(request_log, "_append", lambda *arguments: (hanging.set(), back.wait(), append(*arguments)))
    api.choice()
    assert hanging.wait(10)
    for _ in range(5):
        api.choice()
    wait_until(lambda: unlogged(api) == 3)
    back.set()
    logged(3)


@pytest.mark.parametrize(("keys", "written"), [({}, True), ({"request_log": False}, False)])
def test_it_is_on_unless_the_recipe_turns_it_off(log_path, keys, written):
    with open_recorders(Server(**keys), log_path) as recorders:
        recorders.add(RequestRecord(request_id="a"))
    assert log_path.exists() == written
