"""This module runs asyncio code, and blocking code beside it, against a clock that jumps to the next event."""

import asyncio
import math
import selectors
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

T = TypeVar("T")

# From here on a float loses the nanosecond by which asyncio looks ahead, so a timer is due only once it is past.
_COARSE_S = 2.0**23


class _JumpingSelector(selectors.SelectSelector):
    """This selector advances the time where a real one would wait."""

    now_s = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            raise RuntimeError("the simulation is stuck: everything in it waits for something else")
        self.now_s += timeout
        if self.now_s >= _COARSE_S:
            self.now_s = math.nextafter(self.now_s, math.inf)
        return []


class SimulatedLoop(asyncio.SelectorEventLoop):
    """This event loop's time starts at 0, and passes only while nothing is ready to run."""

    def __init__(self) -> None:
        self._clock = _JumpingSelector()
        super().__init__(self._clock)

    def time(self) -> float:
        return self._clock.now_s


def run_simulated(main: Coroutine[Any, Any, T]) -> T:
    """Runs `main` to its end on a simulated loop. An exception in a callback or a process ends the run too."""
    failures: list[BaseException] = []

    def fail(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        failures.append(context.get("exception") or RuntimeError(context["message"]))
        task.cancel()

    with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
        loop = runner.get_loop()
        loop.set_exception_handler(fail)
        task = loop.create_task(main)
        try:
            return loop.run_until_complete(task)
        except asyncio.CancelledError:
            raise failures[0] from None


class Process:
    """A process runs blocking code, such as a rank's busy loop, in turns with the event loop.

    Only the process itself calls `suspend` and `sleep_until`.
    """

    def __init__(self, main: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._outside = getcurrent()
        self._greenlet = greenlet(main)
        self.resume()

    def suspend(self) -> None:
        self._outside.switch()

    def resume(self) -> None:
        self._loop.call_soon(self._greenlet.switch)

    def resume_at(self, when_s: float) -> None:
        self._loop.call_at(when_s, self._greenlet.switch)

    def sleep_until(self, when_s: float) -> None:
        if when_s > self._loop.time():
            self.resume_at(when_s)
            self.suspend()

    def kill(self) -> None:
        self._greenlet.throw()
