import asyncio
import time

import pytest

from kimi_launch.orchestrator.utils.clock import AwakeLoop, loop_time


@pytest.fixture
def pause(monkeypatch):
    """Returns a function that has the same effect on the clock as a SIGSTOP of that many seconds."""
    pauses, real = [], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: real() + sum(pauses))
    return pauses.append


@pytest.mark.parametrize(("loop", "expires"), [(AwakeLoop, False), (asyncio.SelectorEventLoop, True)])
def test_a_pause_runs_no_timeout_out(pause, loop, expires):
    async def run():
        began, timer = loop_time(), asyncio.create_task(asyncio.sleep(100))
        await asyncio.sleep(0)
        pause(3600)
        await asyncio.sleep(0.01)
        return timer.done(), loop_time() - began > 100

    with asyncio.Runner(loop_factory=loop) as runner:
        assert runner.run(run()) == (expires, expires)


def test_an_idle_wait_is_no_pause(pause, monkeypatch):
    async def run():
        began = time.monotonic()
        await asyncio.sleep(60)
        return time.monotonic() - began

    with asyncio.Runner(loop_factory=AwakeLoop) as runner, monkeypatch.context() as patch:
        patch.setattr(runner.get_loop()._selector, "select", lambda timeout: pause(timeout) or [])
        assert 60 <= runner.run(run()) < 100
