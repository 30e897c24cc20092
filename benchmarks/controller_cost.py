"""This measures the controller's processor time for a streamed token, with 1,000 streams.

The real link, router, metrics, routes, K3 parser, detokenizer and HTTP server run in this process, without Ray or a
model, and with a made-up vocabulary of K3's size. Its user and system time count, in all threads. A second process is
the replicas and the clients, and does not count. It reports one random token for each stream, and reads each one from
its socket before it reports again, so every token takes a write of its own. The kernel charges the writer for
loopback's delivery and for waking the reader, which remote clients would not cost it.

The first figure runs from the first connection to the last byte, so it includes each request's preparation and end.
Exits 1 if that is over the target in any case but the one with logprobs. The tokens a second are the steps' alone.
"""

import argparse
import asyncio
import multiprocessing
import random
import socket
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from statistics import median
from typing import Any

import psutil

from common.front_end import VOCAB_SIZE, Relay, served_model
from common.harness import median_and_range, parser_for, positive, processor_name
from common.light_client import Stream, read_to_end
from kimi_launch.orchestrator.chat.markup import Control, Piece, close_tag, open_tag
from kimi_launch.orchestrator.cluster.transport import EngineAddress, EngineClient, ZmqEngineChannel
from kimi_launch.orchestrator.controller import heap
from kimi_launch.orchestrator.controller.http_server import serving_http
from kimi_launch.orchestrator.controller.routing.policy import RoutingPolicy, routing_policy_for
from kimi_launch.orchestrator.preflight.verdict import require_feasible
from kimi_launch.orchestrator.recipe import read_recipe
from kimi_launch.orchestrator.server.app import create_app
from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary
from kimi_launch.workers.messages import (
    EngineCoreOutputs,
    Logprobs,
    LogprobTable,
    Request,
    RequestOutput,
    SchedulerStats,
)
from kimi_launch.workers.spec.parallel_config import ParallelConfig

TARGET_US = 30  # in the busiest process. There is only one, so this also keeps the sum of all under its target of 60.
WORDS = range(10_000, VOCAB_SIZE - 1000)  # ids that are made up


@dataclass(frozen=True)
class Case:
    """A case is a request, and the markup with which the model's answer begins."""

    route: str
    body: dict[str, Any]
    markup: Sequence[Piece] = ()
    has_target: bool = True


_CHAT, _HELLO = "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}]}
_ANSWER = [*close_tag("think"), *open_tag("response")]
_CALL = [*open_tag("tools"), *open_tag("call", tool="write"), *open_tag("argument", key="text", type="string")]
CASES = {
    "chat": Case(_CHAT, _HELLO, _ANSWER),
    "chat-reasoning": Case(_CHAT, _HELLO),
    "chat-tool-call": Case(_CHAT, _HELLO, [*_ANSWER, *close_tag("response"), *_CALL]),
    "chat-stop-strings": Case(_CHAT, _HELLO | {"stop": ["\nUser:", "</answer>", "###", "Observation:"]}, _ANSWER),
    "chat-usage": Case(_CHAT, _HELLO | {"stream_options": {"continuous_usage_stats": True}}, _ANSWER),
    "chat-logprobs": Case(_CHAT, _HELLO | {"logprobs": True, "top_logprobs": 5}, _ANSWER, has_target=False),
    "completions": Case("/v1/completions", {"prompt": "Hello"}),
    "messages": Case("/v1/messages", _HELLO | {"max_tokens": 32_000}, _ANSWER),
    "responses": Case("/v1/responses", {"input": "Hello"}, _ANSWER),
}


def policy_for(replicas: int) -> RoutingPolicy | None:
    inputs = require_feasible(read_recipe("dep16_gb300"))[0]
    layout = ParallelConfig(replicas, replicas, dp_size=replicas)
    return routing_policy_for(replace(inputs.settings, parallel_config=layout), inputs.budget.sizes.pages)


def ids_of(markup: Sequence[Piece], vocabulary: Vocabulary) -> list[int]:
    ids = []
    for piece in markup:
        if isinstance(piece, Control):
            ids.append(vocabulary.special_ids[piece.value])
        else:
            ids += [vocabulary.ordinary.index(bytes([byte])) for byte in str(piece).encode()]
    return ids


def output_for(request: Request, token_ids: list[int]) -> RequestOutput:
    if (alternatives := request.sampling.logprobs) is None:
        return RequestOutput(request.id, token_ids)
    scores = LogprobTable(alternatives)
    for token in token_ids:
        scores.append(Logprobs(-1 / 3, [(token + rank, -1 / 3 - rank) for rank in range(alternatives)]))
    return RequestOutput(request.id, token_ids, scores)


def await_word(stream: Stream, token: int) -> None:
    word, received = b' %x"' % token, b""
    while word not in received:
        if not (data := stream.socket.recv(2**16)):
            raise RuntimeError(f"a stream ended before its token came: {received.decode()}")
        received += data


channel_to = cache(ZmqEngineChannel)


def play(
    engines: list[EngineAddress], address: tuple[str, int], case: Case, markup: list[int], clients: int, steps: int
) -> tuple[float, float]:
    """Returns the seconds that the steps took: of the server's processor time, and by the clock."""
    channels, server = list(map(channel_to, engines)), psutil.Process().parent()
    served = {channel: dict[Stream, Request]() for channel in channels}
    time.sleep(0.1)  # for the greetings
    for _ in range(clients):  # They come one at a time, which tells whose request is whose.
        stream = Stream(address, case.route, case.body)
        stream.send()
        for channel in channels:
            for request in channel.receive(wait=True)[0].new_requests:
                served[channel][stream] = request
    began = sum(server.cpu_times()[:2]), time.perf_counter()
    for step in range(steps):
        words, before = {}, [] if step else markup
        for channel, requests in served.items():
            words |= {stream: random.choice(WORDS) for stream in requests}
            outputs = [output_for(request, [*before, words[stream]]) for stream, request in requests.items()]
            channel.send(EngineCoreOutputs(outputs, SchedulerStats(running=len(requests))))
        for stream, token in words.items():
            await_word(stream, token)
    taken_s = sum(server.cpu_times()[:2]) - began[0], time.perf_counter() - began[1]
    for channel, requests in served.items():
        ends = [replace(output_for(request, []), finish_reason="length") for request in requests.values()]
        channel.send(EngineCoreOutputs(ends, SchedulerStats()))
    read_to_end(list(words))
    for stream in words:
        stream.socket.close()
    return taken_s


def hold_the_gil() -> None:
    while True:
        pass


async def measure(options: argparse.Namespace) -> bool:
    model, loop, met = served_model(options.clients), asyncio.get_running_loop(), True
    tokens = options.clients * options.steps
    with (
        closing(EngineClient("127.0.0.1", options.replicas)) as engine_client,
        socket.create_server(("127.0.0.1", 0)) as listener,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        relay = Relay(engine_client, policy_for(options.replicas))
        relaying, app = asyncio.create_task(relay.run()), create_app(relay, model, None)
        addresses = engine_client.engine_addresses, listener.getsockname()
        heap.tune_garbage_collector()
        async with serving_http(app, listener):
            if options.busy_thread:
                threading.Thread(target=hold_the_gil, daemon=True).start()
            print("| case | microseconds a token | in the steps alone | tokens a second |\n|---|--:|--:|--:|")
            for name in options.cases:
                case, in_all, in_steps, rates = CASES[name], [], [], []
                script = case, ids_of(case.markup, model.vocabulary), options.clients, options.steps
                for _ in range(options.rounds):
                    began_s = time.process_time()
                    steps_cpu_s, steps_s = await loop.run_in_executor(pool, play, *addresses, *script)
                    in_all.append((time.process_time() - began_s) / tokens * 1e6)
                    in_steps.append(steps_cpu_s / tokens * 1e6)
                    rates.append(tokens / steps_s)
                figures = f"{median_and_range(in_all, 1)} | {median(in_steps):.1f} | {median(rates):,.0f}"
                print(f"| {name} | {figures} |", flush=True)
                met &= median(in_all) <= TARGET_US or not case.has_target
        relaying.cancel()
    return met


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--clients", type=positive, default=1000)
    parser.add_argument("--replicas", type=positive, default=1, help="Each sends its own report in each step.")
    parser.add_argument("--steps", type=positive, default=444, help="The default is an agent's median answer.")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument(
        "--busy-thread",
        action="store_true",
        help="Runs Python in a thread, as preparing long prompts does. Its time counts, so the target does not apply.",
    )
    options = parser.parse_args()
    print(f"{processor_name()}; {options.clients:,} streams of {options.steps:,} tokens\n")
    heap.share_heaps_between_threads()
    met = asyncio.run(measure(options))
    if options.busy_thread:
        return 0
    print(f"\nThe target of {TARGET_US} microseconds is {'met' if met else 'missed'}.")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
