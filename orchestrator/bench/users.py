"""This module simulates users, each of whom sends the next request as soon as the last is answered."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

from kimi_launch.orchestrator.bench.workload import Workload
from kimi_launch.orchestrator.utils.http_client import ServerClient
from kimi_launch.workers.spec.errors import LaunchError


@dataclass(slots=True)
class Exchange:
    """An exchange records the timing of one request and its answer, in seconds on one clock."""

    sent: float
    chunks: list[tuple[float, int]] = field(default_factory=list)  # when each came, and its tokens
    ended: float = 0.0
    error: str | None = None

    @property
    def tokens(self) -> int:
        return sum(tokens for _, tokens in self.chunks)


def ask(server: ServerClient, request: dict[str, Any]) -> Exchange:
    exchange = Exchange(time.perf_counter())
    try:
        with server.stream("/v1/completions", request) as events:
            for event in events:
                match event:
                    case {"choices": [{"token_ids": [_, *more]}]}:
                        exchange.chunks.append((time.perf_counter(), 1 + len(more)))
        if exchange.tokens != request["max_tokens"]:
            exchange.error = f"the answer had {exchange.tokens} of {request['max_tokens']} tokens"
    except LaunchError as error:
        exchange.error = str(error)
    exchange.ended = time.perf_counter()
    return exchange


def run_users(
    connect: Callable[[], ServerClient], workload: Workload, numbers: range, users: int
) -> Iterator[Exchange]:
    """Sends the workload's requests of these numbers, and yields each as it ends."""
    waiting: SimpleQueue[int] = SimpleQueue()
    ended: SimpleQueue[Exchange | Exception] = SimpleQueue()
    for number in numbers:
        waiting.put(number)

    def user(server: ServerClient) -> None:
        try:
            while True:
                ended.put(ask(server, workload.request(waiting.get_nowait())))
        except Empty:
            return
        except Exception as error:  # the caller would otherwise wait for good
            ended.put(error)

    with ExitStack() as stack:
        # A client each, since one holds 100 connections at most. Making one is slow, so all come before the first send.
        servers = [stack.enter_context(closing(connect())) for _ in range(users)]
        for server in servers:
            threading.Thread(target=user, args=(server,), daemon=True).start()
        for _ in numbers:
            if isinstance(result := ended.get(), Exception):
                raise result
            yield result
