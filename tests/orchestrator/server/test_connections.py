"""Slow, silent and greedy clients lose their own connections, and nobody else's."""

import asyncio
import json
import logging
import resource
import select
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress

import pytest

from kimi_launch.orchestrator.controller import http_connections
from kimi_launch.orchestrator.controller.http_connections import ConnectionLimits
from kimi_launch.orchestrator.controller.http_server import serving_http
from kimi_launch.orchestrator.server import queue
from kimi_launch.orchestrator.server.errors import ApiError
from kimi_launch.orchestrator.utils.log_throttle import PERIOD_S, RECORDS_PER_PERIOD, LogThrottle
from tests.orchestrator.server.harness import HANG, Api, served_model, serving, wait_until

HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"
UNDER_A_FILE_LIMIT = """
import logging, resource, sys
from tests.orchestrator.server.harness import served_model, serving
logging.basicConfig()
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1024))
with serving(served_model()) as api:
    print(api.port, resource.getrlimit(resource.RLIMIT_NOFILE)[0], flush=True)
    sys.stdin.read()
"""


def headers(length, path=b"/v1/completions"):
    return b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % (path, length)


def request(**fields):
    body = json.dumps({"prompt": "Hi"} | fields).encode()
    return headers(len(body)) + body


def connect(port, sent=b""):
    connection = socket.create_connection(("127.0.0.1", port), timeout=10)
    connection.sendall(sent)
    return connection


def has_news(connection, within_s=0.0):
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(within_s * 1000))


def until_closed(connection):
    received = b""
    with suppress(ConnectionResetError):
        while data := connection.recv(2**16):
            received += data
    return received


@pytest.fixture(scope="module")
def impatient():
    with serving(served_model(max_seq_len=2**20), limits=ConnectionLimits(timeout_s=0.3)) as api:
        yield api


@pytest.mark.parametrize(
    ("sent", "statuses"),
    [
        (b"", []),
        (HEALTH[:-2], [408]),
        (headers(100) + b"{", [408]),
        (headers(2**20) + b" " * 2**19, [408]),
        (HEALTH + headers(100), [200, 408]),
    ],
    ids=["nothing", "headers", "body", "a fast start", "a second request"],
)
def test_a_silent_client_is_dropped(impatient, sent, statuses):
    with connect(impatient.port, sent) as connection:
        replies = until_closed(connection).split(b"HTTP/1.1 ")[1:]
    assert [int(reply[:3]) for reply in replies] == statuses
    if replies:
        assert "too slowly" in json.loads(replies[-1].partition(b"\r\n\r\n")[2])["error"]["message"]


def test_a_dropped_client_of_the_messages_api_is_told_in_its_shape(impatient):
    with connect(impatient.port, headers(100, b"/v1/messages?beta=true") + b"{") as connection:
        head, _, body = until_closed(connection).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 408")
    assert json.loads(body)["type"] == "error"
    assert "too slowly" in json.loads(body)["error"]["message"]


@pytest.mark.parametrize(
    "start",
    [b"GET /health HTTP/1.1\r\nX: ", headers(9999), headers(9999, b"/none")],
    ids=["headers", "body", "refused"],
)
def test_a_trickle_is_dropped(impatient, start):
    def trickle():
        for _ in range(500):
            connection.sendall(b"a")
            time.sleep(0.02)

    with connect(impatient.port, start) as connection, pytest.raises(ConnectionError):
        trickle()


def test_a_steady_upload_a_long_wait_and_an_idle_connection_outlast_the_timeout(impatient):
    impatient.backend.play(b"a", b"b", pause_s=0.5)
    body = b'{"prompt": "Hi"}'
    with connect(impatient.port, headers(25 * 2048 + len(body))) as connection:
        for _ in range(25):
            connection.sendall(b" " * 2048)
            time.sleep(0.02)
        connection.sendall(body)
        time.sleep(1)
        connection.sendall(HEALTH.replace(b"Host", b"Connection: close\r\nHost"))
        assert until_closed(connection).count(b"200 OK") == 2


def test_a_client_that_stops_reading_loses_its_reply(impatient):
    impatient.backend.play(*[b"a" * 500] * 40, HANG)
    with connect(impatient.port, request(stream=True, max_tokens=10**5, logprobs=20)):
        wait_until(lambda: impatient.backend.cancelled)


def test_a_steady_reader_outlasts_the_timeout(impatient):
    impatient.backend.play(*[b"a" * 500] * 20)
    with impatient.stream(
        "POST", "/v1/completions", json={"prompt": "Hi", "max_tokens": 10**4, "logprobs": 20}
    ) as reply:
        pieces = [time.sleep(0.02) or piece for piece in reply.iter_bytes(2**16)]
    assert len(pieces) > 30
    assert json.loads(b"".join(pieces))["usage"]["completion_tokens"] == 10**4


def test_half_sent_bodies_take_no_room_in_the_queue():
    model = served_model(max_queued=1)
    with serving(model) as api, ExitStack() as stack:
        for path in [b"/v1/completions", b"/v1/chat/completions", b"/tokenize"] * 2 * model.max_sequences:
            stack.enter_context(connect(api.port, headers(100, path) + b"{"))
        assert api.complete().status_code == api.post("/tokenize", json={"prompt": "Hi"}).status_code == 200


@pytest.mark.parametrize(
    "limits", [ConnectionLimits(max_partial_bytes=35_000), ConnectionLimits(max_waiting=4)], ids=["bytes", "number"]
)
def test_past_a_limit_the_longest_silent_upload_goes_and_no_running_request(limits):
    with serving(served_model(), limits=limits) as api, ExitStack() as stack:
        api.backend.play(HANG)
        running = stack.enter_context(connect(api.port, request(user="a" * 20_000)))
        wait_until(lambda: api.backend.requests)
        uploads = []
        for _ in range(5):
            uploads.append(stack.enter_context(connect(api.port, headers(10**6) + b" " * 10_000)))
            assert api.get("/health").status_code == 200
        wait_until(lambda: has_news(uploads[1]))
        assert [has_news(each) for each in (running, *uploads)] == [False, True, True, False, False, False]
        assert until_closed(uploads[0]).startswith(b"HTTP/1.1 503")


def test_the_rest_of_a_refused_body_pushes_no_upload_out(monkeypatch):
    monkeypatch.setattr(http_connections, "MAX_BODY_BYTES", 20_000)
    with serving(served_model(), limits=ConnectionLimits(max_partial_bytes=35_000)) as api, ExitStack() as stack:
        upload = stack.enter_context(connect(api.port, request()[:-1]))
        with connect(api.port, headers(10**6, b"/none")) as refused:
            refused.sendall(bytes(10**6) + HEALTH.replace(b"Host", b"Connection: close\r\nHost"))
            assert b"200 OK" in until_closed(refused)
        upload.sendall(b"}")
        assert upload.recv(12) == b"HTTP/1.1 200"


def test_large_bodies_that_wait_for_a_thread_are_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(queue, "MAX_UNPREPARED_BYTES", 3 * 2**20)

    async def scenario():
        requests, large, release = queue.RequestQueue(10), bytes(2**21), threading.Event()
        first = asyncio.create_task(requests.prepare(lambda _: release.wait(10), large))
        await asyncio.sleep(0)
        with pytest.raises(ApiError, match="2 MiB of requests wait"):
            await requests.prepare(len, large)
        assert await requests.prepare(len, b"small") == 5
        release.set()
        await first
        assert await requests.prepare(len, large) == 2**21

    asyncio.run(scenario())


@pytest.mark.slow
def test_more_connections_than_files_neither_flood_the_log_nor_shut_others_out(tmp_path):
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    command, log = [sys.executable, "-c", UNDER_A_FILE_LIMIT], tmp_path / "log"
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stack.enter_context(log.open("w"))}
        port, files = map(int, stack.enter_context(subprocess.Popen(command, **pipes)).stdout.readline().split())
        silent = [stack.enter_context(connect(port)) for _ in range(1100)]
        for _ in range(50):
            stack.enter_context(connect(port, b"not HTTP\r\n\r\n"))
        assert stack.enter_context(Api(None, port)).complete().status_code == 200
        assert (files, has_news(silent[0]), has_news(silent[-1])) == (1024, True, False)
    assert "the limit on open files" in log.read_text()
    assert len(log.read_text().splitlines()) == 2 * RECORDS_PER_PERIOD


def test_the_log_says_how_much_it_left_out():
    throttle = LogThrottle()
    records = [logging.makeLogRecord({"msg": "no %s", "args": ("room",)}) for _ in range(RECORDS_PER_PERIOD + 4)]
    records[-1].created += PERIOD_S
    passed = [record.getMessage() for record in records if throttle.filter(record)]
    assert passed == ["no room"] * RECORDS_PER_PERIOD + ["no room (3 more like this were left out)"]


def test_connections_probe_for_a_vanished_peer():
    seen = []

    async def app(scope, receive, send):
        if scope["type"] == "http":
            accepted = send.__self__.transport.get_extra_info("socket")
            seen.append(accepted.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE))
            seen.append(accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE))
            await send({"type": "http.response.start", "status": 204})
            await send({"type": "http.response.body"})

    async def scenario(listener):
        async with serving_http(app, listener):
            with connect(listener.getsockname()[1], HEALTH) as connection:
                await asyncio.to_thread(connection.recv, 100)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(scenario(listener))
    assert seen == [1, 30]
