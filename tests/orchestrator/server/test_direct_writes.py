"""A token that fills a template, or is written past its stream's task, reaches the client like any other."""

import asyncio
import gc
import json
import re
import socket
import weakref
from contextlib import asynccontextmanager
from dataclasses import replace
from http.client import HTTPResponse

import pytest

from kimi_launch.orchestrator.controller import http_connections
from kimi_launch.orchestrator.controller.routing.router import Router
from kimi_launch.orchestrator.monitoring.monitor import Monitor
from kimi_launch.orchestrator.monitoring.request_record import RequestRecord
from kimi_launch.orchestrator.server import direct_writes, streaming
from kimi_launch.orchestrator.server.anthropic.reply import MessagesReply
from kimi_launch.orchestrator.server.generation import Generation
from kimi_launch.orchestrator.server.openai.chat.reply import ChatReply
from kimi_launch.orchestrator.server.openai.completions.choice import CompletionChoice
from kimi_launch.orchestrator.server.openai.completions.reply import CompletionReply
from kimi_launch.orchestrator.server.openai.responses.reply import prepare_response
from kimi_launch.orchestrator.server.pipeline.choice import ChatChoice
from kimi_launch.orchestrator.server.queue import RequestQueue
from kimi_launch.orchestrator.server.streaming import GeneratedResponse
from kimi_launch.workers.messages import EngineCoreOutputs, RequestOutput, SchedulerStats
from tests.orchestrator.server.harness import served_model, table, wait_until
from tests.support.chats import called, closed, ids, turn

SETTINGS = {"max_seq_len": 2**22}
MODEL = replace(served_model(**SETTINGS), name="100%b")
TEXT = 'a%b "\\\n\0é中🙂 ST STO'
HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1000}
USAGE = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}


def stream_of(prepare, fields, answer, group):
    """Returns what each step sends, without the ids and times that differ between two replies."""
    reply, sent = prepare(json.dumps(fields | {"stream": True}).encode(), MODEL), []
    for first in range(0, len(answer), group):
        reason = None if first + group < len(answer) else "stop"
        for index, choice in enumerate(reply.choices):
            choice.add(RequestOutput(0, answer[first : first + group], finish_reason=reason))
            events = reply.advance(index)
            sent.append(events if isinstance(events, bytes) else b"".join(events))
    return [re.sub(rb"[0-9a-f]{10,}", b"", each) for each in (*sent, reply.closing())]


@pytest.mark.parametrize("group", [1, 3])
@pytest.mark.parametrize(
    "answer",
    [turn(TEXT, TEXT, called("f", a=TEXT, b=TEXT), called("g", 2, c=TEXT)), ids(TEXT, closed("response"), TEXT)],
    ids=["calls", "reasoning that was the answer"],
)
@pytest.mark.parametrize(
    ("prepare", "fields"),
    [
        (ChatReply, HI | {"n": 2}),
        (ChatReply, HI | USAGE | {"stop": ["STOP", "a%x"]}),
        (CompletionReply, {"prompt": "Hi", "n": 2, "stop": "STOP"}),
        (MessagesReply, HI | {"stop_sequences": ["STOP", "a%x"]}),
        (lambda body, model: prepare_response(body, model, RequestRecord(request_id="id")), {"input": "Hi"}),
    ],
)
def test_templates_give_the_bytes_of_events_that_are_built_whole(monkeypatch, prepare, fields, answer, group):
    filled = stream_of(prepare, fields, answer, group)
    for choice in (ChatChoice, CompletionChoice):
        monkeypatch.setattr(choice, "take_continuation", lambda _: None)
    assert filled == stream_of(prepare, fields, answer, group)


class Client:
    """One stream behind the real router. It notes which way each write has come."""

    def __init__(self, fields):
        self.incoming = [{"type": "http.request", "body": json.dumps(fields | {"stream": True}).encode()}]
        self.router, self.request = Router(self.note_request), None
        self.writes, self.reading, self.gone = [], asyncio.Event(), asyncio.Event()
        self.reading.set()
        self.is_ready = self.reading.is_set

    def note_request(self, _, inputs):
        for request in inputs.new_requests:
            self.request, self.prompt = replace(request, prompt=[]), weakref.ref(request.prompt)

    def report(self, text, finish=None):
        alternatives, token_ids = self.request.sampling.logprobs, list(text)
        scores = None if alternatives is None else table(token_ids, alternatives)
        output = RequestOutput(self.request.id, token_ids, scores, finish_reason=finish)
        self.router.deliver(0, EngineCoreOutputs([output], SchedulerStats()))

    def write(self, data):
        self.writes.append(("direct", data))

    async def send(self, message):
        await self.reading.wait()
        self.writes.append(("task", message.get("body", b"")))

    async def receive(self):
        if self.incoming:
            return self.incoming.pop()
        await self.gone.wait()
        return {"type": "http.disconnect"}

    def texts(self):
        return [(way, json.loads(data[6:])["choices"][0]["text"]) for way, data in self.writes if b"{" in data]


async def settle():
    for _ in range(50):
        await asyncio.sleep(0)


@asynccontextmanager
async def streaming_client(**fields):
    """Yields the client once its first token has gone, and then waits for the response to end."""
    client = Client({"prompt": "Hi", "max_tokens": 10**4} | fields)
    scope = {"type": "http", "headers": [], "extensions": {direct_writes.EXTENSION: client}}
    response = GeneratedResponse(
        Monitor(client.router, "mini"), RequestQueue(1), lambda body: CompletionReply(body, MODEL)
    )
    async with asyncio.timeout(20), asyncio.TaskGroup() as tasks:
        tasks.create_task(response(scope, client.receive, client.send))
        while client.request is None:
            await asyncio.sleep(0.001)
        client.report(b"a")
        await settle()
        client.writes.clear()
        yield client


def test_waiting_tokens_share_a_direct_write_and_a_slow_client_is_left_to_the_task():
    async def scenario():
        async with streaming_client() as client:
            for reading, steps in [(True, "bc"), (False, "d"), (False, "e"), (False, "f"), (True, ""), (True, "g")]:
                client.reading.set() if reading else client.reading.clear()
                for step in steps:
                    client.report(step.encode())
                await settle()
            client.report(b"h", "length")
        return client.texts()

    texts = asyncio.run(scenario())
    assert texts[:-1] == [("direct", "bc"), ("task", "d"), ("task", "ef"), ("direct", "g")]
    assert texts[-1][1] == "h"


@pytest.mark.parametrize("keep_alive_waits", [False, True])
def test_nothing_comes_between_the_batches_of_a_long_event(monkeypatch, keep_alive_waits):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_S", 0.05)

    async def scenario():
        async with streaming_client(logprobs=20) as client:
            if keep_alive_waits:
                client.reading.clear()
                await asyncio.sleep(0.2)
            client.report(b"b" * 1000)
            client.reading.set()
            await asyncio.sleep(0)
            client.report(b"c")
            await settle()
            client.report(b"d", "length")
        return client.writes

    writes = asyncio.run(scenario())
    assert len(writes) > 5
    assert keep_alive_waits or writes[0][0] == "direct"
    events = b"".join(data for _, data in writes).split(b"\n\n")
    texts = [json.loads(event[6:])["choices"][0]["text"] for event in events if b"{" in event]
    assert "".join(texts) == "b" * 1000 + "cd"


def test_a_bug_in_a_direct_write_ends_only_its_stream_and_is_logged(monkeypatch, caplog):
    async def scenario():
        async with streaming_client() as client:
            monkeypatch.setattr(CompletionReply, "advance", lambda *_: {}["private detail"])
            client.report(b"b")
        return client

    client = asyncio.run(scenario())
    assert re.fullmatch(rb'data: {"error":.*}\n\ndata: \[DONE\]\n\n', client.writes[-1][1])
    assert (client.router.in_flight, "private detail" in caplog.text) == (0, True)


def test_a_bug_in_parsing_a_token_ends_only_its_own_request(monkeypatch):
    async def scenario():
        router = Router(lambda *_: None)
        broken, sound = (CompletionReply(b'{"prompt": "Hi"}', MODEL).choices[0] for _ in range(2))
        monkeypatch.setattr(broken, "add", lambda _: 1 / 0)
        async with Generation(router.submit, [broken]) as first, Generation(router.submit, [sound]) as second:
            outputs = [
                RequestOutput(broken.request.id, [65]),
                RequestOutput(sound.request.id, [66], finish_reason="length"),
            ]
            router.deliver(0, EngineCoreOutputs(outputs, SchedulerStats()))
            assert router.in_flight == 0
            await second.finished()
            with pytest.raises(ZeroDivisionError):
                await first.finished()
        return sound.take(0)["text"]

    assert asyncio.run(scenario()) == "B"


ENDINGS = {
    "finished": lambda client: client.report(b"c", "length"),
    "client left": lambda client: client.gone.set(),
    "ranks restarted": lambda client: client.router.fail_all("rank 1 died"),
    "engine failed": lambda client: client.report(b"", "error"),
    "engine failed as the client left": lambda client: (
        client.reading.clear(),
        client.report(b"c"),
        client.report(b"", "error"),
        client.gone.set(),
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_prompt_is_freed_without_the_garbage_collector(ending):
    async def scenario():
        async with streaming_client() as client:
            client.report(b"b")
            await settle()
            ENDINGS[ending](client)
        return client.prompt

    gc.disable()
    try:
        prompt = asyncio.run(scenario())
        wait_until(lambda: prompt() is None)  # The thread that prepared it may still be ending.
    finally:
        gc.enable()


@pytest.mark.parametrize("version", [b"1.0", b"1.1"])
def test_a_client_that_falls_behind_gets_every_byte_in_order(api, monkeypatch, version):
    send, sent = http_connections._send_with_gil, []

    def send_or_fall_short(fd, data, length, flags):
        room = (length, length // 2, 0)[len(sent) % 3]
        sent.append(send(fd, data, room, flags) if room else -1)
        return sent[-1]

    monkeypatch.setattr(http_connections, "_send_with_gil", send_or_fall_short)
    # JSON writes each of these tokens in six bytes, so that few of them are more than the buffers hold.
    steps = [b"%05d" % number + b"\1" * 330 for number in range(300)]
    api.backend.play(*steps, pause_s=1e-6)
    body = json.dumps({"prompt": "Hi", "max_tokens": 10**6, "stream": True}).encode()
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(20)
        connection.connect(("127.0.0.1", api.port))
        finished = api.get("/overview").json()["totals"]["finished"]
        head = b"POST /v1/completions HTTP/%b\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % (version, len(body))
        connection.sendall(head + body)
        wait_until(lambda: api.get("/overview").json()["totals"]["finished"] != finished)
        with HTTPResponse(connection) as response:
            response.begin()
            *events, done, _ = response.read().split(b"\n\n")
    events = [event for event in events if event != b": keep-alive"]  # A busy machine leaves time for these.
    assert len(sent) >= 3
    assert done == b"data: [DONE]"
    assert "".join(json.loads(event[6:])["choices"][0]["text"] for event in events).encode() == b"".join(steps)
