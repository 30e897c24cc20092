"""This measures what prefix reuse and the host tier save and cost, on the 181M model and without HTTP.

    .venv/bin/python benchmarks/prefix_cache.py

Exits 1 if a target is missed.
"""

import random
import statistics
import sys
import time
from dataclasses import replace

import torch

from common.harness import parser_for, processor_name, progress
from common.model_181m import CONFIG, engine_settings, random_checkpoint
from common.one_rank import ready_rank
from kimi_launch.workers.engine.core import EngineCore
from kimi_launch.workers.messages import Request, RequestOutput
from kimi_launch.workers.scheduler.scheduler import Scheduler
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import CacheOps, ModelRunnerOutput

HOST_BYTES = 2**29
_random = random.Random(0)


def new_prompt(tokens: int) -> list[int]:
    return _random.choices(range(CONFIG["vocab_size"]), k=tokens)


def serve(engine: EngineCore, prompts: list[list[int]], new_tokens: int) -> tuple[float, list[RequestOutput]]:
    """The seconds until all are answered, and the outputs."""
    began, outputs = time.perf_counter(), []
    for index, prompt in enumerate(prompts):
        engine.scheduler.add_request(Request(id=index, prompt=prompt, max_tokens=new_tokens))
    while engine.scheduler.has_requests:
        outputs += engine.step()
    return time.perf_counter() - began, outputs


def time_to_first_token(base: EngineSettings) -> bool:
    print("\n| time to first token, ms | cold | from the device | from the host | cold / host |\n|---|--:|--:|--:|--:|")
    for tokens in (2000, 20000):
        settings = replace(base, max_seq_len=tokens + 1, kv_cache_max_tokens=tokens + 1, host_cache_size=HOST_BYTES)
        engine = ready_rank(settings).engine()
        # Either prompt fills the device's pool, so each sends the other to the host.
        prompts, cold, device, host = [new_prompt(tokens), new_prompt(tokens)], [], [], []
        answers = {}
        for turn in range(8):
            progress(f"{tokens:,} tokens: turn {turn + 1} of 8")
            before = engine.scheduler.stats.host_hit_tokens
            seconds, (first,) = serve(engine, [prompts[turn % 2]], 1)
            again, (second,) = serve(engine, [prompts[turn % 2]], 1)
            assert first.token_ids == second.token_ids == answers.setdefault(turn % 2, first.token_ids)
            assert engine.scheduler.stats.host_hit_tokens - before == (second.cached_tokens if turn > 1 else 0)
            (host if turn > 1 else cold).append(seconds)
            device.append(again)
        medians = [statistics.median(times) for times in (cold, device, host)]
        gain = medians[0] / medians[2]
        progress("")
        print(f"| {tokens:,} tokens | {' | '.join(f'{1e3 * s:,.0f}' for s in medians)} | {gain:.0f} |", flush=True)
    return gain >= 20


def offload_cost(base: EngineSettings, rounds: int) -> bool:
    """Fresh prompts pass through a pool that holds one round, so that every page and snapshot goes to the host."""
    settings = replace(base, max_seq_len=320, kv_cache_max_tokens=4 * 320)
    engines = [ready_rank(each).engine() for each in (settings, replace(settings, host_cache_size=2**26))]
    offload_worker, copying = engines[1].runner.offload_worker, [0.0]
    before_step = offload_worker.before_step

    def timed(orders: CacheOps) -> None:
        began = time.perf_counter()
        before_step(orders)
        copying[0] += time.perf_counter() - began

    offload_worker.before_step = timed  # type: ignore[method-assign]
    losses, total = [], 0.0
    for index in range(rounds):
        progress(f"offload: round {index + 1} of {rounds}")
        prompts, order = [new_prompt(250) for _ in range(4)], [index % 2, 1 - index % 2]
        seconds = {which: serve(engines[which], prompts, 16)[0] for which in order}
        losses.append(1 - seconds[0] / seconds[1])
        total += seconds[1]
    progress("")
    assert engines[1].scheduler.stats.host_bytes
    low, loss, high = statistics.quantiles(losses, n=4)
    print(f"\nOffload with nothing reused: {loss:.1%} of throughput lost (quartiles {low:.1%} and {high:.1%}).")
    print(f"Its copies took {copying[0] / total:.1%} of the time.")
    return loss < 0.03


def lookup_time(base: EngineSettings) -> bool:
    """Times the scheduler alone as it hashes a prompt, finds its prefix, pins it and plans the first step."""
    print("\n| lookup of a cached prompt | ms | ns a token |\n|---|--:|--:|")
    each = []
    for tokens in (10_000, 100_000, 1_000_000):
        settings = replace(base, max_seq_len=tokens + 1, max_num_tokens=tokens)
        scheduler = Scheduler(settings, PoolSizes(settings.pages_for(tokens + 1), snapshots=64))
        request, times = Request(id=0, prompt=new_prompt(tokens), max_tokens=1), []
        for _ in range(8):
            began = time.perf_counter()
            scheduler.add_request(request)
            plan = scheduler.schedule()
            times.append(time.perf_counter() - began)
            (output,) = scheduler.update_from_output(plan, ModelRunnerOutput([0]))
        assert output.cached_tokens >= tokens - settings.tokens_per_block
        seconds = statistics.median(times[1:])
        each.append(seconds / tokens)
        print(f"| {tokens:,} tokens | {1e3 * seconds:,.1f} | {1e9 * each[-1]:,.0f} |", flush=True)
    return each[-1] < 1.5 * each[0]  # a million tokens no longer fit the processor's caches


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=40, help="of the paired offload runs")
    if (rounds := parser.parse_args().rounds) < 2:
        parser.error("--rounds must be at least 2, to give quartiles")
    print(f"{processor_name()}, {torch.get_num_threads()} threads, FP32")
    with random_checkpoint() as folder:
        base = engine_settings(folder, "float32", ParallelConfig(1, 1))
        met = [lookup_time(base), offload_cost(base, rounds), time_to_first_token(base)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
