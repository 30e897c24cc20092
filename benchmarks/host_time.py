"""This measures the host's time to schedule, build and commit a decode step of the real K3. No model runs."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from common.harness import parser_for, positive, processor_name
from kimi_launch.kernels.common.upload import Staged
from kimi_launch.workers.batching import Bucket
from kimi_launch.workers.distributed.parallel_state import ParallelState
from kimi_launch.workers.engine.core import keep_collector_out_of_steps
from kimi_launch.workers.messages import Request
from kimi_launch.workers.runner.batch_builder import BatchBuilder
from kimi_launch.workers.scheduler.scheduler import Scheduler
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.spec.model_config import read_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import ModelRunnerOutput, SchedulerOutput

K3 = Path(__file__).parents[1] / "recipes" / "models" / "kimi-k3-shapes"
CPU = torch.device("cpu")
OUTPUT_TOKENS = 4096
STAGES = ("schedule", "batch", "commit")


def steps(requests: int, context: int, clock: Callable[[], float], *, overlap: bool) -> Iterator[list[float]]:
    """Times each decode step's three stages. The prompts' lengths vary, so that pages end in every step."""
    settings = EngineSettings(
        model=read_config(K3),
        checkpoint=None,
        parallel_config=ParallelConfig(16, 16),
        dtype="bfloat16",
        max_batch_size=requests,
        max_num_tokens=2**31 - 1,
        max_seq_len=context + requests + OUTPUT_TOKENS,
        max_mixed_prefill_tokens=2**31 - 1,
        disable_overlap_scheduler=not overlap,
    )
    scheduler = Scheduler(settings, PoolSizes(requests * settings.pages_for(settings.max_seq_len), 4 * requests))
    pools: Any = SimpleNamespace()  # a padded step's arrays do not refer to them
    batches, bucket = (
        BatchBuilder(settings, pools, ParallelState(settings.parallel_config, 0, CPU)),
        Bucket(requests, False),
    )
    inputs, sampled = Staged(batches.padded_arrays(SchedulerOutput(), bucket), CPU), ModelRunnerOutput([7] * requests)
    for index in range(requests):
        scheduler.add_request(Request(id=index, prompt=[index] * (context + index), max_tokens=OUTPUT_TOKENS))
    while scheduler.waiting:
        batches.page_tables.update((prefill := scheduler.schedule()).page_table_updates)
        scheduler.update_from_output(prefill, sampled)

    plan = scheduler.schedule()
    keep_collector_out_of_steps(requests)
    gc.collect()  # the first walk over the prompts is a cost of admitting them
    while True:
        began = clock()
        following = scheduler.schedule() if overlap else None
        scheduled = clock()
        inputs.fill(batches.padded_arrays(plan, bucket))
        built = clock()
        outputs = scheduler.update_from_output(plan, sampled)
        committed = clock()
        plan = following or scheduler.schedule()
        ended = clock()
        assert (len(outputs), plan.ahead) == (requests, overlap)
        yield [scheduled - began + ended - committed, built - scheduled, committed - built]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--requests", type=positive, default=256)
    parser.add_argument("--context", type=positive, default=8000)
    parser.add_argument("--steps", type=int, default=1024, choices=range(1, OUTPUT_TOKENS // 2), metavar="N")
    parser.add_argument("--cpu-time", action="store_true", help="count the thread's CPU time, on a busy machine")
    arguments = parser.parse_args()
    clock = time.thread_time if arguments.cpu_time else time.perf_counter
    torch.set_num_threads(1)
    print(f"{processor_name()}; {arguments.requests} requests; ms a step: the mean of each stage, and of the whole")
    print(f"{'':10}{'context':>9}", *(f"{name:>9}" for name in (*STAGES, "whole", "median", "slowest")))
    for overlap in (True, False):
        contexts = (arguments.context, 10 * arguments.context)
        runs = [steps(arguments.requests, context, clock, overlap=overlap) for context in contexts]
        in_turns = [[next(run) for run in runs] for _ in range(arguments.steps)]
        for context, times in zip(contexts, zip(*in_turns, strict=True), strict=True):
            wholes = [sum(stages) for stages in times]
            means = [statistics.mean(stage) for stage in (*zip(*times, strict=True), wholes)]
            figures = (f"{1e3 * seconds:9.3f}" for seconds in (*means, statistics.median(wholes), max(wholes)))
            print(f"{'ahead' if overlap else 'in series':10}{context:9,}", *figures, flush=True)
    print("targets: under 1 ms, and under twice that with contexts ten times as long")


if __name__ == "__main__":
    main()
