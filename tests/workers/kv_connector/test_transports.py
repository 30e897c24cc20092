"""A real loader reads from a real server in another process, which is stopped or killed."""

import os
import signal
import threading
import time
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from kimi_launch.workers.kv_connector.loader import KVLoader
from kimi_launch.workers.messages import KVSource
from kimi_launch.workers.runner.kv_tensors import KVCacheTensors
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.step import KVLoad
from tests.support.needs import need_nixl
from tests.support.workers.engines import settings_for
from tests.support.workers.kv_source import filled_cache, kill, running_source, suspend, thread_states

pytestmark = pytest.mark.slow

SIZES = PoolSizes(8)
DEADLINE_S = 20  # for a load that has been given half a second
UNTOUCHED = 0xEE


class Reader:
    """Each load takes the page and the slot of one number to the same place here."""

    def __init__(self, settings):
        self.settings, self.cache = settings, KVCacheTensors(settings, SIZES, torch.device("cpu"))
        for array in self.cache.flat_views():
            array.fill_(UNTOUCHED)
        self.loader = KVLoader(settings, SIZES, self.cache.flat_views(), 0)

    @contextmanager
    def source(self, start):
        with running_source(self.settings, SIZES, seed=start) as (process, info):
            self.loader.connect(0, start, [info])
            yield process

    def loads(self, unit, start=0):
        return self.loader.start(KVLoad(unit, KVSource(0, start, 0), [unit], [unit], unit, unit)).result(DEADLINE_S)

    def loads_in_the_end(self, unit, start=0):
        """A transport may refuse to read until a late read has ended."""
        return any(self.loads(unit, start) for _ in range(1000))

    def holds_only(self, starts):
        """`starts`: by unit, the source that it came from."""
        expected = filled_cache(self.settings, SIZES, 0)
        for array in expected.flat_views():
            array.fill_(UNTOUCHED)
        for unit, start in starts.items():
            source = filled_cache(self.settings, SIZES, start)
            for kind in ("mla_attention", "mamba"):
                for ours, theirs in zip(expected.byte_views(kind), source.byte_views(kind), strict=True):
                    ours[unit] = theirs[unit]
        return all(map(torch.equal, self.cache.flat_views(), expected.flat_views()))


@pytest.fixture(params=["nixl", "torch"])
def reader(request, monkeypatch):
    if request.param == "nixl":
        need_nixl()
        monkeypatch.setenv("UCX_TLS", "tcp")  # or it could read a stopped process's memory through the kernel
    yield Reader(replace(settings_for(max_layers=4), kv_transport=request.param, kv_transfer_timeout_s=0.5))
    for thread in threading.enumerate():
        if thread.name == "kv-join":
            thread.join(DEADLINE_S)


def test_an_idle_source_sleeps(reader):
    """NIXL's progress thread spins by default. One that spins is always ready to run, however busy the machine is."""
    with reader.source(0) as source:
        assert reader.loads_in_the_end(1)
        awake = 0
        for _ in range(50):
            time.sleep(0.01)
            awake += "R" in thread_states(source)
        assert awake < 40


def test_loads_from_a_stopped_source_fail_write_nothing_late_and_work_once_it_goes_on(reader):
    with reader.source(0) as source:
        assert reader.loads_in_the_end(1)
        suspend(source)
        assert not reader.loads(2)
        assert not reader.loads(3)  # This one finds the connection broken.
        os.kill(source.pid, signal.SIGCONT)
        assert reader.loads_in_the_end(4)
        assert reader.holds_only({1: 0, 4: 0})


def test_loads_from_a_killed_source_fail_and_its_next_start_serves_only_its_own(reader):
    with reader.source(0) as source:
        assert reader.loads_in_the_end(1)
        kill(source)
        assert not reader.loads(2)
        assert not reader.loads(3)
    with reader.source(1):
        assert not reader.loads(4, start=0)
        assert reader.loads_in_the_end(5, start=1)
    assert reader.holds_only({1: 0, 5: 1})
