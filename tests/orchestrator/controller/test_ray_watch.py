import asyncio
import socket

import pytest

from kimi_launch.orchestrator.controller import ray_watch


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
