"""The app under the controller's HTTP server, in front of a backend that plays a script."""

import asyncio
import json
import socket
import threading
import time
from contextlib import aclosing, contextmanager
from dataclasses import replace
from pathlib import Path

import httpx

from kimi_launch.orchestrator.backend import ProfileResult, Refused
from kimi_launch.orchestrator.cluster.encoding import encode_input
from kimi_launch.orchestrator.controller.http_server import serving_http
from kimi_launch.orchestrator.server.app import create_app
from kimi_launch.orchestrator.server.key_ring import KeyRing
from kimi_launch.orchestrator.server.served import load_served_model
from kimi_launch.workers.messages import EngineCoreInput, Logprobs, LogprobTable, RequestOutput
from kimi_launch.workers.spec.model_config import read_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.settings import EngineSettings
from tests.support.golden import MODELS

MINI = MODELS["mini-k3"]
EOS, END_OF_MSG, OPEN = 257, 258, 259
HANG = object()


def served_model(folder=MINI, max_queued=1024, aliases=(), allow_priority=False, **changes):
    settings = {
        "model": read_config(MINI),
        "checkpoint": None,
        "parallel_config": ParallelConfig(1, 1),
        "dtype": "float32",
        "max_batch_size": 4,
        "max_num_tokens": 32,
        "max_seq_len": 64,
    }
    return load_served_model(
        folder,
        EngineSettings(**settings | changes),
        "mini",
        aliases=aliases,
        max_queued=max_queued,
        allow_priority=allow_priority,
    )


def scores(token, alternatives):
    """Ids 255, 254, ... are always the likeliest, and none of them is valid UTF-8."""

    def logprob(each):
        return -1.0 - abs(255 - each)

    return Logprobs(logprob(token), [(255 - rank, logprob(255 - rank)) for rank in range(alternatives)])


def table(token_ids, alternatives):
    rows = LogprobTable(alternatives)
    for token in token_ids:
        rows.append(scores(token, alternatives))
    return rows


def status_report():
    """Four ranks on two nodes, with figures that all differ."""
    return {
        "state": "serving",
        "trouble": None,
        "layout": "TEP4",
        "dashboard_url": "http://127.0.0.1:8265",
        "restarts": 2,
        "non_finite_failures": 1,
        "kernel_fallbacks": [
            {"operator": "route", "failed": "triton", "replacement": "torch", "reason": "it differs", "cost": "Slower."}
        ],
        "instances": [
            {"instance": 0, "state": "serving", "trouble": None, "role": "both", "layout": "TEP4"}
            | {"served": 11, "restarts": 2}
        ],
        "resumed_requests": 4,
        "paused_requests": 6,
        "handed_over_requests": 0,
        "failed_handovers": 0,
        "transferred_tokens": 0,
        "ranks": [
            {
                "rank": rank,
                "instance": 0,
                "node": f"node-{rank // 2}",
                "role": "follower" if rank else "leader",
                "phase": "idle",
                "steps": 17,
                "weights_bytes": 100 << 30,
                "cache_bytes": 40 << 30,
                "memory_bytes": (150 + rank) << 30,
                "predicted_memory_bytes": 160 << 30,
            }
            for rank in range(4)
        ],
        "replicas": [
            {"replica": 0, "instance": 0, "running": 3, "waiting": 5, "preemptions": 7, "recomputed_tokens": 900}
        ],
        "cache": {
            "device": {
                "hit_tokens": 640,
                "running_bytes": 10 << 30,
                "used_bytes": 20 << 30,
                "capacity_bytes": 40 << 30,
            },
            "host": {"hit_tokens": 128, "used_bytes": 8 << 30, "capacity_bytes": 64 << 30},
        },
        "speculation": {"verifications": 50, "drafted_tokens": 200, "accepted_tokens": 150},
    }


class ScriptedBackend:
    """Each step of `script` is token ids, an exception to raise, an engine error's message or `HANG`."""

    def __init__(self):
        self.report, self.resets = status_report(), 0
        self.play(*([token] for token in range(ord("a"), ord("z") + 1)))

    def play(self, *script, pause_s=0.0, cached_tokens=0):
        self.script, self.pause_s, self.cached_tokens = script, pause_s, cached_tokens
        self.requests, self.cancelled, self.reason = [], [], None

    def submit(self, request, listener):
        async def feed():
            try:
                async with aclosing(self.generate(request)) as outputs:
                    async for output in outputs:
                        if not listener.add(output) or output.finish_reason:
                            return
            except Exception as error:
                listener.fail(error)

        return asyncio.create_task(feed()).cancel

    async def generate(self, request):
        encode_input(EngineCoreInput([request]))
        self.requests.append(replace(request, prompt=list(request.prompt)))
        alternatives, left, finish = request.sampling.logprobs, request.max_tokens, None
        try:
            for number, step in enumerate(self.script, 1):
                if step is HANG:
                    await asyncio.Event().wait()
                if isinstance(step, Exception):
                    raise step
                if isinstance(step, str):
                    yield RequestOutput(request.id, [], finish_reason="error", error=step)
                output = RequestOutput(
                    request.id, list(step)[:left], cached_tokens=self.cached_tokens if number == 1 else 0
                )
                left -= len(output.token_ids)
                if stops := [at for at, token in enumerate(output.token_ids) if token in request.stop_ids]:
                    output.token_ids, finish = output.token_ids[: stops[0] + 1], "stop"
                elif not left or number == len(self.script):
                    finish = "length"
                if alternatives is not None:
                    output.logprobs = table(output.token_ids, alternatives)
                if request.score_prompt and number == 1:
                    *earlier, last = [request.prompt[at : at + 100] for at in range(1, len(request.prompt) + 1, 100)]
                    for chunk in earlier:
                        yield RequestOutput(request.id, [], table([], alternatives), table(chunk, alternatives))
                        await asyncio.sleep(self.pause_s)
                    output.prompt_logprobs = table(last, alternatives)
                output.finish_reason = finish
                yield output
                if finish:
                    return
                if self.pause_s:
                    await asyncio.sleep(self.pause_s)
        finally:
            if not finish:
                self.cancelled.append(request.id)

    async def restart(self, instance):
        if instance not in (None, 0):
            raise Refused(f"there is no instance {instance}", status=400)
        return [0]

    async def start_profile(self, instance, num_steps):
        return [Path(f"{instance}/{num_steps}")]

    async def stop_profile(self):
        return ProfileResult([Path("trace")], ["rank 1: full"])

    async def reset_prefix_cache(self):
        self.resets += 1

    def unhealthy_reason(self):
        return self.reason

    async def status(self):
        return self.report | {"trouble": self.reason}


class Api(httpx.Client):
    def __init__(self, backend, port, certificate=None):
        scheme, verify = ("https", certificate.client_context()) if certificate else ("http", True)
        super().__init__(base_url=f"{scheme}://127.0.0.1:{port}", timeout=20, trust_env=False, verify=verify)
        self.backend, self.port = backend, port

    def complete(self, **fields):
        return self.post("/v1/completions", content=json.dumps({"prompt": "Hi"} | fields))

    def choice(self, **fields):
        (choice,) = self.complete(**fields).raise_for_status().json()["choices"]
        return choice

    def chat(self, **fields):
        body = {"messages": [{"role": "user", "content": "Hi"}]} | fields
        return self.post("/v1/chat/completions", content=json.dumps(body))

    def message(self, route="", **fields):
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1000} | fields
        return self.post(f"/v1/messages{route}", content=json.dumps(body))

    def respond(self, **fields):
        return self.post("/v1/responses", content=json.dumps({"input": "Hi"} | fields))

    def named_events(self, route, **fields):
        """Reads a stream of the Messages or Responses API, in which each event's name is its type."""
        response = route(stream=True, **fields).raise_for_status()
        assert response.headers["content-type"].startswith("text/event-stream")
        *events, rest = response.text.split("\n\n")
        lines = [event.split("\n") for event in events]
        parsed = [json.loads(data.removeprefix("data: ")) for _, data in lines]
        assert ([name for name, _ in lines], rest) == ([f"event: {event['type']}" for event in parsed], "")
        return parsed

    def prompt(self, route, **fields):
        """Returns the ids that a request sends to the engine."""
        response = route(**fields)
        assert response.is_success, response.text
        return self.backend.requests[-1].prompt

    def events(self, route=None, **fields):
        response = (route or self.complete)(stream=True, **fields).raise_for_status()
        assert response.headers["content-type"].startswith("text/event-stream")
        *events, done, rest = response.text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def serving(model, api_key=None, exporter=None, limits=None, cors_origins=(), recorders=None, certificate=None):
    backend, stop = ScriptedBackend(), threading.Event()
    keys = KeyRing(api_key) if isinstance(api_key, str) else api_key
    app = create_app(backend, model, keys, exporter, cors_origins=cors_origins, recorders=recorders)

    async def serve(listener):
        async with serving_http(app, listener, limits, tls=certificate and certificate.server_context):
            await asyncio.to_thread(stop.wait)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=asyncio.run, args=(serve(listener),), daemon=True)
        with Api(backend, listener.getsockname()[1], certificate) as api:
            thread.start()
            try:
                wait_until(lambda: not listener.getblocking())  # the event loop has taken it
                yield api
            finally:
                stop.set()
                thread.join(10)
