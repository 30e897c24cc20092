"""These functions act on a rank from outside its process, which may be frozen or blocked in a collective."""

import asyncio
import shutil
import subprocess
import sysconfig
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kimi_launch.orchestrator.cluster.placement import ActorLocation
from kimi_launch.orchestrator.controller.group.worker_handle import call, error_of
from kimi_launch.orchestrator.utils.processes import KILL_TIMEOUT_S, has_exited, kill_until_gone

_DUMP_TIMEOUT_S = 5


async def end_processes(locations: Sequence[ActorLocation]) -> None:
    """Kills the processes. Returns once they have gone, and their memory with them, or their node has."""
    nodes = {location.node_id for location in locations}
    each = (
        on_node(node, KILL_TIMEOUT_S, _kill, [location for location in locations if location.node_id == node])
        for node in nodes
    )
    await asyncio.gather(*each)


async def dump_stacks(location: ActorLocation) -> str:
    return await on_node(location.node_id, 2 * _DUMP_TIMEOUT_S, _py_spy, location) or "its node does not answer\n"


async def on_node(node_id: str, timeout_s: float, work: Callable[..., Any], *arguments: object) -> Any:
    """Runs `work` on the node. Returns None if the node fails or takes too long."""
    if node_id == ray.get_runtime_context().get_node_id():
        return await asyncio.to_thread(work, *arguments)
    there = NodeAffinitySchedulingStrategy(node_id, soft=False)
    task = call(ray.remote(work).options(num_cpus=0, max_retries=0, scheduling_strategy=there), *arguments)
    await asyncio.wait([task], timeout=timeout_s)
    return task.result() if task.done() and not error_of(task) else None


def _process_at(location: ActorLocation) -> psutil.Process | None:
    """Returns the actor's process, or None if it has exited: its pid may then be another's."""
    with suppress(psutil.Error):
        process = psutil.Process(location.pid)
        same = abs(process.create_time() - location.started_at) < 2  # it is derived from the clock, which may step
        if same and not has_exited(process):
            return process
    return None


def _kill(locations: Sequence[ActorLocation]) -> None:
    kill_until_gone(lambda: list(filter(None, map(_process_at, locations))))


def _py_spy(location: ActorLocation) -> str:
    tool = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or "py-spy"  # it comes with Ray
    command = [tool, "dump", "--nonblocking", "--pid", str(location.pid)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_DUMP_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"py-spy could not read it: {error}\n"
    return done.stdout + done.stderr
