"""This module keeps a private Ray's agents alive, and finds which of its other processes have died."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray._private import ray_constants, services, worker

from kimi_launch.orchestrator.cluster import agent_keeper
from kimi_launch.orchestrator.utils.addresses import split_address

GCS, RAYLET = ray_constants.PROCESS_TYPE_GCS_SERVER, ray_constants.PROCESS_TYPE_RAYLET

_AGENTS = (ray_constants.PROCESS_TYPE_DASHBOARD_AGENT, ray_constants.PROCESS_TYPE_RUNTIME_ENV_AGENT)


@contextmanager
def keeping_agents() -> Iterator[None]:
    """A raylet that is started in this block runs each of its agents under `agent_keeper`."""
    python_command = services._build_python_executable_command_memory_profileable

    def kept(component: str, session_dir: str, unbuffered: bool = True) -> list[str]:
        keeper = [sys.executable, "-I", "-S", agent_keeper.__file__] if component in _AGENTS else []
        return [*keeper, *python_command(component, session_dir, unbuffered)]

    services._build_python_executable_command_memory_profileable = kept
    try:
        yield
    finally:
        services._build_python_executable_command_memory_profileable = python_command


def dead_on_head() -> dict[str, str]:
    """Says, by Ray's name for each, how the processes that `ray.init` started have ended."""
    node: Any = worker._global_node
    dead = node.dead_processes() if node else []
    return {kind: f"Ray's {kind} (pid {process.pid}) {_ending(process.returncode)}" for kind, process in dead}


def gcs_address() -> tuple[str, int] | None:
    """Returns None until `ray.init` has found the cluster."""
    return split_address(worker._global_node.gcs_address) if worker._global_node else None


def _ending(status: int) -> str:
    return f"was killed: {signal.strsignal(-status)}" if status < 0 else f"exited with status {status}"
