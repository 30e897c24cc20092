"""The races against llama.cpp count and judge rightly, here against scripted servers. Nothing is timed."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module

import pytest

from tests.support.golden import ROOT


@pytest.fixture
def races(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    for name in ("agents", "agreement", "rounds", "servers"):
        import_module(f"races.{name}")
    return sys.modules["races"]


@pytest.fixture
def serve(races):
    started = []

    def start(reply_to):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                reply = reply_to(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                self.send_response(200)
                self.end_headers()
                self.wfile.write(reply.encode())

            def log_message(self, *_):
                pass

        class Listener(ThreadingHTTPServer):
            request_queue_size = 64

        started.append(server := Listener(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        return races.servers.Server(server.server_address)

    yield start
    for server in started:
        server.shutdown()
        server.server_close()


def test_the_median_ratio_decides_a_race(races):
    result = races.rounds.Result("prefill", [30, 15, 10], [10, 10, 10], "")
    assert result.meets(1.5)
    assert "missed" not in result.row("181m", 1.5)
    assert not result.meets(1.6)
    assert "1.6, missed" in result.row("181m", 1.6)


def test_servers_that_compute_different_models_are_not_raced(races, serve):
    def theirs(shift):
        listed = [{"id": 7, "logprob": -1.0 - shift}, {"id": 9, "logprob": -2.0 + shift}]
        return serve(lambda _: json.dumps({"completion_probabilities": [{"top_logprobs": listed}]}))

    row = {"token_id:7": -1.0, "token_id:9": -2.0}
    ours = serve(lambda _: json.dumps({"choices": [{"logprobs": {"top_logprobs": [row]}}]}))
    assert races.agreement.check(ours, [theirs(0.02)]).endswith("differ by up to 0.020")
    with pytest.raises(SystemExit, match="do not compute the same model"):
        races.agreement.check(ours, [theirs(0.02), theirs(0.3)])


def test_agents_send_back_their_answers_so_that_a_perfect_cache_prefills_only_new_tokens(races, serve):
    slots, system_tokens = {}, races.agents.SHAPE.system_tokens

    def reply_to(body):
        prompt, held = body["prompt"], slots.get(body["id_slot"], [])
        answer = list(range(100, 100 + body["max_tokens"]))
        slots[body["id_slot"]] = prompt + answer
        cached = len(held) if prompt[: len(held)] == held else system_tokens
        events = [{"choices": [{"text": f"w{token}"}]} for token in answer]
        events.append({"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": cached}}})
        return ":\n\n" + "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"

    conversations = races.agents.Conversations(serve(reply_to))
    conversations.warm_up()
    conversations.turns_a_minute(1)
    assert len(slots) == 16
    assert conversations.prefilled_over_new_tokens() == 1
