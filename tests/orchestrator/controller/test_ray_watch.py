import asyncio
import multiprocessing
import socket
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from kimi_launch.orchestrator.cluster.protocol import Stop
from kimi_launch.orchestrator.cluster.run_folder import RunFolder
from kimi_launch.orchestrator.controller import main, ray_watch
from kimi_launch.orchestrator.utils.racing import race


def test_the_gcs_of_the_user_s_own_ray_is_named_once_it_stays_silent(monkeypatch):
    async def run():
        with socket.create_server(("127.0.0.1", 0)) as gcs:
            address = gcs.getsockname()
            monkeypatch.setattr(ray_watch.ray_processes, "gcs_address", lambda: address)
            watch = asyncio.create_task(ray_watch.watch_joined_ray())
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(asyncio.shield(watch), 0.3)
        assert f"gcs_server at 127.0.0.1:{address[1]} has not answered" in (await asyncio.wait_for(watch, 30)).reason

    monkeypatch.setenv("RAY_gcs_rpc_server_reconnect_timeout_s", "0.1")
    monkeypatch.setattr(ray_watch, "_PORT_POLL_S", 0.01)
    asyncio.run(run())


def test_a_stop_does_not_cut_short_the_drain_for_a_lost_ray(monkeypatch, tmp_path):
    async def lose_ray(tell):
        return ray_watch.Loss("the GCS has died", 10)

    async def give_up(reason, longest_s):
        launcher.send(Stop())
        controller._read_launcher()
        await asyncio.sleep(0.05)
        steps.append("drained")

    monkeypatch.setattr(ray_watch, "watch_private_ray", lose_ray)
    monkeypatch.setattr(main, "_LINGER_S", 0)
    steps, (launcher, far_end) = [], multiprocessing.Pipe()
    with launcher, far_end:
        launcher.send(SimpleNamespace(ray_address=None, run_folder=RunFolder(tmp_path)))
        controller = main.Controller(far_end)
        controller._supervisor = SimpleNamespace(give_up=give_up, drain=AsyncMock())
        controller._exit = lambda: steps.append("exited")
        asyncio.run(race(controller._until_stopped(), controller._end_with_ray()))
    assert steps == ["drained", "exited"]
