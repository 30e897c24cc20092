"""The controller's CPU time for each streamed token, from a ZeroMQ report to the clients' sockets.

The real link, router, metrics, routes and HTTP server run here, without Ray or a model. A second process is both the
replica and the clients: it reports one token for each stream, and reads them all before it reports again, so no two
tokens share a chunk.
"""

import asyncio
import multiprocessing
import socket
import time
from collections.abc import AsyncGenerator
from concurrent.futures import ProcessPoolExecutor
from contextlib import aclosing, closing
from functools import cache
from typing import Any

from common.harness import median_and_range, parser_for, positive
from common.light_client import Stream, read_to_end
from kimi_launch.orchestrator.backend import Unavailable
from kimi_launch.orchestrator.cluster.transport import EngineAddress, EngineClient, ZmqEngineChannel
from kimi_launch.orchestrator.controller.http_server import serving_http
from kimi_launch.orchestrator.controller.routing.router import Router
from kimi_launch.orchestrator.preflight.verdict import prepare, require_feasible
from kimi_launch.orchestrator.recipe import read_recipe
from kimi_launch.orchestrator.server.app import create_app
from kimi_launch.orchestrator.server.served import load_served_model
from kimi_launch.workers.messages import EngineCoreOutputs, Request, RequestOutput, SchedulerStats

ROUTES: dict[str, dict[str, Any]] = {
    "/v1/completions": {"prompt": "Hello"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}]},
}


class Relay:
    """The part of the supervisor that a token passes."""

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

    async def generate(self, request: Request) -> AsyncGenerator[RequestOutput, None]:
        async with aclosing(self._router.generate(request)) as outputs:
            async for output in outputs:
                yield output

    def unhealthy_reason(self) -> None:
        return None

    async def status(self) -> dict[str, Any]:
        await asyncio.Event().wait()  # there are no ranks to ask
        raise Unavailable


mailbox_of = cache(ZmqEngineChannel)


def play(
    engine_address: EngineAddress, address: tuple[str, int], route: str, clients: int, steps: int, token: int
) -> None:
    channel = mailbox_of(engine_address)
    streams = [Stream(address, route, ROUTES[route]) for _ in range(clients)]
    time.sleep(0.1)  # for the greeting
    for stream in streams:
        stream.send()
    ids: list[int] = []
    while len(ids) < clients:
        ids += [request.id for command in channel.receive(wait=True) for request in command.new_requests]
    for stream in streams:
        stream.read()  # the headers
    report = EngineCoreOutputs([RequestOutput(each, [token]) for each in ids], SchedulerStats(running=clients))
    for _ in range(steps):
        channel.send(report)
        for stream in streams:
            stream.read()
    channel.send(
        EngineCoreOutputs([RequestOutput(each, [token], finish_reason="length") for each in ids], SchedulerStats())
    )
    read_to_end(streams)
    if any(len(stream.events()) <= steps for stream in streams):
        raise RuntimeError("some tokens shared a chunk, so the figure would be too low")


async def measure(clients: int, steps: int, rounds: int) -> None:
    plan = prepare(require_feasible(read_recipe("demo"))[0])
    model = load_served_model(plan.model_folder, plan.settings, "nano-k3", max_queued=clients)
    token = model.vocabulary.ordinary.index(b"a")
    loop = asyncio.get_running_loop()
    with (
        closing(EngineClient("127.0.0.1", 1)) as engine_client,
        socket.create_server(("127.0.0.1", 0), backlog=clients) as listener,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        relay = Relay(engine_client)
        relaying = asyncio.create_task(relay.run())
        async with serving_http(create_app(relay, model, None), listener):
            print("| route | CPU microseconds a token |\n|---|--:|")
            for route in ROUTES:
                costs = []
                for _ in range(rounds):
                    relay.cpu_s.clear()
                    script = engine_client.engine_addresses[0], listener.getsockname(), route, clients, steps, token
                    await loop.run_in_executor(pool, play, *script)
                    costs.append((relay.cpu_s[-1] - relay.cpu_s[0]) / steps / clients * 1e6)
                print(f"| {route} | {median_and_range(costs, 1)} |", flush=True)
        relaying.cancel()


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--clients", type=positive, default=64)
    parser.add_argument("--steps", type=positive, default=200, help="of each round")
    parser.add_argument("--rounds", type=positive, default=5)
    arguments = parser.parse_args()
    asyncio.run(measure(arguments.clients, arguments.steps, arguments.rounds))


if __name__ == "__main__":
    main()
