"""Counts what one rank of Kimi K3 does in a step, and compares each count with its target.

    .venv/bin/python -m benchmarks.counts [--json] [NAME ...]

The real step runs on `meta` tensors, with our own kernels, so this needs no GPU and times nothing. Unless a count says
otherwise, it is of TEP16 on GB300s, at batch 1 with 8,000 tokens of context. Exits 1 if a count misses its target.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch.distributed as dist

from kimi_launch.orchestrator.config.resolve import ranks_per_node
from kimi_launch.orchestrator.preflight.reading import read_input
from kimi_launch.orchestrator.recipe import read_recipe
from kimi_launch.workers.spec.memory.kv_cache import RESERVED
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import Prefill, SchedulerOutput
from tests.support.gpu.meta import meta_rank
from tests.support.gpu.step_trace import StepTrace, traced

CONTEXT, PREFILL_TOKENS = 8000, 8192
TEP16 = "tep16_gb200", "cluster.gpu=gb300"
HALF_AN_ALL_REDUCE = ("allgather", "reduce_scatter")  # The names of torch's collectives begin with these.


def settings_of(recipe: str, *overrides: str) -> EngineSettings:
    return read_input(read_recipe(recipe, [*overrides, "kernels.backend=triton"]))[0].settings


@contextmanager
def step_of(settings: EngineSettings, plan: SchedulerOutput, rank: int = 0) -> Iterator[StepTrace]:
    """Yields the trace of a step, while the rank's process groups still exist."""
    if (replicas := settings.parallel_config.dp_size) > 1:
        plan = replace(plan, num_tokens_across_dp=(plan.tokens,) * replicas)
    with meta_rank(settings, PoolSizes(1), rank) as (runner, _, _):
        with traced() as trace:
            runner.start(plan)
        yield trace


def decode() -> SchedulerOutput:
    return SchedulerOutput(decode_slots=[RESERVED], decode_positions=[CONTEXT], decode_token_ids=[0])


def prefill() -> SchedulerOutput:
    return SchedulerOutput(prefills=[Prefill(RESERVED, 0, [0] * PREFILL_TOKENS, True, [])])


def cross_node_collectives(recipe: str = "tep8_pp2_b200") -> float:
    """Counts a decode step's collectives and messages between nodes, for the rank that has most.

    A later stage's first rank also gets the plan and sends a report, over the CPU group.
    """
    settings, node_size = settings_of(recipe), ranks_per_node(read_recipe(recipe))
    counts = []
    for stage in settings.parallel_config.groups("tp"):
        with step_of(settings, decode(), stage.start) as trace:
            members = {group: dist.get_process_group_ranks(group) for group in trace.calls_by_group}
        crossing = [group for group, ranks in members.items() if len({rank // node_size for rank in ranks}) > 1]
        on_cpu = 2 if stage.start >= node_size else int(len(stage) > node_size)
        counts.append(on_cpu + sum(trace.calls_by_group[group] for group in crossing))
    return max(counts)


def prefill_dense_tflop() -> float:
    """Counts the dense products of a prefill of 8,192 tokens."""
    with step_of(settings_of(*TEP16), prefill()) as trace:
        return float(trace.flops["gemm"] / 1e12)


def prefill_collective_gb() -> float:
    """Counts the buffers of that prefill's collectives. An all-gather or a reduce-scatter counts half."""
    with step_of(settings_of(*TEP16), prefill()) as trace:
        sizes = (size / (1 + name.startswith(HALF_AN_ALL_REDUCE)) for name, size in trace.collective_bytes.items())
        return float(sum(sizes) / 1e9)


def dep_prefill_launches() -> float:
    """Counts the launches of a DEP16 step in which every rank prefills 8,192 tokens, with its collectives."""
    with step_of(settings_of("dep16_gb300"), prefill()) as trace:
        return float(trace.launches.total() + trace.collectives.total())


class Target(NamedTuple):
    """A target is a count, and the most that it may be."""

    count: Callable[[], float]
    at_most: float


TARGETS = {
    target.count.__name__: target
    for target in (
        Target(cross_node_collectives, 3),
        Target(prefill_dense_tflop, 65),
        Target(prefill_collective_gb, 27.95),  # 2% above that of all-reduces alone
        Target(dep_prefill_launches, 5000),
    )
}


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.counts", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all: {', '.join(TARGETS)}")
    parser.add_argument("--json", action="store_true", help="print one object with the counts")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in TARGETS]:
        parser.error(f"there is no count {unknown[0]!r}; choose from {', '.join(TARGETS)}")
    counts = {}
    for name in options.names or TARGETS:
        counts[name] = round(TARGETS[name].count(), 3)
        line = f"{name:<28}{counts[name]:>10,g}   at most {TARGETS[name].at_most:,g}"
        print(line, file=sys.stderr if options.json else sys.stdout, flush=True)
    if options.json:
        print(json.dumps(counts))
    return int(any(count > TARGETS[name].at_most for name, count in counts.items()))


if __name__ == "__main__":
    sys.exit(main())
