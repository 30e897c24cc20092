"""Becoming a Ray driver: of a private Ray, or of the user's cluster."""

import logging
import shutil
import socket
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import AuthenticationError

from kimi_launch.orchestrator.cluster.machine import usable_cores
from kimi_launch.orchestrator.cluster.protocol import Charter
from kimi_launch.workers.spec.errors import LaunchError

logger = logging.getLogger(__name__)

_OBJECT_STORE_BYTES = 80 << 20  # just above Ray's minimum: no tensor passes through it
_CONNECT_TIMEOUT_S = 5


def connect(charter: Charter) -> str | None:
    """Returns the dashboard's URL. A private Ray ends with the thread that calls this."""
    context = _start(charter) if charter.ray_address is None else _join(charter.ray_address)
    return f"http://{context.dashboard_url}" if context.dashboard_url else None


def save_logs(charter: Charter) -> None:
    """Copy a private Ray's own logs out of the folder that is about to go."""
    with suppress(OSError):
        logs = charter.scratch / "session_latest" / "logs"
        shutil.copytree(logs, charter.run_folder.ray_logs, dirs_exist_ok=True)


def _start(charter: Charter) -> Any:
    try:
        return ray.init(
            address="local",
            num_cpus=usable_cores(),
            num_gpus=charter.demand.ranks if charter.demand.on_gpu else 0,
            object_store_memory=_OBJECT_STORE_BYTES,
            log_to_driver=False,
            _temp_dir=str(charter.scratch),
        )
    except Exception as error:
        logger.exception("Ray did not start")
        raise LaunchError(f"Ray did not start: {headline(error)}") from None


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
    """Ray itself would keep trying a wrong address for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise LaunchError(f"--ray-address takes the head's HOST:PORT, or `auto`, not {address!r}")
    try:
        socket.create_connection((host, port), timeout=_CONNECT_TIMEOUT_S).close()
    except OSError as error:
        raise LaunchError(
            f"no Ray cluster answers at {address}: {error.strerror or error}; "
            "give the address that `ray start --head` printed"
        ) from None


def headline(error: BaseException) -> str:
    """An unforeseen error in one line; its traceback belongs in a log."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
