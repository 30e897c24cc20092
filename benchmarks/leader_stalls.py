"""This measures the longest CPU time of one iteration of a leader's loop, with million-token prompts at K3's size.

It drives the real scheduler and cache, with overlap and full KV events, and with no model. An iteration adds and aborts
requests, plans a step, commits the one before it and encodes its report with the events. The prompts come hashed, as
the controller sends them. The target is 50 ms.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from time import thread_time

import numpy as np

from benchmarks.common.harness import parser_for, processor_name, progress
from benchmarks.common.simulated import MILLION, SMALL_POOL, TEP16_DCP16, inputs_of
from kimi_launch.orchestrator.cluster.encoding import encode_outputs
from kimi_launch.workers.engine.core import keep_collector_out_of_steps
from kimi_launch.workers.kv_cache.hashing import hash_prompt
from kimi_launch.workers.messages import EngineCoreOutputs, Request, TokenIds
from kimi_launch.workers.scheduler.scheduler import Scheduler
from kimi_launch.workers.step import ModelRunnerOutput, SchedulerOutput

CHOICES = 16
FULL_POOL_BLOCKS = 777_000
LARGE_HOST = "kv_cache_config.host_cache_size=32GiB"
NO_HOST = "kv_cache_config.host_cache_size=0"
NO_PERIODIC = "kv_cache_config.mamba_state_config.periodic_snapshot_interval=0"


class Leader:
    """The leader runs a scheduler against ranks that answer at once, and keeps its longest iteration."""

    def __init__(self, *recipe: str) -> None:
        inputs = inputs_of(recipe)
        self.settings = replace(inputs.settings, cache_events="full")
        self.scheduler = Scheduler(self.settings, inputs.budget.sizes)
        self._longest_s = 0.0
        self._in_flight: SchedulerOutput | None = None
        self._ids, self._random = count(), np.random.default_rng(0)
        keep_collector_out_of_steps(self.settings.max_batch_size)

    def prompt(self, num_tokens: int = MILLION) -> Request:
        ids = TokenIds(self._random.integers(self.settings.model.vocab_size, size=num_tokens, dtype=np.int32).tobytes())
        return Request(id=0, prompt=ids, max_tokens=1, block_hashes=hash_prompt(ids, self.settings.tokens_per_block))

    def serve(self, prompts: Sequence[Request], max_tokens: int = 100, *, abort_after: int | None = None) -> int:
        """Sends the prompts together, and returns their cached tokens. It may abort them after so many iterations."""
        requests = [replace(prompt, id=next(self._ids), max_tokens=max_tokens) for prompt in prompts]
        cached = self._iterate(requests, ())
        for iteration in count():
            if not (self.scheduler.has_requests or self.scheduler.kv_cache_manager.has_events):
                break
            cached += self._iterate((), requests if iteration == abort_after else ())
        return cached

    def take_longest_s(self) -> float:
        longest_s, self._longest_s = self._longest_s, 0.0
        return longest_s

    @contextmanager
    def timed(self) -> Iterator[None]:
        began_s = thread_time()
        yield
        self._longest_s = max(self._longest_s, thread_time() - began_s)

    def _iterate(self, new: Sequence[Request], aborted: Sequence[Request]) -> int:
        scheduler, last = self.scheduler, self._in_flight
        sampled = ModelRunnerOutput([0] * len(last.sampled_rows()[0]) if last else [])
        with self.timed():
            for request in new:
                scheduler.add_request(request)
            for request in aborted:
                scheduler.abort_request(request.id)
            plan = self._in_flight = scheduler.schedule()
            if plan.cache.awaited:
                scheduler.finish_transfers(dict.fromkeys(plan.cache.awaited, True))
            outputs = scheduler.update_from_output(last, sampled) if last else []
            list(encode_outputs(EngineCoreOutputs(outputs, scheduler.stats, scheduler.take_events())))
        return sum(output.cached_tokens for output in outputs)


Figures = Iterator[tuple[str, Leader]]


def one_prompt(*overrides: str) -> Figures:
    leader = Leader(*TEP16_DCP16, *overrides)
    prompt = leader.prompt()
    assert not leader.serve([prompt])
    yield "cold", leader
    assert leader.serve([prompt]) > 0.99 * MILLION
    yield "cached", leader
    assert leader.serve([prompt] * CHOICES) > 0.99 * MILLION * CHOICES
    yield f"cached, n = {CHOICES}", leader
    leader.serve([prompt] * CHOICES, abort_after=2 * CHOICES)
    yield f"cached, n = {CHOICES}, aborted together", leader
    assert leader.serve([leader.prompt()] * CHOICES) > 0.99 * MILLION * (CHOICES - 1)
    yield f"cold, n = {CHOICES}", leader


def small_pool(*overrides: str) -> Figures:
    leader = Leader(*SMALL_POOL, *overrides)
    first = leader.prompt()
    leader.serve([first])
    leader.take_longest_s()
    leader.serve([leader.prompt()])
    yield "evicting a million tokens", leader
    if leader.settings.host_cache_size:
        assert leader.serve([first] * CHOICES) > 0.99 * MILLION * CHOICES
        yield f"restoring them, n = {CHOICES}", leader
    for _ in range(1000):
        leader.serve([leader.prompt(1000)], 1)
    leader.take_longest_s()
    leader.serve([leader.prompt()])
    yield "evicting a thousand short prompts", leader


def full_pool() -> Figures:
    leader = Leader(*TEP16_DCP16, f"kv_cache_config.max_tokens={FULL_POOL_BLOCKS * 64}")
    for _ in range(FULL_POOL_BLOCKS * 64 // MILLION + 4):
        leader.serve([leader.prompt()], 1)
    yield f"filling {FULL_POOL_BLOCKS:,} blocks, and evicting", leader
    with leader.timed():
        gc.collect()
    yield "a full garbage collection", leader
    with leader.timed():
        leader.scheduler.reset_prefix_cache()
    yield "a reset of the cache", leader


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--only", default="", help="Run only the groups that have this text.")
    options = parser.parse_args()
    groups: dict[str, Callable[[], Figures]] = {
        "a million tokens": one_prompt,
        "with no periodic snapshots": lambda: one_prompt(NO_PERIODIC),
        "a small pool": lambda: small_pool(NO_HOST),
        "a small pool with a host tier": lambda: small_pool(LARGE_HOST),
        "a full pool": full_pool,
    }
    inputs_of(TEP16_DCP16)
    gc.collect()
    gc.freeze()  # The figures are of what the scheduler holds, and not of the modules that read a recipe.
    print(f"Measured on {processor_name()}, in CPU time.")
    for group, figures in groups.items():
        if options.only in group:
            progress(group)
            for case, leader in figures():
                progress("")
                print(f"{leader.take_longest_s() * 1e3:7.1f} ms  {group}: {case}", flush=True)
            gc.collect()


if __name__ == "__main__":
    main()
