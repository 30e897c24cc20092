"""A Slurm job that has been requeued keeps the key and the port of its earlier run, which its run folder holds."""

import socket
from collections.abc import Callable

from kimi_launch.orchestrator.cluster.run_folder import JobRun, RunFolder
from kimi_launch.orchestrator.recipe.schema import Server
from kimi_launch.orchestrator.utils.api_key import read_api_key
from kimi_launch.orchestrator.utils.listener import claim_port
from kimi_launch.workers.spec.errors import LaunchError


def claim_kept_port(server: Server, earlier: JobRun | None, warn: Callable[[str], None]) -> socket.socket:
    """Claims the recipe's port. Where any will do, it prefers the one that the job's clients know."""
    if earlier and server.port == 0:
        try:
            return claim_port(server.host, earlier.port)
        except LaunchError:
            warn(f"the job's earlier port, {earlier.port}, is not free on this node; endpoint.json will name another")
    return claim_port(server.host, server.port)


def kept_key(run_folder: RunFolder, earlier: JobRun | None) -> str | None:
    """Returns the key that the job's earlier run made, unless someone has removed it."""
    if earlier and run_folder.api_key.exists():
        return read_api_key(run_folder.api_key, "the job's key")
    return None
