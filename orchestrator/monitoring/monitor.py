"""This module measures the requests that pass to a backend, and samples its status."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

from kimi_launch.orchestrator.backend import Abort, Backend, OutputListener, Unavailable
from kimi_launch.orchestrator.monitoring.history import History
from kimi_launch.orchestrator.monitoring.metrics import Reading, read_metrics
from kimi_launch.orchestrator.monitoring.recorders import Recorders
from kimi_launch.orchestrator.monitoring.request_counts import RequestCounts
from kimi_launch.orchestrator.monitoring.request_record import RequestRecord
from kimi_launch.orchestrator.monitoring.traffic import SequenceMeter, Traffic
from kimi_launch.workers.messages import Request

logger = logging.getLogger(__name__)

SAMPLE_S = 2.0

Exporter = Callable[[Sequence[Reading]], None]  # called in a thread, after each sample


class Monitor:
    """The monitor measures the requests that it submits to a backend, as a stat logger does in vLLM.

    It asks for the status on its own clock, so that the ranks are asked no more often for being watched.
    """

    def __init__(
        self, backend: Backend, model_name: str, exporter: Exporter | None = None, recorders: Recorders | None = None
    ) -> None:
        self._backend = backend
        self._model_name = model_name
        self._exporter = exporter
        self._recorders = recorders or Recorders()
        self._requests = RequestCounts()
        self._began = time.monotonic()
        self._traffic = Traffic()
        self._history = History()
        self._sample: dict[str, Any] | None = None
        self._first_sample_tried = asyncio.Event()

    def submit(self, record: RequestRecord, request: Request, listener: OutputListener) -> Abort:
        meter = SequenceMeter(self._traffic, record, request, listener)
        abort = self._backend.submit(request, meter)

        def count_and_abort() -> None:
            meter.end("abort")
            abort()

        return count_and_abort

    def add_request(self, record: RequestRecord) -> None:
        """Counts, traces and logs an HTTP request that has ended."""
        self._requests.add(record)
        self._recorders.add(record)

    def readings(self) -> list[Reading]:
        unlogged = self._recorders.log.num_dropped if self._recorders.log else 0
        return read_metrics(self._model_name, self._traffic, self._requests, unlogged, self._latest())

    async def overview(self) -> dict[str, Any]:
        """Returns the body of `GET /overview`."""
        await self._first_sample_tried.wait()
        if (status := self._latest()) is None:
            raise Unavailable(self._backend.unhealthy_reason() or "the deployment has not told its status yet")
        traffic = self._traffic
        return status | {
            "model": self._model_name,
            "uptime_s": round(self._uptime_s(), 3),
            "totals": {
                "prompt_tokens": traffic.prompt_tokens,
                "cached_tokens": traffic.cached_tokens,
                "generated_tokens": traffic.generated_tokens,
                "finished": dict(traffic.finished),
                "failed_requests": {str(code): count for code, count in sorted(self._requests.failed.items())},
            },
            "history": self._history.points(),
        }

    @asynccontextmanager
    async def sampling(self) -> AsyncIterator[None]:
        task = asyncio.create_task(self._keep_sampling())
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])

    async def _keep_sampling(self) -> None:
        failing = False
        while True:
            try:
                await self._take_sample()
                failing = False
            except Exception:
                if not failing:
                    logger.exception("could not sample the deployment")
                failing = True
            self._first_sample_tried.set()
            await asyncio.sleep(SAMPLE_S)

    async def _take_sample(self) -> None:
        status = await self._backend.status()
        self._history.add(self._uptime_s(), self._traffic, status)
        self._sample = status
        if self._exporter is not None:
            await asyncio.to_thread(self._exporter, self.readings())

    def _latest(self) -> dict[str, Any] | None:
        return None if self._sample is None else self._sample | {"trouble": self._backend.unhealthy_reason()}

    def _uptime_s(self) -> float:
        return time.monotonic() - self._began
