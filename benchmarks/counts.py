"""This counts what one rank of Kimi K3 does in a step, and compares each count with its target.

    .venv/bin/python -m benchmarks.counts [--json] [NAME ...]

The real step runs on `meta` tensors, with our own kernels and the real compiler, so this needs no GPU and times
nothing. Unless a count says otherwise, it is of TEP16 on GB300s, at batch 1 with 8,000 tokens of context. The
exit status is 1 if a count misses its target.
"""

import argparse
import inspect
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist

from kimi_launch.kernels.suite import Kernels
from kimi_launch.orchestrator.config.topology import ranks_per_node
from kimi_launch.orchestrator.preflight.reading import read_input
from kimi_launch.orchestrator.recipe import read_recipe
from kimi_launch.workers.messages import SamplingParams
from kimi_launch.workers.runner.spec_decode.dspark_proposer import Anchor
from kimi_launch.workers.spec.memory.kv_cache import RESERVED, unit_bytes
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.weights.inventory import rank_weights_by_part
from kimi_launch.workers.startup.dummy_rank import few_layers
from kimi_launch.workers.step import PLACEHOLDER, Prefill, SchedulerOutput, Verify
from tests.kernels.compiler.compiling import compile_launch, name_of, sass_of
from tests.kernels.compiler.sass_scan import Instruction, innermost_loops
from tests.support.gpu.host_launches import host_launches
from tests.support.gpu.meta import meta_rank
from tests.support.gpu.step_trace import StepTrace, meta_symmetric_memory, trace_decode_step, traced
from tests.support.gpu.triton_trace import Launch, recorded_launches

CONTEXT, PREFILL_TOKENS = 8000, 8192
TEP16 = "tep16_gb200", "cluster.gpu=gb300"
DSPARK = "speculative_config={decoding_type: DSpark, speculative_model: Inferact/Kimi-K3-DSpark, max_draft_len: 7}"
K31 = "model=moonshotai/Kimi-K3.1-Pro"
RUN, LONG_CONTEXT, SHORT_PREFILL_TOKENS = 8, 128_000, 512
SM_100 = 100
HALF_AN_ALL_REDUCE = ("allgather", "reduce_scatter")  # The names of torch's collectives begin with these.
# These operators of ours read dense matrices too.
MATRIX_BYTES: dict[str, Callable[..., int]] = {
    "sliced_linear": lambda matrices, inputs, **_: sum(values[:, : len(inputs)].nbytes for values, _ in matrices),
    "kda_decode": lambda decay_up, **_: 0 if decay_up is None else decay_up.nbytes,
    "head_product": lambda matrices, **_: matrices.nbytes,
}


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


def listener(rules: dict[str, Callable[..., int]], figures: list[int]) -> Callable[[Kernels], Kernels]:
    """Returns a wrapper of kernels that appends to `figures` what an operator's rule makes of each call's arguments."""

    def listened(operator: str, kernel: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        figures.append(rules[operator](**inspect.signature(kernel).bind(*arguments, **options).arguments))
        return kernel(*arguments, **options)

    return lambda kernels: replace(kernels, **{name: partial(listened, name, getattr(kernels, name)) for name in rules})


def decode(context: int = CONTEXT) -> SchedulerOutput:
    return SchedulerOutput(decode_slots=[RESERVED], decode_positions=[context], decode_token_ids=[0])


def prefill(tokens: int = PREFILL_TOKENS, prefix_len: int = 0) -> SchedulerOutput:
    return SchedulerOutput(prefills=[Prefill(RESERVED, prefix_len, [0] * tokens, True, [])])


def verification(context: int = CONTEXT) -> SchedulerOutput:
    return SchedulerOutput(verifies=[Verify(RESERVED, context, [0] * RUN)], eager=True)  # and so with no padding


def first_launch(kernel: str, settings: EngineSettings, plan: SchedulerOutput) -> Launch:
    with meta_rank(few_layers(settings), PoolSizes(1)) as (runner, _, _), recorded_launches() as launches:
        runner.start(plan)
    return next(launch for launch in launches if name_of(launch) == kernel)


def loops_of(launch: Launch) -> list[list[Instruction]]:
    return innermost_loops(sass_of(compile_launch(launch, SM_100)))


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


def decode_read_gb() -> float:
    """Counts what a decode step's dense products read, its caches, and its experts if the routing is even."""
    settings = settings_of(*TEP16)
    in_kernels: list[int] = []
    model, moe = settings.model, settings.model.moe
    experts = rank_weights_by_part(model, settings.parallel_config, settings.dtype, False)["routed experts"]
    caches = unit_bytes(settings, "mamba") + settings.pages_for(CONTEXT) * unit_bytes(settings, "mla_attention")
    with (
        meta_symmetric_memory(settings.parallel_config.tp_size) as symmetric,
        meta_rank(settings, PoolSizes(1), 0, symmetric, listener(MATRIX_BYTES, in_kernels)) as (runner, _, _),
        traced() as trace,
    ):
        runner.start(decode())
    dense = trace.bytes["gemm"] + sum(in_kernels)
    return float(dense + caches + experts * moe.num_experts_per_token / moe.num_experts) / 1e9


def decode_launches_a_layer() -> float:
    """Counts a decode step's launches on the main stream besides its collectives. Copies are launches."""
    settings = settings_of(*TEP16)
    trace = trace_decode_step(settings, 1, SamplingParams(), symmetric=True)
    return float((trace.launches.total() - trace.aux_launches) / len(settings.model.layer_types))


def verify_cache_reads() -> float:
    """Counts how often MLA reads a context of 128,000 tokens to verify a run. Each head reads the run's own rows."""
    launch = first_launch("mla_decode._attend_part_kernel", settings_of(*TEP16, DSPARK), verification(LONG_CONTEXT))
    head_blocks, _, sequences = launch.grid  # Along the second axis, programs share the context out.
    return float(head_blocks * sequences + launch.kwargs["HEADS"] * sum(range(RUN)) / LONG_CONTEXT)


def decode_cache_bytes(settings: EngineSettings, context: int) -> int:
    """Returns the bytes of the KDA states, and of the cached rows and keys that a decode's kernels are pointed at."""
    reads = [unit_bytes(settings, "mamba")]
    rules: dict[str, Callable[..., int]] = {
        "mla_decode": lambda pages, page_table, **_: page_table.numel() * pages[0].nbytes,
        "indexer_decode": lambda keys, page_table, **_: sum(
            page_table.numel() * array[0].nbytes for array in keys if array is not None
        ),
        "sparse_mla": lambda pages, selection, **_: selection.rows.numel() * pages[0, 0].nbytes,
    }
    with meta_rank(settings, PoolSizes(1), wrap=listener(rules, reads)) as (runner, _, _), traced():
        runner.start(replace(decode(context), eager=True))  # whose block table is no wider than its context
    return sum(reads)


def sparse_cache_share() -> float:
    """Counts the cache bytes that K3.1's decode addresses at 128,000 tokens, as a share of K3's."""
    k31, k3 = (decode_cache_bytes(settings_of(*TEP16, *model), LONG_CONTEXT) for model in ([K31], []))
    return k31 / k3


def drafter_launches() -> float:
    """Counts the launches of DSpark's proposal of 7 drafts, besides its collectives."""
    with (
        meta_symmetric_memory(16) as symmetric,
        meta_rank(settings_of(*TEP16, DSPARK), PoolSizes(1), 0, symmetric) as (runner, _, _),
        traced() as trace,
    ):
        runner.proposer.propose([Anchor(RESERVED, CONTEXT, RUN - 1)])
    return float(trace.launches.total())


def draft_step_host_waits() -> float:
    """Counts the reads from the device while a step is queued that verifies drafts in flight, and drafts again."""
    plan = SchedulerOutput(verifies=[Verify(1, CONTEXT, [PLACEHOLDER] * RUN, slack=RUN - 1)], proposing=[1], ahead=True)
    reads = []

    def read(tensor: torch.Tensor) -> torch.Tensor:
        reads.append(tensor)
        return torch.zeros_like(tensor, device="cpu")

    ways = {
        "cpu": read,
        "tolist": lambda tensor: read(tensor).numpy().tolist(),
        "item": lambda t: read(t).numpy().item(),
    }
    with patch.multiple(torch.Tensor, **ways), step_of(few_layers(settings_of(*TEP16, DSPARK)), plan):
        return float(sum(tensor.is_meta for tensor in reads))


def short_prefill_host_launches() -> float:
    """Counts the host's launches, collectives and graph replays for 512 prompt tokens after a cached prefix."""
    return float(host_launches(settings_of(*TEP16), prefill(SHORT_PREFILL_TOKENS, CONTEXT)))


def expert_instructions_a_byte(*overrides: str) -> float:
    """Counts the warp instructions in the experts' inner loop on sm_100, for each byte of packed weights."""
    launch = first_launch("experts._grouped_gemm_kernel", settings_of(*TEP16, *overrides), decode())
    (loop,) = (each for each in loops_of(launch) if any("MMA" in instruction.opcode for instruction in each))
    return float(len(loop) * launch.kwargs["num_warps"] / (launch.kwargs["BLOCK_N"] * launch.kwargs["BLOCK_K"] / 2))


def expert_instructions_a_byte_fp8() -> float:
    """Counts the same with `fp8_activations`."""
    return expert_instructions_a_byte("fp8_activations=true")


def kda_verify_instructions() -> float:
    """Counts a warp's instructions a token on sm_100: the delta rule's loop, and a share of the two around it."""
    launch = first_launch("kda_verify._verify_kernel", settings_of(*TEP16, DSPARK), verification())
    *_, before, delta_rule, after = map(len, loops_of(launch))
    return float(delta_rule + (before + after) / launch.kwargs["BLOCK_T"])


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
        Target(decode_read_gb, 11),
        Target(decode_launches_a_layer, 12),
        Target(verify_cache_reads, 1.1),
        Target(sparse_cache_share, 0.3),
        Target(drafter_launches, 120),
        Target(draft_step_host_waits, 0),
        Target(short_prefill_host_launches, 400),
        Target(expert_instructions_a_byte, 0.12),
        Target(expert_instructions_a_byte_fp8, 0.06),
        Target(kda_verify_instructions, 500),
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
        line += ", missed" if counts[name] > TARGETS[name].at_most else ""
        print(line, file=sys.stderr if options.json else sys.stdout, flush=True)
    if options.json:
        print(json.dumps(counts))
    return int(any(count > TARGETS[name].at_most for name, count in counts.items()))


if __name__ == "__main__":
    raise SystemExit(main())
