import json
import re
import socket

import anthropic
import openai
import pytest

from kimi_launch.orchestrator.controller.http_connections import ConnectionLimits
from tests.orchestrator.server.harness import served_model, serving

SETTINGS = {"max_seq_len": 1024}
MADE = re.compile("req_[0-9a-f]{24}")


@pytest.fixture
def labelled(api, monkeypatch):
    monkeypatch.setitem(api.headers, "X-Request-Id", "mine")
    return api


@pytest.mark.parametrize("given", ["a", "0f8fad5b-d9cb-469f-a165-70867728950e", "Root=1-67:ab/c+d_e@f.g", "x" * 128])
@pytest.mark.parametrize("stream", [False, True])
def test_an_id_is_echoed(api, given, stream):
    response = api.post("/v1/completions", json={"prompt": "Hi", "stream": stream}, headers={"X-Request-Id": given})
    assert (response.status_code, response.headers.get_list("x-request-id")) == (200, [given])


def test_each_request_without_one_gets_its_own(api):
    responses = [api.complete(), api.complete(), api.complete(stream=True), api.get("/health"), api.get("/")]
    assert len({MADE.fullmatch(each.headers["x-request-id"])[0] for each in responses}) == len(responses)


@pytest.mark.parametrize(
    "given", [b"", b"x" * 129, b'a","status":200', b"a\r\n Set-Cookie: b", b"a\x1b[2J", b"\xff", "a\u2028".encode()]
)
def test_an_id_that_would_need_escaping_is_replaced(api, given):
    with socket.create_connection(("127.0.0.1", api.port)) as connection:
        connection.sendall(b"GET /nowhere HTTP/1.1\r\nHost: x\r\nConnection: close\r\nX-Request-Id: %b\r\n\r\n" % given)
        head, body = connection.makefile("rb").read().decode().split("\r\n\r\n")
    (echoed,) = re.findall("x-request-id: ([^\r]*)", head)
    assert MADE.fullmatch(echoed)
    assert json.loads(body)["error"]["request_id"] == echoed
    assert "cookie" not in head.lower()


def test_every_error_has_the_id(labelled):
    api = labelled
    api.backend.play(b"a", "no good", pause_s=0.01)
    for response in (api.complete(n=0), api.chat(), api.respond(), api.get("/nowhere"), api.get("/v1/completions")):
        assert response.json()["error"]["request_id"] == response.headers["x-request-id"] == "mine"
    for response in (api.message(), api.message(messages=3), api.message("/nowhere")):
        assert response.json()["request_id"] == response.headers["request-id"] == "mine"
    assert api.events()[-1]["error"]["request_id"] == api.events(api.chat)[-1]["error"]["request_id"] == "mine"
    assert api.named_events(api.message)[-1]["request_id"] == "mine"
    for text in ("Hi", "too long " * 1000):
        assert api.named_events(api.respond, input=text)[-1]["response"]["error"]["request_id"] == "mine"


def test_the_official_clients_report_it_for_a_wrong_key_and_a_page_may_read_it():
    with serving(served_model(), "sesame", cors_origins=["http://page.test"]) as api:
        options = {"api_key": "wrong", "default_headers": {"X-Request-Id": "mine"}}
        with (
            openai.OpenAI(base_url=f"{api.base_url}/v1", **options) as client,
            pytest.raises(openai.AuthenticationError) as first,
        ):
            client.models.list()
        with (
            anthropic.Anthropic(base_url=str(api.base_url), **options) as client,
            pytest.raises(anthropic.AuthenticationError) as second,
        ):
            client.messages.create(model="mini", messages=[], max_tokens=1)
        exposed = api.get("/v1/models", headers={"Origin": "http://page.test"}).headers["access-control-expose-headers"]
    assert first.value.request_id == first.value.body["request_id"] == second.value.request_id == "mine"
    assert {"X-Request-Id", "Request-Id"} <= set(exposed.split(", "))


def test_a_request_that_is_dropped_for_its_slowness_is_told_its_id():
    with (
        serving(served_model(), limits=ConnectionLimits(timeout_s=0.3)) as api,
        socket.create_connection(("127.0.0.1", api.port)) as connection,
    ):
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nHost: x\r\nX-Request-Id: mine\r\nContent-Length: 9\r\n\r\n{")
        head, body = connection.recv(4096).decode().split("\r\n\r\n")
    assert head.startswith("HTTP/1.1 408 ")
    assert "x-request-id: mine" in head.split("\r\n")
    assert json.loads(body)["error"]["request_id"] == "mine"
