"""This module runs the sequences of one HTTP request side by side."""

import asyncio
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, Self

from kimi_launch.orchestrator.backend import Abort, OutputListener, Unavailable
from kimi_launch.orchestrator.server.errors import ApiError
from kimi_launch.orchestrator.utils.wakeup import Wakeup
from kimi_launch.workers.messages import Request, RequestOutput

request_ids = itertools.count(1)

_STARTED_AT_ONCE = 32  # choices in one turn of the event loop, since routing each takes a fraction of a millisecond

Submit = Callable[[Request, OutputListener], Abort]  # as `Backend.submit`


class Choice(Protocol):
    """A choice is one sequence of a request. It gathers the engine's outputs until the reply takes them."""

    request: Request
    finish_reason: str | None  # Setting it before the engine has finished aborts the request.
    cached_tokens: int

    @property
    def completion_tokens(self) -> int: ...

    def add(self, output: RequestOutput) -> None: ...


def _do_nothing() -> None:
    pass


class Generation:
    """A generation feeds each choice as its outputs arrive, so a slow reader delays neither a stop nor another choice.

    The reader is woken when a choice finishes or fails. Any other output only calls `on_advance`, which may `wake` it.
    Leaving the context aborts whatever is still in the engine.
    """

    __slots__ = ("_aborts", "_choices", "_failure", "_on_advance", "_reader", "_submit", "_unfinished", "advanced")

    def __init__(self, submit: Submit, choices: Sequence[Choice], on_advance: Callable[[], None] = _do_nothing) -> None:
        self.advanced: set[int] = set()  # the choices that have had outputs since they were last taken
        self._submit = submit
        self._choices = choices
        self._on_advance = on_advance
        self._unfinished = len(choices)
        self._failure: Exception | None = None
        self._reader = Wakeup()
        self._aborts: list[Abort] = []

    async def __aenter__(self) -> Self:
        try:
            for index, choice in enumerate(self._choices):
                if index and index % _STARTED_AT_ONCE == 0:
                    await asyncio.sleep(0)
                self._aborts.append(self._submit(choice.request, _ChoiceListener(self, index)))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        for abort in self._aborts:
            abort()
        # Each of these would keep the prompts in a cycle until the next garbage collection.
        self._aborts.clear()
        self._on_advance = _do_nothing
        self._failure = None

    async def admitted(self, within_s: float) -> None:
        """Raises `Unavailable` if the backend does so within this time, and before any output."""
        if not (self.advanced or self._failure):
            await asyncio.wait([self.wait()], timeout=within_s)
        if isinstance(self._failure, Unavailable) and not self.advanced:
            raise self._failure

    async def finished(self) -> None:
        """Returns when every choice has finished, or raises the failure."""
        while self._unfinished and not self._failure:
            await self.wait()
        if self._failure:
            raise self._failure

    def has_more(self) -> bool:
        """Returns whether a choice is running or has yet to be taken. Raises the failure once none is to be taken."""
        if self._failure and not self.advanced:
            raise self._failure
        return bool(self.advanced or self._unfinished)

    def take(self) -> Iterator[int]:
        """Yields the choices that have advanced, in order. One that advances after its turn is left for next time."""
        for index in sorted(self.advanced):
            self.advanced.remove(index)
            yield index

    def wait(self) -> asyncio.Future[None]:
        return self._reader.wait()

    def wake(self) -> None:
        self._reader.wake()

    def feed(self, index: int, output: RequestOutput) -> bool:
        """Returns whether that choice wants more outputs."""
        if self._failure:
            return False
        choice = self._choices[index]
        try:
            if output.finish_reason == "error":
                raise ApiError(output.error or "the engine failed this request", status=500)
            choice.add(output)
        except Exception as error:
            self.fail(error)
            return False
        self.advanced.add(index)
        if choice.finish_reason:
            self._unfinished -= 1
            self.wake()
            return False
        self._on_advance()
        return True

    def fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        self.wake()


class _ChoiceListener:
    """This `OutputListener` tells a generation which of its choices an output is for."""

    __slots__ = ("_generation", "_index")

    def __init__(self, generation: Generation, index: int) -> None:
        self._generation = generation
        self._index = index

    def add(self, output: RequestOutput) -> bool:
        return self._generation.feed(self._index, output)

    def fail(self, error: Exception) -> None:
        self._generation.fail(error)
