"""This module holds what every workload has in common: how it sends a request, and what it returns."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Protocol

from kimi_launch.orchestrator.workloads.service import Exchange, Service

MAX_TOKENS = 1 << 24  # in one prompt or answer

Progress = Callable[[float], None]  # It takes the fraction that is done.


@dataclass(kw_only=True)
class Run:
    """A run holds what a workload measured. Its times are the loop's."""

    title: str
    settings: dict[str, Any]
    exchanges: list[Exchange]
    start_s: float  # of the measured window
    end_s: float
    stopped_s: float  # when the unfinished requests were given up
    counters: Counter[str]  # their growth over the window
    complete: bool = True  # It is False if the run was interrupted.
    notes: list[str] = field(default_factory=list)

    @property
    def duration_s(self) -> float:
        return self.end_s - self.start_s


class Interrupted(asyncio.CancelledError):
    """A cancelled workload raises this, with what it had measured."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run


class Workload(Protocol):
    """A workload loads a service. It uses no clock but the running loop's."""

    async def run(self, service: Service, progress: Progress) -> Run:
        """Cancelling it aborts the requests in flight, and then it raises `Interrupted`."""


def finished(run: Run) -> Run:
    if not run.complete:
        raise Interrupted(run)
    return run


def growth(before: Counter[str], after: Counter[str]) -> Counter[str]:
    """Returns each counter's growth. Unlike `after - before`, it keeps those that stood still."""
    return Counter({name: max(0, total - before[name]) for name, total in after.items()})


async def cancel_all(tasks: Collection[asyncio.Task[None]]) -> None:
    """Cancels the tasks in order, waits for them, and raises the error of any that had failed."""
    for task in tasks:
        task.cancel()
    for result in await asyncio.gather(*tasks, return_exceptions=True):
        if isinstance(result, Exception):
            raise result
