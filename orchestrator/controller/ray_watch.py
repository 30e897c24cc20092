"""The controller notices when Ray itself is going. Ray would let a minute pass, and then end it without a word."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import NamedTuple

from kimi_launch.orchestrator.cluster import ray_processes
from kimi_launch.orchestrator.cluster.protocol import Notice
from kimi_launch.orchestrator.utils.addresses import host_and_port, silence_at
from kimi_launch.orchestrator.utils.clock import loop_time

_PROCESS_POLL_S, _PORT_POLL_S = 0.1, 1.0


class Loss(NamedTuple):
    """This says why Ray is lost, and for how long requests may still drain."""

    reason: str
    longest_drain_s: float


async def watch_private_ray(tell: Callable[[Notice], None]) -> Loss:
    """Returns once the GCS or the head's raylet has died. Any other process's death is only a warning."""
    told: set[str] = set()
    while True:
        dead = ray_processes.dead_on_head()
        if death := dead.get(ray_processes.GCS) or dead.get(ray_processes.RAYLET):
            return Loss(f"{death}, which ends the launch; see ray-logs/ in the run folder", 0.75 * _reconnect_s())
        for kind in dead.keys() - told:
            told.add(kind)
            tell(Notice(f"{dead[kind]}; the launch goes on without it"))
        await asyncio.sleep(_PROCESS_POLL_S)


async def watch_joined_ray() -> Loss:
    """Returns shortly before Ray gives its GCS up. Until then, that of a fault-tolerant cluster may come back."""
    heard_at, limit_s = None, 0.7 * _reconnect_s()
    while True:
        await asyncio.sleep(_PORT_POLL_S)
        if (gcs := ray_processes.gcs_address()) is None:
            continue
        if (problem := await asyncio.to_thread(silence_at, gcs)) is None or heard_at is None:
            heard_at = loop_time()
        elif loop_time() - heard_at > limit_s:
            silence = f"Ray's gcs_server at {host_and_port(*gcs)} has not answered for {limit_s:g} s: {problem}"
            return Loss(f"{silence}; see the logs on that cluster's head", 0.15 * _reconnect_s())


@asynccontextmanager
async def keeping_joins() -> AsyncIterator[None]:
    """Answers at a private Ray's dead GCS's port. A join would take a refusal for the end, and kill its ranks."""
    async with AsyncExitStack() as stack:
        if ray_processes.GCS in ray_processes.dead_on_head() and (gcs := ray_processes.gcs_address()):
            with suppress(OSError):
                server = await asyncio.start_server(lambda _, writer: writer.close(), *gcs)
                stack.callback(server.close)
        yield


def _reconnect_s() -> float:
    """Returns how long Ray lets a driver and its workers outlive their GCS."""
    return float(os.environ.get("RAY_gcs_rpc_server_reconnect_timeout_s", 60))  # noqa: SIM112
