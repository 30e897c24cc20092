import asyncio
import socket

import pytest

from kimi_launch.orchestrator.controller.group import node_watch
from tests.support.deployments.networks import two_machines


@pytest.mark.slow
def test_a_node_is_lost_when_its_cable_is_cut_but_not_when_its_processes_stall_or_die(monkeypatch):
    monkeypatch.setattr(node_watch, "PERIOD_S", 0.01)
    monkeypatch.setattr(node_watch, "TIMEOUT_S", 0.5)

    async def watch(far, raylet):
        endpoint = raylet.getsockname()
        watching = asyncio.create_task(node_watch.first_silent([endpoint]))
        for _ in range(2 * node_watch.FAILURES):  # the kernel has answered each of these for a process that did not
            (await asyncio.to_thread(raylet.accept))[0].close()
        raylet.close()
        await asyncio.sleep(0.3)
        assert not watching.done()
        far.ip("link set cable down")
        assert await asyncio.wait_for(watching, 60) == endpoint

    with two_machines() as (near, far):
        with far.network():
            raylet = socket.create_server((far.address, 0))
        raylet.settimeout(60)
        with raylet, near.network():
            asyncio.run(watch(far, raylet))
