"""This measures the longest stall of the controller's loop while long chats are prepared, and the leader's intake.

The real HTTP server, routes, router and encodings run here, without Ray or a model, for 16 replicas whose index holds
777,000 blocks. Another process is the client. Each prompt has nearly a million tokens and 50,000 `logit_bias` entries,
with n = 16 where the protocol allows it, and is answered with one token and the cache events of a million.
Only the last case differs: it has 1,024 short prompts, and no biases or events.

A stall is what a timer of 2 ms and the turns of one token take. A busy machine lengthens it, so it is also given in the
process's CPU time, which however includes what threads do on other cores. Exits 1 if both are over the target.
"""

import asyncio
import gc
import http.client
import json
import multiprocessing
import random
import socket
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from typing import Any

from benchmarks.common.harness import parser_for, positive, processor_name
from benchmarks.common.simulated import TEP16_DCP16, inputs_of
from kimi_launch.orchestrator.backend import Abort, OutputListener, Unavailable
from kimi_launch.orchestrator.cluster.encoding import decode_input, decode_outputs, encode_input, encode_outputs
from kimi_launch.orchestrator.controller import heap
from kimi_launch.orchestrator.controller.http_server import serving_http
from kimi_launch.orchestrator.controller.kv_events.wire import BatchEncoder
from kimi_launch.orchestrator.controller.routing.policy import RoutingPolicy
from kimi_launch.orchestrator.controller.routing.router import Router
from kimi_launch.orchestrator.preflight.verdict import prepare
from kimi_launch.orchestrator.server.app import create_app
from kimi_launch.orchestrator.server.served import ServedModel, load_served_model
from kimi_launch.workers.messages import (
    CacheEvent,
    EngineCoreInput,
    EngineCoreOutputs,
    Request,
    RequestOutput,
    SchedulerStats,
)
from kimi_launch.workers.scheduler.scheduler import Scheduler

TARGET_S = 0.05
TOKENS, CHOICES, BIASES, INDEXED_BLOCKS = 990_000, 16, 50_000, 777_000  # A million would pass the limit on ids.
VOCAB_SIZE, MAX_SEQ_LEN, BLOCK = 163_840, 2**20, 64
TURNS_OF_A_TOKEN = 4  # at most: the socket, the link, the batch of writes and the task of a stream
ROUNDS = 2000  # of a tool call and its result
SPAWN = multiprocessing.get_context("spawn")

Json = dict[str, Any]


def served_model() -> ServedModel:
    plan = prepare(inputs_of(["demo"]))
    model = load_served_model(plan.model_folder, plan.settings, "nano-k3", max_queued=2**16)
    return replace(
        model, vocab_size=VOCAB_SIZE, max_seq_len=MAX_SEQ_LEN, max_prompt_tokens=MAX_SEQ_LEN, tokens_per_block=BLOCK
    )


def text(tokens: int) -> str:
    """Returns words that are each one token."""
    words = [each.decode() for each in served_model().vocabulary.ordinary if each[:1] == b" " and each[1:].isalpha()]
    return "".join(random.Random(0).choices([word for word in words if len(word) > 3], k=tokens))


def chat(result: str) -> Json:
    messages: list[Json] = [{"role": "user", "content": "Go on."}]
    for name in map(str, range(ROUNDS)):
        call = {"id": name, "type": "function", "function": {"name": "read", "arguments": '{"path": "a"}'}}
        messages += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": name, "content": result},
        ]
    return {"messages": messages, "n": CHOICES, "max_tokens": 1}


def messages(result: str) -> Json:
    turns: list[Json] = [{"role": "user", "content": "Go on."}]
    for name in map(str, range(ROUNDS)):
        turns += [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": name, "name": "read", "input": {"path": "a"}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": name, "content": result}]},
        ]
    return {"messages": turns, "max_tokens": 1}


def responses(result: str) -> Json:
    items: list[Json] = [{"role": "user", "content": "Go on."}]
    for name in map(str, range(ROUNDS)):
        items += [
            {"type": "function_call", "call_id": name, "name": "read", "arguments": '{"path": "a"}'},
            {"type": "function_call_output", "call_id": name, "output": result},
        ]
    return {"input": items, "max_output_tokens": 1}


def tool_result() -> str:
    return text(TOKENS // ROUNDS - 80)  # The rest of a round is markup.


_FEW = {"n": CHOICES, "max_tokens": 1}
CASES: dict[str, tuple[str, Callable[[], Json]]] = {
    "chat": ("/v1/chat/completions", lambda: chat(tool_result())),
    "chat-one-text": ("/v1/chat/completions", lambda: {"messages": [{"role": "user", "content": text(TOKENS)}]} | _FEW),
    "messages": ("/v1/messages", lambda: messages(tool_result())),
    "responses": ("/v1/responses", lambda: responses(tool_result())),
    "completion-text": ("/v1/completions", lambda: {"prompt": text(TOKENS)} | _FEW),
    "completion-ids": ("/v1/completions", lambda: {"prompt": random.choices(range(VOCAB_SIZE), k=TOKENS)} | _FEW),
    "many-prompts": ("/v1/completions", lambda: {"prompt": [text(900)] * 1024, "max_tokens": 1, "logit_bias": {}}),
}


def ask(name: str, address: tuple[str, int], at_once: int) -> None:
    route, make = CASES[name]
    body = json.dumps({"logit_bias": dict.fromkeys(range(BIASES), 0.5)} | make()).encode()

    def post(_: int) -> None:
        with closing(http.client.HTTPConnection(*address)) as connection:
            connection.request("POST", route, body)
            if (response := connection.getresponse()).status != 200:
                raise RuntimeError(f"the server answered {response.status}: {response.read().decode()}")

    with ThreadPoolExecutor(at_once) as clients:
        list(clients.map(post, range(at_once)))


def stored(blocks: int, **fields: Any) -> EngineCoreOutputs:
    hashes = [random.getrandbits(64) for _ in range(blocks)]
    event = CacheEvent(stored=True, kind="mla_attention", medium="GPU", hashes=hashes, **fields)
    return EngineCoreOutputs([], SchedulerStats(), [event])


class InstantReplicas:
    """This backend has the supervisor's router, and replicas that answer at once."""

    def __init__(self) -> None:
        inputs, blocks = inputs_of(["dep16_gb300"]), MAX_SEQ_LEN // BLOCK
        self.router = Router(self._send, RoutingPolicy(inputs.settings, inputs.budget.sizes.pages))
        self.payload, self.prompt_tokens = b"", 0  # of the last input that had requests
        self._encoder = BatchEncoder(inputs.settings)
        self._reports = list(encode_outputs(stored(blocks, token_ids=[70_000] * MAX_SEQ_LEN, extras=[[]] * blocks)))
        self._unanswered = asyncio.Queue[tuple[int, list[Request]]]()
        for replica in range(len(self.router.replicas)):
            self.router.deliver(replica, stored(INDEXED_BLOCKS // len(self.router.replicas)))

    def submit(self, request: Request, listener: OutputListener) -> Abort:
        self.prompt_tokens = len(request.prompt)
        return self.router.submit(request, listener)

    def unhealthy_reason(self) -> None:
        return None

    async def reset_prefix_cache(self) -> None:
        await self.router.reset_prefix_cache()

    async def status(self) -> Json:
        await asyncio.Event().wait()  # There are no ranks to ask.
        raise Unavailable

    async def answer(self) -> None:
        """Takes reports as the supervisor does."""
        while True:
            replica, requests = await self._unanswered.get()
            for report in map(decode_outputs, self._reports if len(requests[0].prompt) >= TOKENS else []):
                self._encoder.encode(report.events, replica, 0.0)
                self.router.deliver(replica, report)
                await asyncio.sleep(0)
            outputs = [RequestOutput(request.id, [ord("a")], finish_reason="length") for request in requests]
            self.router.deliver(replica, EngineCoreOutputs(outputs, SchedulerStats()))

    def _send(self, replica: int, inputs: EngineCoreInput) -> None:
        payload = encode_input(inputs)
        if inputs.new_requests:
            self.payload = payload
            self._unanswered.put_nowait((replica, inputs.new_requests))


async def longest_stall(work: asyncio.Future[Any]) -> tuple[float, float]:
    """Returns it by the wall clock and in CPU time."""
    wall_s = cpu_s = 0.0
    while not work.done():
        began = time.perf_counter(), time.process_time()
        await asyncio.sleep(0.002)
        for _ in range(TURNS_OF_A_TOKEN):
            await asyncio.sleep(0)
        wall_s, cpu_s = max(wall_s, time.perf_counter() - began[0]), max(cpu_s, time.process_time() - began[1])
    await work
    return wall_s, cpu_s


def cpu_s_of(work: Callable[[], object]) -> float:
    began = time.thread_time()
    work()
    return time.thread_time() - began


def intake_s(payload: bytes) -> float:
    inputs = inputs_of(TEP16_DCP16)
    scheduler = Scheduler(inputs.settings, inputs.budget.sizes)
    return cpu_s_of(lambda: list(map(scheduler.add_request, decode_input(payload).new_requests)))


async def measure(names: list[str], crowds: list[int]) -> bool:
    model, loop, met = served_model(), asyncio.get_running_loop(), True
    heap.tune_garbage_collector()
    backend = InstantReplicas()
    answering = asyncio.create_task(backend.answer())
    print("| case | at once | tokens | longest stall, ms | in CPU time, ms |\n|---|--:|--:|--:|--:|")
    with socket.create_server(("127.0.0.1", 0)) as listener, ProcessPoolExecutor(1, SPAWN) as client:
        async with serving_http(create_app(backend, model, None), listener):
            for name in names:
                for at_once in crowds:
                    stall_s = await longest_stall(
                        loop.run_in_executor(client, ask, name, listener.getsockname(), at_once)
                    )
                    figures = at_once, backend.prompt_tokens, *(each * 1000 for each in stall_s)
                    print(f"| {name} |", *(f"{figure:,.0f} |" for figure in figures), flush=True)
                    met &= min(stall_s) < TARGET_S
    answering.cancel()
    others = {
        "a full garbage collection": cpu_s_of(gc.collect),
        "emptying the index": cpu_s_of(lambda: backend.router.note_ended(0)),
        "a leader's decoding and queueing of the last request": intake_s(backend.payload),
    }
    for label, seconds in others.items():
        print(f"\n{seconds * 1000:.0f} ms of CPU time: {label}", end="")
    print()
    return met and max(others.values()) < TARGET_S


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--at-once", nargs="+", type=positive, default=[1, 8], help="How many requests come together.")
    options = parser.parse_args()
    print(f"{processor_name()}\n")
    heap.share_heaps_between_threads()
    return 0 if asyncio.run(measure(options.cases, options.at_once)) else 1


if __name__ == "__main__":
    sys.exit(main())
