"""Which steps are in a pipeline at once, before ranks that finish only when they are waited for."""

from concurrent.futures import ThreadPoolExecutor
from queue import Queue
from types import SimpleNamespace

import pytest

from kimi_launch.workers.engine.pipeline import PipelinedEngineCore, PipelineRunner, StageReport, StageReporter
from kimi_launch.workers.engine.sync import StepSync
from kimi_launch.workers.messages import Request
from kimi_launch.workers.scheduler.scheduler import Scheduler
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.step import CacheOps, ModelRunnerOutput, SchedulerOutput
from tests.support.workers.engines import complete, settings_for


class SlowRanks:
    def __init__(self):
        self.plans, self.in_flight, self.depths = [], 0, []

    def start(self, plan):
        if plan.runs_model:
            self.in_flight += 1
            self.plans.append(plan)
            self.depths.append(self.in_flight)
        return SimpleNamespace(plan=plan, transfers={})

    def is_done(self, step):
        return not step.plan.runs_model

    def finish(self, step):
        self.in_flight -= step.plan.runs_model
        return ModelRunnerOutput([2] * len(step.plan.sampled_rows()[0]))


def run(prompts, max_tokens, partition=(5, 4)):
    sizes = {"max_num_tokens": 8192, "max_seq_len": 65536, "enable_block_reuse": False}
    settings = settings_for(
        parallel_config=ParallelConfig(1, 1, pp_size=len(partition)), pp_partition=partition, **sizes
    )
    engine = PipelinedEngineCore(Scheduler(settings, PoolSizes(2000)), ranks := SlowRanks(), StepSync(lambda _: None))
    complete(engine, [Request(id=i, prompt=[i] * length, max_tokens=max_tokens) for i, length in enumerate(prompts)])
    return ranks


@pytest.mark.parametrize(
    ("tokens", "chunks"), [(4000, [4000]), (4500, [2250] * 2), (8192, [2048] * 4), (5 * 8192, [8192] * 5)]
)
def test_a_prompts_chunks_are_in_the_stages_at_once(tokens, chunks):
    ranks = run([tokens], 1)
    assert [plan.tokens for plan in ranks.plans] == chunks
    assert ranks.depths == [1, 2, 3, 3, 3][: len(chunks)]


@pytest.mark.parametrize(("partition", "groups"), [((5, 4), [4, 3]), ((3, 3, 3), [3, 3, 1])])
def test_streams_take_turns_in_a_group_for_each_stage(partition, groups):
    ranks = run([3] * 7, 10, partition)
    assert [len(plan.decode_slots) for plan in ranks.plans[1 : 1 + 8 * len(groups)]] == groups * 8
    assert max(ranks.depths) == len(partition)


@pytest.fixture
def pipeline():
    """The leader's runner for three stages, and the queues that stand for the later two."""
    reports = {1: Queue(), 2: Queue()}
    local = SimpleNamespace(
        start=lambda plan: SimpleNamespace(transfers=dict.fromkeys(plan.cache.gathers, True)),
        finish=lambda step: ModelRunnerOutput(),
    )
    stages = SimpleNamespace(size=3, receive_report=lambda stage: reports[stage].get(timeout=30))
    return PipelineRunner(local, stages), reports


def test_a_transfer_ends_when_it_has_ended_in_every_stage(pipeline):
    runner, reports = pipeline
    ended = []
    for first, *later in [([7, 8], {7: True}, {8: False}), ([], {8: True}, {}), ([], {}, {7: True}), ([], {}, {})]:
        step = runner.start(SchedulerOutput(cache=CacheOps(gathers=first, awaited=[7, 8])))
        for stage, transfers in enumerate(later, 1):
            reports[stage].put(StageReport(ModelRunnerOutput(), transfers))
        runner.finish(step)
        ended.append(step.transfers)
    assert ended == [{}, {}, {8: False}, {7: True}]


def test_the_leader_names_the_stage_that_it_waits_for_and_raises_its_fault(pipeline):
    runner, reports = pipeline
    step = runner.start(SchedulerOutput(decode_slots=[1]))
    assert runner.awaited_stage is None
    with ThreadPoolExecutor(1) as thread:
        finishing = thread.submit(runner.finish, step)
        reports[1].put(StageReport(ModelRunnerOutput(), {}))
        while runner.awaited_stage != 2:
            assert not finishing.done()
        stage = SimpleNamespace(rank=2, send_report=reports[2].put)
        StageReporter(stage, lambda _: 1 / 0, lambda: None)(SimpleNamespace(transfers={}))
        with pytest.raises(RuntimeError, match="stage 2 could not finish a step: ZeroDivisionError"):
            finishing.result()
