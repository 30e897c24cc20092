"""While the ranks serve, the controller notices a node that has lost its power or its network.

A private Ray waits a minute for a silent node, so that it outlasts a load. This check can be stricter, because a node's
kernel answers a TCP connection however busy its processes are.
"""

import asyncio
import errno
from collections.abc import Sequence

import ray

from kimi_launch.orchestrator.controller.group.worker_handle import WorkerHandle, join_findings
from kimi_launch.workers.spec.errors import LaunchError

PERIOD_S, TIMEOUT_S, FAILURES = 0.5, 2.0, 3  # so a node is lost after 7.5 s of silence

_UNREACHABLE = (errno.EHOSTUNREACH, errno.ENETUNREACH)

HostPort = tuple[str, int]


async def watch_nodes(workers: Sequence[WorkerHandle]) -> None:
    """Raises once a node of these ranks has stopped answering. Otherwise it ends only by cancellation."""
    addresses = {worker.location.address for worker in workers if worker.location}
    nodes = await asyncio.to_thread(ray.nodes)
    raylets = [(node["NodeManagerAddress"], node["NodeManagerPort"]) for node in nodes if node["Alive"]]
    address, _ = await first_silent([raylet for raylet in raylets if raylet[0] in addresses])
    lost = [str(worker) for worker in workers if worker.location and worker.location.address == address]
    raise LaunchError(
        f"node {address} has stopped answering, so check its power and network; lost {join_findings(lost)}"
    )


async def first_silent(endpoints: Sequence[HostPort]) -> HostPort:
    """Returns an endpoint as soon as it has failed `FAILURES` checks in a row."""
    failures = dict.fromkeys(endpoints, 0)
    while True:
        await asyncio.sleep(PERIOD_S)
        answers = await asyncio.gather(*map(_answers, endpoints))
        for endpoint, answered in zip(endpoints, answers, strict=True):
            failures[endpoint] = 0 if answered else failures[endpoint] + 1
            if failures[endpoint] == FAILURES:
                return endpoint


async def _answers(endpoint: HostPort) -> bool:
    try:
        async with asyncio.timeout(TIMEOUT_S):
            _, writer = await asyncio.open_connection(*endpoint)
    except ConnectionRefusedError:  # the node is up, and Ray is quick to notice a raylet that has died
        return True
    except OSError as error:
        # Other errors, such as a lack of descriptors, are the controller's own.
        return not (isinstance(error, TimeoutError) or error.errno in _UNREACHABLE)
    writer.close()
    return True
