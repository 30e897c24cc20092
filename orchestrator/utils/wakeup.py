"""This module wakes one task, cheaply enough to do so for every token."""

import asyncio


class Wakeup:
    """This is an event for one waiter, which checks its own condition first: a wake with no waiter is forgotten.

    `asyncio.Event` and `Queue` serve many waiters, and look up the running loop for every wait.
    """

    __slots__ = ("_loop", "_waiter")

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None

    def wait(self) -> asyncio.Future[None]:
        self._waiter = waiter = self._loop.create_future()
        return waiter

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
