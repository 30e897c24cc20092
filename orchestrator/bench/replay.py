"""This module runs a workload against a live server."""

import asyncio
import resource
from collections.abc import Sequence
from contextlib import suppress

from kimi_launch.orchestrator.bench.service import http_service
from kimi_launch.orchestrator.bench.target import Target, id_bound
from kimi_launch.orchestrator.utils.http_client import ServerClient
from kimi_launch.orchestrator.workloads.report import Served, WorkloadReport
from kimi_launch.orchestrator.workloads.run import Interrupted, Progress, Run, Workload
from kimi_launch.workers.spec.errors import LaunchError


def replay(
    server: ServerClient, target: Target, workload: Workload, progress: Progress, signals: Sequence[int]
) -> WorkloadReport:
    """Any of the signals ends the run early, with a report of what it has."""
    bound = id_bound(server)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # Each request in flight takes a socket.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    async def measure() -> Run:
        task = asyncio.current_task()
        assert task is not None
        async with http_service(server, target.max_model_len, bound) as service:
            for number in signals:  # A second signal must not cut the clean-up short.
                task.get_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
            try:
                return await workload.run(service, progress)
            except Interrupted as interrupted:
                return interrupted.run

    try:
        run = asyncio.run(measure())
    except asyncio.CancelledError:  # The signal came while the server's counters were being read.
        raise LaunchError("it was interrupted, and has nothing to report") from None
    deployment = Served(model=target.model, layout=target.layout, gpus=target.gpus, url=target.url)
    return WorkloadReport(run, deployment, simulated=False)
