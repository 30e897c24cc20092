import asyncio
import json
import socket

import pytest

from kimi_launch.orchestrator.backend import Unavailable
from kimi_launch.orchestrator.monitoring.monitor import Monitor
from kimi_launch.orchestrator.server.generation import Generation
from kimi_launch.orchestrator.server.openai.completions.reply import CompletionReply
from kimi_launch.orchestrator.server.queue import RequestQueue
from kimi_launch.orchestrator.server.streaming import GeneratedResponse
from tests.orchestrator.server.harness import HANG, ScriptedBackend, served_model, serving, wait_until


def send_and_hold(api, body, length):
    connection = socket.create_connection(("127.0.0.1", api.port))
    connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % length)
    connection.sendall(body)
    return connection


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("script", [[HANG], [b"a", HANG]], ids=["queued", "decoding"])
def test_a_client_that_leaves_cancels_its_requests(api, stream, script):
    api.backend.play(*script)
    body = json.dumps({"prompt": "Hi", "n": 3, "stream": stream}).encode()
    with send_and_hold(api, body, len(body)):
        wait_until(lambda: len(api.backend.requests) == 3)
        assert not api.backend.cancelled
    wait_until(lambda: len(api.backend.cancelled) == 3)


def test_a_reader_that_stalls_delays_no_stop_and_loses_nothing():
    backend, body = ScriptedBackend(), json.dumps({"prompt": "Hi", "stream": True, "stop": "f"}).encode()
    backend.play(*(bytes([letter]) for letter in b"abcdef"), HANG, pause_s=0.001)
    model, incoming, sent = served_model(), [{"type": "http.request", "body": body}], []

    async def receive():
        return incoming.pop() if incoming else await asyncio.Event().wait()

    async def send(message):
        while "body" in message and not backend.cancelled:
            await asyncio.sleep(0.001)
        sent.append(message.get("body", b""))

    response = GeneratedResponse(Monitor(backend, "mini"), RequestQueue(1), lambda body: CompletionReply(body, model))
    asyncio.run(asyncio.wait_for(response({"type": "http", "headers": []}, receive, send), 10))
    texts = [json.loads(each.removeprefix(b"data: "))["choices"][0]["text"] for each in sent[1:-1]]
    assert ("".join(texts), len(texts), sent[-1]) == ("abcde", 2, b"data: [DONE]\n\n")


def test_many_choices_start_over_several_turns_and_a_client_may_leave_meanwhile():
    backend, reply = ScriptedBackend(), CompletionReply(b'{"prompt": "Hi", "n": 1000}', served_model())
    backend.play(HANG)

    async def leave_early():
        starting = asyncio.create_task(Generation(backend.submit, reply.choices, lambda: None).__aenter__())
        while not backend.requests:
            await asyncio.sleep(0)
        starting.cancel()
        await asyncio.wait([starting])
        assert 0 < len(backend.cancelled) == len(backend.requests) <= 100

    asyncio.run(leave_early())


def test_a_client_may_leave_in_the_middle_of_its_body(api):
    send_and_hold(api, b'{"prompt": "Hi"}', 100).close()
    api.choice()
    assert len(api.backend.requests) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_an_unavailable_deployment_gives_503(api, stream):
    api.backend.play(Unavailable("rank 1 died"))
    response = api.complete(stream=stream)
    assert (response.status_code, response.json()["error"]["message"]) == (503, "rank 1 died")


@pytest.mark.parametrize(("failure", "status"), [(Unavailable("rank 1 died"), 503), ("NaN logits", 500)])
def test_a_failure_part_way_is_reported(api, failure, status, monkeypatch):
    monkeypatch.setitem(api.headers, "X-Request-Id", "same")
    api.backend.play(b"a", failure)
    response = api.complete(n=2)
    assert (response.status_code, response.json()["error"]["message"]) == (status, str(failure))
    first, last = api.events()
    assert (first["choices"][0]["text"], last) == ("a", response.json())


def test_a_bug_ends_a_stream_properly_and_is_logged(server, caplog, monkeypatch):
    monkeypatch.setitem(server.headers, "X-Request-Id", "same")
    server.backend.play(b"a", KeyError("private detail"))
    error = server.events()[-1]
    assert "private detail" not in error["error"]["message"]
    assert "private detail" in caplog.text
    assert server.complete(stream=False).json() == error
    assert server.get("/health").is_success


def test_health_and_status_come_from_the_backend(api):
    assert api.get("/health").status_code == 200
    api.backend.reason = "rank 1 died"
    response = api.get("/health")
    assert (response.status_code, response.json()["error"]["message"]) == (503, "rank 1 died")
    assert api.get("/status").json() == api.backend.report | {"trouble": api.backend.reason}


def test_a_key_guards_everything_but_health():
    with serving(served_model(), api_key="sesame") as api:
        assert api.get("/health").status_code == 200
        for path in ("/status", "/v1/models", "/other"):
            assert api.get(path).status_code == 401
        for header in (b"sesame", b"Bearer", b"Bearer sesam", b"Basic sesame", b"Bearer \xff"):
            assert api.get("/status", headers={b"authorization": header}).status_code == 401
        assert api.complete().json()["error"]["code"] == "invalid_api_key"
        assert not api.backend.requests
        api.headers["authorization"] = "Bearer sesame"
        assert api.complete().status_code == 200
