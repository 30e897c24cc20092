"""This module runs the sequences of one HTTP request side by side."""

import asyncio
import itertools
from collections.abc import Iterator, Sequence
from contextlib import aclosing
from typing import Protocol, Self

from kimi_launch.orchestrator.backend import Backend, Unavailable
from kimi_launch.orchestrator.server.errors import ApiError
from kimi_launch.orchestrator.utils.wakeup import Wakeup
from kimi_launch.workers.messages import Request, RequestOutput

request_ids = itertools.count(1)

_STARTED_AT_ONCE = 32  # choices in one turn of the event loop, since routing each takes a fraction of a millisecond


class Choice(Protocol):
    """A choice is one sequence of a request. It gathers the engine's outputs until the reply takes them."""

    request: Request
    finish_reason: str | None  # Setting it before the engine has finished aborts the request.

    async def add(self, output: RequestOutput) -> None: ...


class Generation:
    """A generation feeds each choice from its own task, so a slow reader delays neither a stop nor another choice.

    Leaving the context aborts whatever is still in the engine.
    """

    def __init__(self, backend: Backend, choices: Sequence[Choice]) -> None:
        self._backend = backend
        self._choices = choices
        self._unfinished = len(choices)
        self._advanced: set[int] = set()
        self._failure: Exception | None = None
        self._news = Wakeup()
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        try:
            for index in range(len(self._choices)):
                if index and index % _STARTED_AT_ONCE == 0:
                    await asyncio.sleep(0)
                self._tasks.append(asyncio.create_task(self._feed(index)))
        except asyncio.CancelledError:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Iterator[int]:
        """Returns the indices of the choices that have advanced, by however many outputs, since each was last given."""
        while not self._advanced:
            if self._failure:
                raise self._failure
            if not self._unfinished:
                raise StopAsyncIteration
            await self._news.wait()
        advanced, self._advanced = self._advanced, set()
        return self._in_order(advanced)

    async def admitted(self, within_s: float) -> None:
        """Raises `Unavailable` if the backend does so within this time, and before any output."""
        if not (self._advanced or self._failure):
            await asyncio.wait([self._news.wait()], timeout=within_s)
        if isinstance(self._failure, Unavailable) and not self._advanced:
            raise self._failure

    def _in_order(self, indices: set[int]) -> Iterator[int]:
        for index in sorted(indices):
            self._advanced.discard(index)  # It may have advanced again while those before it were being sent.
            yield index

    async def _feed(self, index: int) -> None:
        choice = self._choices[index]
        try:
            async with aclosing(self._backend.generate(choice.request)) as outputs:
                while not (choice.finish_reason or self._failure):
                    output = await anext(outputs)
                    if output.finish_reason == "error":
                        raise ApiError(output.error or "the engine failed this request", status=500)
                    await choice.add(output)
                    self._advanced.add(index)
                    if choice.finish_reason:
                        self._unfinished -= 1
                    self._news.wake()
        except Exception as error:
            self._failure = self._failure or error
            self._news.wake()
