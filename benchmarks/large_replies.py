"""This measures the controller's peak memory under the largest legal requests, and the gaps in a stream beside them.

The real link, router, metrics, routes and HTTP server run in a fresh process for each case, without Ray or a model, and
with a made-up vocabulary of K3's size. A second process is the replica and the client: it reports 8,192 scored prompt
tokens, or 4 tokens for each of 256 sequences, as fast as the controller takes them. A third is the neighbour, with its
own link: it reports a token, reads it from its stream, and sleeps for 2 ms.

A busy machine lengthens the gaps. The last column leaves that out: it is the most CPU time that the controller spent
while a task in its loop waited for a timer and then for as many turns as a token takes. Exits 1 if the memory or the
gap misses its target.
"""

import asyncio
import http.client
import json
import multiprocessing
import random
import resource
import socket
import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from multiprocessing.synchronize import Event
from typing import Any

import psutil

from common.front_end import VOCAB_SIZE, Relay, served_model
from common.harness import parser_for, processor_name
from common.light_client import Stream
from kimi_launch.orchestrator.backend import Abort, OutputListener
from kimi_launch.orchestrator.cluster.transport import EngineAddress, EngineClient, ZmqEngineChannel
from kimi_launch.orchestrator.controller import heap
from kimi_launch.orchestrator.controller.http_server import serving_http
from kimi_launch.orchestrator.server.app import create_app
from kimi_launch.orchestrator.server.fields import (
    MAX_SCORING_PROMPT_TOKENS,
    MAX_SEQUENCES,
    MAX_TOTAL_IDS,
    max_scored_tokens,
)
from kimi_launch.orchestrator.server.openai.tokens import MAX_TOKENS
from kimi_launch.workers.messages import (
    EngineCoreOutputs,
    Logprobs,
    LogprobTable,
    Request,
    RequestOutput,
    SchedulerStats,
)

TARGET_BYTES, TARGET_GAP_S = 2**30, 0.1
PREFILL_TOKENS, BATCH, TOKENS_A_STEP = 8192, 256, 4
TURNS_OF_A_TOKEN = 4  # at most: the socket, the link, the batch of writes and the task of a stream
NEIGHBOUR = "neighbour"
SPAWN = multiprocessing.get_context("spawn")

Address = tuple[str, int]


def ids(count: int) -> list[int]:
    return random.Random(count).choices(range(1000, VOCAB_SIZE - 1000), k=count)


def echo(prompts: int, tokens: int, **fields: Any) -> dict[str, Any]:
    return {"prompt": [ids(tokens // prompts)] * prompts, "echo": True, "logprobs": 20, "max_tokens": 0, **fields}


def largest_echo() -> dict[str, Any]:
    """It reaches both limits: the answers take the entries that the prompts leave."""
    prompts = 32
    max_tokens = (max_scored_tokens(20) - MAX_SCORING_PROMPT_TOKENS) // prompts
    return echo(prompts, MAX_SCORING_PROMPT_TOKENS, max_tokens=max_tokens)


def generate(logprobs: int) -> dict[str, Any]:
    max_tokens = max_scored_tokens(logprobs) // MAX_SEQUENCES
    return {"prompt": "Hi", "n": MAX_SEQUENCES, "logprobs": logprobs, "max_tokens": max_tokens}


def chat(logprobs: int) -> dict[str, Any]:
    messages = [{"role": "user", "content": "Hi"}]
    return {"messages": messages, "n": MAX_SEQUENCES, "logprobs": True, "top_logprobs": logprobs}


@dataclass(frozen=True)
class Case:
    body: Callable[[], dict[str, Any]]
    route: str = "/v1/completions"


CASES = {
    "echo-20-n3": Case(lambda: echo(1, 130_000, n=3)),
    "echo-20": Case(largest_echo),
    "echo-20-streamed": Case(lambda: largest_echo() | {"stream": True}),
    "completion-20": Case(lambda: generate(20)),
    "completion-0": Case(lambda: generate(0)),
    "chat-20": Case(lambda: chat(20), "/v1/chat/completions"),
    "chat-0": Case(lambda: chat(0), "/v1/chat/completions"),
    "token-ids": Case(
        lambda: {"prompt": ids(MAX_TOTAL_IDS // 32), "n": 32, "max_tokens": 1, "return_token_ids": True},
    ),
    "tokenize": Case(lambda: {"prompt": "\x7f" * MAX_TOKENS, "return_token_strs": True}, "/tokenize"),
    "detokenize": Case(lambda: {"tokens": ids(MAX_TOKENS)}, "/detokenize"),
}


class TwoLinks(Relay):
    """The neighbour's requests go to its own process, which the large request's replica cannot hold up."""

    def __init__(self, engine_client: EngineClient, neighbour: Relay) -> None:
        super().__init__(engine_client)
        self._neighbour = neighbour
        self.most_cpu_s = 0.0

    def submit(self, request: Request, listener: OutputListener) -> Abort:
        relay = self._neighbour if request.cache_salt == NEIGHBOUR else super()
        return relay.submit(request, listener)

    async def watch(self) -> None:
        while True:
            began = time.process_time()
            await asyncio.sleep(0.002)
            for _ in range(TURNS_OF_A_TOKEN):
                await asyncio.sleep(0)
            self.most_cpu_s = max(self.most_cpu_s, time.process_time() - began)


def stream_beside(engine_address: EngineAddress, address: Address, token: int, began: Event, done: Event) -> float:
    """Returns the longest gap between two tokens."""
    channel = ZmqEngineChannel(engine_address)
    time.sleep(0.1)  # for the greeting
    stream = Stream(address, "/v1/completions", {"prompt": "Hi", "cache_salt": NEIGHBOUR})
    stream.send()
    (request,) = channel.receive(wait=True)[0].new_requests
    stream.read()  # the headers
    began.set()
    longest, last = 0.0, time.perf_counter()
    while not done.is_set():
        channel.send(EngineCoreOutputs([RequestOutput(request.id, [token])], SchedulerStats()))
        stream.socket.recv(2**16)
        longest, last = max(longest, time.perf_counter() - last), time.perf_counter()
        time.sleep(0.002)
    stream.socket.close()
    return longest


def post(address: Address, route: str, body: bytes) -> int:
    """Returns the size of the reply."""
    with closing(http.client.HTTPConnection(*address)) as connection:
        connection.request("POST", route, body)
        response, size = connection.getresponse(), 0
        if response.status != 200:
            raise RuntimeError(f"the server answered {response.status}: {response.read().decode()}")
        while data := response.read(2**20):
            size += len(data)
        return size


class Replica:
    def __init__(self, engine_address: EngineAddress, address: Address, token: int) -> None:
        self._channel = ZmqEngineChannel(engine_address)
        self._pacer = http.client.HTTPConnection(*address)
        self._token = token
        self._running = deque[tuple[Request, int]]()  # with the tokens that are left
        self._row: LogprobTable | None = None

    def step(self) -> None:
        for request in (request for each in self._channel.receive(wait=False) for request in each.new_requests):
            self._prefill(request)
            self._running.append((request, request.max_tokens))
        outputs = []
        for _ in range(min(BATCH, len(self._running))):
            request, left = self._running.popleft()
            count = min(left, TOKENS_A_STEP)
            scores, finish = self._rows(count), None if left > count else "length"
            outputs.append(RequestOutput(request.id, [self._token] * count, scores, finish_reason=finish))
            if not finish:
                self._running.append((request, left - count))
        if outputs:
            self._report(outputs)
        else:
            time.sleep(0.01)

    def _prefill(self, request: Request) -> None:
        if (alternatives := request.sampling.logprobs) is None:
            return
        self._row = LogprobTable(alternatives)
        self._row.append(Logprobs(-1 / 3, [(token, -token / 7000) for token in ids(alternatives)]))
        if request.score_prompt:
            for first in range(1, len(request.prompt), PREFILL_TOKENS):
                chunk = self._rows(min(PREFILL_TOKENS, len(request.prompt) - first))
                self._report([RequestOutput(request.id, [], self._rows(0), chunk)])

    def _rows(self, count: int) -> LogprobTable | None:
        return self._row and LogprobTable(self._row.alternatives, self._row.data * count)

    def _report(self, outputs: list[RequestOutput]) -> None:
        """Reports, and then waits for a reply from the controller's loop, so that no backlog builds up."""
        self._channel.send(EngineCoreOutputs(outputs, SchedulerStats()))
        self._pacer.request("GET", "/health")
        self._pacer.getresponse().read()


def ask(name: str, engine_address: EngineAddress, address: Address, token: int, began: Event, done: Event) -> int:
    try:
        replica, body = Replica(engine_address, address, token), json.dumps(CASES[name].body()).encode()
        began.wait()
        with ThreadPoolExecutor(1) as client:
            size = client.submit(post, address, CASES[name].route, body)
            while not size.done():
                replica.step()
        time.sleep(0.5)  # Freeing the request counts too.
        return size.result()
    finally:
        done.set()


async def serve(name: str) -> tuple[int, float, float, int]:
    model, loop = served_model(2 * MAX_SEQUENCES), asyncio.get_running_loop()
    token = next(token for token, data in enumerate(model.vocabulary.ordinary) if len(data) == 4 and data.isalpha())
    with (
        closing(EngineClient("127.0.0.1", 1)) as link,
        closing(EngineClient("127.0.0.1", 1)) as neighbours_link,
        socket.create_server(("127.0.0.1", 0)) as listener,
        SPAWN.Manager() as manager,
        ProcessPoolExecutor(2, SPAWN) as pool,
    ):
        neighbour = Relay(neighbours_link)
        relay = TwoLinks(link, neighbour)
        app, shared = create_app(relay, model, None), (listener.getsockname(), token, manager.Event(), manager.Event())
        heap.tune_garbage_collector()
        relaying = asyncio.gather(relay.run(), neighbour.run(), relay.watch())
        async with serving_http(app, listener):
            before = psutil.Process().memory_info().rss
            gap_s, size = await asyncio.gather(
                loop.run_in_executor(pool, stream_beside, neighbours_link.engine_addresses[0], *shared),
                loop.run_in_executor(pool, ask, name, link.engine_addresses[0], *shared),
            )
        relaying.cancel()
        await asyncio.gather(relaying, return_exceptions=True)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before, gap_s, relay.most_cpu_s, size


def measure(name: str) -> tuple[int, float, float, int]:
    heap.share_heaps_between_threads()
    return asyncio.run(serve(name))


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE", help=", ".join(CASES))
    names, met = parser.parse_args().cases, True
    print(f"{processor_name()}\n")
    print("| case | reply, MiB | added peak, MiB | longest gap, ms | in CPU time, ms |\n|---|--:|--:|--:|--:|")
    for name in names:
        with ProcessPoolExecutor(1, SPAWN) as controller:
            added, gap_s, cpu_s, size = controller.submit(measure, name).result()
        figures = size / 2**20, added / 2**20, gap_s * 1000, cpu_s * 1000
        print(f"| {name} |", *(f"{figure:,.0f} |" for figure in figures), flush=True)
        met &= added < TARGET_BYTES and gap_s < TARGET_GAP_S
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
