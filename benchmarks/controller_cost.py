"""Measures the controller's processor time for a streamed token, with 1,000 streams.

The real link, router, metrics, routes, K3 parser, detokenizer and HTTP server run in this process, without Ray or a
model, and with a made-up vocabulary of K3's size. Its user and system time count, in all threads. A second process is
the replica and the clients, and does not count. It reports one random token for each stream, and reads each one from
its socket before it reports again, so every token takes a write of its own.

The first figure runs from the first connection to the last byte, so it includes each request's preparation and end.
Exits 1 if that is over the target in any case but the one with logprobs.
"""

import asyncio
import multiprocessing
import random
import socket
import statistics
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from common.harness import median_and_range, parser_for, positive, processor_name
from common.light_client import Stream, read_to_end
from kimi_launch.orchestrator.backend import Abort, OutputListener, Unavailable
from kimi_launch.orchestrator.chat.grammars.engine import Grammars
from kimi_launch.orchestrator.chat.k3.dialect import K3Dialect
from kimi_launch.orchestrator.chat.markup import Control, Piece, close_tag, open_tag
from kimi_launch.orchestrator.cluster.transport import EngineAddress, EngineClient, ZmqEngineChannel
from kimi_launch.orchestrator.controller import heap
from kimi_launch.orchestrator.controller.http_server import serving_http
from kimi_launch.orchestrator.controller.routing.router import Router
from kimi_launch.orchestrator.preflight.verdict import prepare, require_feasible
from kimi_launch.orchestrator.recipe import read_recipe
from kimi_launch.orchestrator.server.app import create_app
from kimi_launch.orchestrator.server.served import ServedModel, load_served_model
from kimi_launch.orchestrator.tokenizer.tokenizer import Tokenizer
from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary
from kimi_launch.workers.messages import (
    EngineCoreOutputs,
    Logprobs,
    LogprobTable,
    Request,
    RequestOutput,
    SchedulerStats,
)

TARGET_US = 30  # in the busiest process. There is only one, so this also keeps the sum of all under its target of 60.
VOCAB_SIZE, MAX_SEQ_LEN = 163_840, 2**20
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


class Relay:
    """This backend is the part of the supervisor that a token passes."""

    def __init__(self, engine_client: EngineClient) -> None:
        self._engine_client = engine_client
        self._router = Router(engine_client.send)
        self.cpu_s: list[float] = []  # this process's, as each report came

    async def run(self) -> None:
        await self._engine_client.wait_for_engines()
        while True:
            replica, report = await self._engine_client.receive()
            self.cpu_s.append(time.process_time())
            self._router.deliver(replica, report)

    def submit(self, request: Request, listener: OutputListener) -> Abort:
        return self._router.submit(request, listener)

    def unhealthy_reason(self) -> None:
        return None

    async def status(self) -> dict[str, Any]:
        await asyncio.Event().wait()  # There are no ranks to ask.
        raise Unavailable


@cache
def served_model(max_queued: int) -> ServedModel:
    """Returns the demo's model, with K3's limits and its vocabulary filled up to K3's size."""
    plan = prepare(require_feasible(read_recipe("demo"))[0])
    model = load_served_model(plan.model_folder, plan.settings, "nano-k3", max_queued=max_queued)
    known, special = model.vocabulary.ordinary, list(model.vocabulary.special_ids)
    ordinary = [*known, *(b" %x" % token for token in range(len(known), VOCAB_SIZE - len(special)))]
    vocabulary = Vocabulary(ordinary, special)
    tokenizer = Tokenizer(vocabulary)
    dialect = K3Dialect(vocabulary, Grammars(vocabulary, tokenizer, VOCAB_SIZE, model.end_ids), has_medium_effort=False)
    limits = {"vocab_size": VOCAB_SIZE, "max_seq_len": MAX_SEQ_LEN, "max_prompt_tokens": MAX_SEQ_LEN}
    return replace(model, vocabulary=vocabulary, tokenizer=tokenizer, dialect=dialect, **limits)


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
    engine_address: EngineAddress, address: tuple[str, int], case: Case, markup: list[int], clients: int, steps: int
) -> None:
    channel, streams, requests = channel_to(engine_address), [], []
    time.sleep(0.1)  # for the greeting
    while len(streams) < clients:  # They come one at a time, which tells whose request is whose.
        streams.append(Stream(address, case.route, case.body))
        streams[-1].send()
        (inputs,) = channel.receive(wait=True)
        requests += inputs.new_requests
    for step in range(steps):
        tokens = random.choices(WORDS, k=clients)
        ids = [[token] if step else [*markup, token] for token in tokens]
        channel.send(EngineCoreOutputs(list(map(output_for, requests, ids)), SchedulerStats(running=clients)))
        for stream, token in zip(streams, tokens, strict=True):
            await_word(stream, token)
    ends = [replace(output_for(request, []), finish_reason="length") for request in requests]
    channel.send(EngineCoreOutputs(ends, SchedulerStats()))
    read_to_end(streams)
    for stream in streams:
        stream.socket.close()


async def measure(names: list[str], clients: int, steps: int, rounds: int) -> bool:
    model, loop, met = served_model(clients), asyncio.get_running_loop(), True
    with (
        closing(EngineClient("127.0.0.1", 1)) as engine_client,
        socket.create_server(("127.0.0.1", 0)) as listener,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        relay = Relay(engine_client)
        relaying, app = asyncio.create_task(relay.run()), create_app(relay, model, None)
        heap.tune_garbage_collector()
        async with serving_http(app, listener):
            print("| case | microseconds a token | in the steps alone |\n|---|--:|--:|")
            for name in names:
                case, in_all, in_steps = CASES[name], [], []
                script = case, ids_of(case.markup, model.vocabulary), clients, steps
                for _ in range(rounds):
                    relay.cpu_s.clear()
                    began_s = time.process_time()
                    await loop.run_in_executor(
                        pool, play, engine_client.engine_addresses[0], listener.getsockname(), *script
                    )
                    in_all.append((time.process_time() - began_s) / steps / clients * 1e6)
                    in_steps.append((relay.cpu_s[-1] - relay.cpu_s[0]) / steps / clients * 1e6)
                print(f"| {name} | {median_and_range(in_all, 1)} | {statistics.median(in_steps):.1f} |", flush=True)
                met &= statistics.median(in_all) <= TARGET_US or not case.has_target
        relaying.cancel()
    return met


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--clients", type=positive, default=1000)
    parser.add_argument("--steps", type=positive, default=200, help="The tokens of each answer.")
    parser.add_argument("--rounds", type=positive, default=3)
    options = parser.parse_args()
    print(f"{processor_name()}; {options.clients:,} streams of {options.steps:,} tokens\n")
    heap.share_heaps_between_threads()
    met = asyncio.run(measure(options.cases, options.clients, options.steps, options.rounds))
    print(f"\nThe target of {TARGET_US} microseconds is {'met' if met else 'missed'}.")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
