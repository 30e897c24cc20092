"""The controller becomes a Ray driver here, either of a private Ray or of the user's cluster."""

import logging
import signal
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import AuthenticationError

from kimi_launch.orchestrator.cluster.machine import usable_cores
from kimi_launch.orchestrator.cluster.protocol import (
    ControllerArgs,
    ControllerEvent,
    HeadStarted,
    Joined,
    ResourceRequest,
)
from kimi_launch.orchestrator.cluster.ray_env import OBJECT_STORE_BYTES
from kimi_launch.orchestrator.cluster.ray_processes import keeping_agents
from kimi_launch.orchestrator.cluster.slurm_allocation import DRAIN_SIGNALS, node_name
from kimi_launch.orchestrator.utils.addresses import silence_at, split_address
from kimi_launch.workers.spec.errors import LaunchError

logger = logging.getLogger(__name__)

_POLL_S = 0.2


def connect(controller_args: ControllerArgs, tell: Callable[[ControllerEvent], None]) -> str | None:
    """Returns the dashboard's URL, once all nodes are there. A private Ray ends with the thread that calls this."""
    context = _start(controller_args) if controller_args.ray_address is None else _join(controller_args.ray_address)
    if controller_args.ray_address is None and controller_args.resources.nodes > 1:
        tell(HeadStarted(context.address_info["gcs_address"]))
        _await_nodes(controller_args.resources, tell)
    return f"http://{context.dashboard_url}" if context.dashboard_url else None


@keeping_agents()
def _start(controller_args: ControllerArgs) -> Any:
    # Slurm sends these to every process of a job, and Ray must outlast them while requests drain. All that Ray
    # starts inherits this thread's mask, which holds even where a handler is installed.
    signal.pthread_sigmask(signal.SIG_BLOCK, DRAIN_SIGNALS)
    try:
        return ray.init(
            address="local",
            num_cpus=usable_cores(),
            num_gpus=controller_args.resources.ranks_per_node if controller_args.resources.on_gpu else 0,
            object_store_memory=OBJECT_STORE_BYTES,
            log_to_driver=False,
            _node_ip_address=controller_args.node_address,
            _node_name=node_name(),
            _temp_dir=str(controller_args.scratch),
        )
    except Exception as error:
        logger.exception("Ray did not start")
        reason = f"Ray did not start: {headline(error)}"
        if "timed out" in str(error):
            reason += "\n  Ray's limit is fixed: if the machine is busy, or Python is on a slow file system, try again"
        raise LaunchError(reason) from None


def _await_nodes(resources: ResourceRequest, tell: Callable[[ControllerEvent], None]) -> None:
    """Waits for the other nodes without a time limit: the launcher knows which are missing, and ends the wait."""
    head = ray.get_runtime_context().get_node_id()
    present: tuple[tuple[str, str], ...] = ()
    while len(present) < resources.nodes - 1:
        time.sleep(_POLL_S)
        others = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != head]
        for node in others:
            if resources.on_gpu and (gpus := node["Resources"].get("GPU", 0)) < resources.ranks_per_node:
                raise LaunchError(
                    f"this recipe needs {resources.ranks_per_node} GPUs on each node, "
                    f"and node {node['NodeName']} ({node['NodeManagerAddress']}) joined with {gpus:g}"
                )
        if (now := tuple(sorted((node["NodeName"], node["NodeManagerAddress"]) for node in others))) != present:
            present = now
            tell(Joined(present))


def _join(address: str) -> Any:
    if address != "auto":
        _require_listener(address)
    try:
        return ray.init(address=address, log_to_driver=False)
    except AuthenticationError:
        raise LaunchError(
            f"the Ray cluster at {address} wants its token; name the file in RAY_AUTH_TOKEN_PATH "
            "(or set RAY_AUTH_MODE=disabled, if the cluster runs without one)"
        ) from None
    except Exception as error:
        logger.exception("Could not join Ray")
        raise LaunchError(
            f"cannot join the Ray cluster at {address}: {headline(error.__cause__ or error)}\n"
            "  run this on one of its nodes, with the same versions of Ray and Python"
        ) from None


def _require_listener(address: str) -> None:
    """Refuses an address where nothing listens, which Ray itself would keep trying for minutes."""
    if (head := split_address(address)) is None:
        raise LaunchError(f"--ray-address takes the head's HOST:PORT, or `auto`, not {address!r}")
    if problem := silence_at(head):
        raise LaunchError(
            f"no Ray cluster answers at {address}: {problem}; give the address that `ray start --head` printed"
        )


def headline(error: BaseException) -> str:
    """Returns an unforeseen error in one line; its traceback belongs in a log."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
