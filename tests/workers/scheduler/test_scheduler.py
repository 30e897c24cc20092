import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy

from kimi_launch.workers.messages import Request
from kimi_launch.workers.scheduler import request as request_module
from kimi_launch.workers.scheduler.scheduler import Scheduler
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.step import ModelRunnerOutput
from tests.support.golden import K3_SHAPES, ROOT
from tests.support.workers.engines import settings_for
from tests.support.workers.pretend_rank import PretendRank


def scheduler_with(pages, **changes):
    engine_settings = settings_for(**changes)
    return Scheduler(engine_settings, PoolSizes(pages)), PretendRank(engine_settings)


def step(scheduler, rank):
    plan = scheduler.schedule()
    return plan, scheduler.update_from_output(plan, rank.run(plan))


def test_a_long_prompt_is_chunked_beside_the_decodes():
    scheduler, rank = scheduler_with(100, max_num_tokens=10)
    scheduler.add_request(Request(id=0, prompt=[1, 2], max_tokens=9))
    step(scheduler, rank)
    scheduler.add_request(Request(id=1, prompt=list(range(25)), max_tokens=1))
    plans = [step(scheduler, rank)[0] for _ in range(3)]
    assert [(len(p.decode_slots), len(p.prefills[0].token_ids)) for p in plans] == [(1, 9), (1, 9), (1, 7)]


def test_the_first_output_times_the_prefill_without_the_wait_before_it(monkeypatch):
    (scheduler, rank), times = scheduler_with(100, max_num_tokens=10, max_batch_size=1), {0: [], 1: []}
    for index, length in enumerate((25, 15)):
        scheduler.add_request(Request(id=index, prompt=[index] * length, max_tokens=2))
    for number in range(10):
        monkeypatch.setattr(request_module, "perf_counter", partial(float, number))
        for output in step(scheduler, rank)[1]:
            times[output.request_id].append(output.prefill_s)
    assert times == {0: [2, None], 1: [1, None]}


def test_without_chunking_a_prompt_waits_for_a_step_that_holds_it():
    scheduler, rank = scheduler_with(100, max_num_tokens=10, enable_chunked_prefill=False)
    for index in range(2):
        scheduler.add_request(Request(id=index, prompt=list(range(7)), max_tokens=5))
    assert [[len(p.token_ids) for p in step(scheduler, rank)[0].prefills] for _ in range(2)] == [[7], [7]]


def test_the_youngest_gives_way_and_returns_before_later_arrivals():
    scheduler, rank = scheduler_with(4, tokens_per_block=4, max_seq_len=16, max_batch_size=2)
    for index in range(3):
        scheduler.add_request(Request(id=index, prompt=[index] * 7, max_tokens=8))
    finished = [o.request_id for _ in range(40) for o in step(scheduler, rank)[1] if o.finish_reason]
    assert finished == [0, 1, 2]
    assert scheduler.stats.preemptions


def test_a_decode_plan_does_not_grow_with_the_context():
    def first_decode(context):
        scheduler = Scheduler(settings_for(K3_SHAPES, max_seq_len=2**20, max_num_tokens=2**20), PoolSizes(2**14))
        scheduler.add_request(Request(id=0, prompt=[1] * context, max_tokens=5))
        scheduler.update_from_output(scheduler.schedule(), ModelRunnerOutput([2]))
        return scheduler.schedule()

    short, long = first_decode(65), first_decode(1_000_001)
    assert short.decode_positions == [65]
    assert long == replace(short, decode_positions=[1_000_001])


def test_scheduling_needs_only_the_standard_library_and_numpy(tmp_path):
    for folder in Path(numpy.__file__).parents[1].glob("numpy*"):
        (tmp_path / folder.name).symlink_to(folder)
    code = "import kimi_launch.workers.scheduler.scheduler"
    subprocess.run([sys.executable, "-S", "-c", code], check=True, cwd=ROOT / "src", env={"PYTHONPATH": tmp_path})
