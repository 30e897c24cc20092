"""What the controller can still learn from an engine core whose step fails."""

from types import SimpleNamespace

import pytest

from kimi_launch.workers.engine.core import EngineCore
from kimi_launch.workers.engine.sync import StepSync
from kimi_launch.workers.messages import EngineCoreInput, Request
from kimi_launch.workers.scheduler.scheduler import Scheduler
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from tests.support.workers.engines import settings_for


def fail(*_):
    raise RuntimeError("planted")


def serve_until_it_fails(scheduler):
    """Returns the engine and its reports. Its ranks fail in their first step."""
    engine, reports = EngineCore(scheduler, SimpleNamespace(steps=0, start=fail), StepSync(lambda _: None)), []
    inputs = [EngineCoreInput(), EngineCoreInput([Request(id=0, prompt=[1, 2], max_tokens=1)])]
    with pytest.raises(RuntimeError, match="planted"):
        engine.serve(SimpleNamespace(receive=lambda wait: inputs, send=reports.append))
    return engine, reports


@pytest.fixture
def scheduler():
    return Scheduler(settings_for(tokens_per_block=4, max_seq_len=64), PoolSizes(32, 4))


def test_a_request_is_acknowledged_before_the_step_that_it_brings_down(scheduler):
    _, reports = serve_until_it_fails(scheduler)
    assert [report.num_inputs for report in reports] == [2]


def test_the_books_can_be_trusted_after_a_failure_of_the_ranks(scheduler):
    assert serve_until_it_fails(scheduler)[0].freeze(0)


def test_the_books_cannot_be_trusted_after_a_failure_in_the_middle_of_a_change(scheduler):
    scheduler.kv_cache_manager.take_ops = fail
    assert not serve_until_it_fails(scheduler)[0].freeze(0)
