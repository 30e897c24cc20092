"""These are the changes that might clear each kind of problem. They are guesses, which `remedies` checks."""

import math
from collections.abc import Callable, Iterable, Iterator

from kimi_launch.kernels.registry.attention_kernels import MLA_DECODE_KERNELS
from kimi_launch.orchestrator.config.hardware import GIB, GPUS, size_text
from kimi_launch.orchestrator.config.topology import gpus_per_node, total_ranks, world_size
from kimi_launch.orchestrator.preflight.handover import handover_obstacles
from kimi_launch.orchestrator.preflight.input import PreflightInput
from kimi_launch.orchestrator.preflight.layouts import (
    MOST_RANKS,
    name_after,
    pipelines,
    rank_counts,
    replica_counts,
    replicated,
    resized,
    staged,
)
from kimi_launch.orchestrator.preflight.report import Changes, Remedy
from kimi_launch.orchestrator.preflight.rules import event_obstacles, unsupported_settings
from kimi_launch.orchestrator.recipe.schema import MAX_RANKS
from kimi_launch.orchestrator.recipe.sides import SIDES, is_shared, overlay_of
from kimi_launch.orchestrator.utils.text import counted
from kimi_launch.workers.spec.attention_shapes import mla_decode_shape

MOST_STAGES = 8  # no remedy adds ranks to reach more
SHORTEST_CONTEXT = 1024  # no remedy proposes a shorter max_seq_len
FP8_WEIGHTS: Changes = {"fp8_weights": True}
NO_TUNING: Changes = {"kernels.tuning": None}
FP8_CACHE: Changes = {"kv_cache_config.dtype": "fp8"}

# These are the forms of one idea, from its mildest to its strongest. The first that works is offered.
Candidates = Iterable[Remedy]


def fresh_starts(inputs: PreflightInput) -> Iterator[Changes]:
    """Yields plain TEP recipes: the nearest rank count first, and for each, smaller and smaller limits."""
    if inputs.recipe.disaggregation:
        together = _together(inputs)
        yield from (together | start for start in fresh_starts(inputs.changed(together)))
        return
    settings, ranks = inputs.settings, world_size(inputs.recipe)
    plain = _withdrawn(inputs) | {
        "kernels.mla_decode": "auto",
        "kv_cache_config.host_cache_size": 0,
        "kv_cache_config.max_tokens": None,
        "kv_cache_config.free_gpu_memory_fraction": max(0.9, settings.free_gpu_memory_fraction),
    }
    if inputs.tuning_fault:
        plain |= NO_TUNING
    for count in sorted(rank_counts(inputs), key=lambda count: (count < ranks, abs(count - ranks))):
        fewer: Changes = {"instances": 1} if count * inputs.recipe.instances > MAX_RANKS else {}
        for context, batch, tokens in ((2**31, 2**31, 2**31), (131072, 16, 8192), (8192, 4, 2048), (1024, 1, 256)):
            yield (
                plain
                | fewer
                | resized(inputs, count, stages=1)
                | {
                    "pp_partition": None,
                    "decode_context_parallel_size": 1,
                    "max_seq_len": min(context, settings.max_seq_len),
                    "max_batch_size": min(batch, settings.max_batch_size),
                    "max_num_tokens": min(tokens, settings.max_num_tokens),
                }
            )


def _together(inputs: PreflightInput) -> Changes:
    """Returns the changes that leave only the decode side, to do the prefills too."""
    values = inputs.sides[-1].recipe.model_dump(mode="json", exclude_unset=True)
    own = {key: values.get(key) for key in overlay_of(inputs.recipe, "decode") if not is_shared(key)}
    return {"disaggregation": None, "cluster.nodes": None} | own


def _withdrawn(inputs: PreflightInput) -> Changes:
    """Returns the changes that withdraw every unsupported setting."""
    return {key: value for _, way_out in unsupported_settings(inputs) for key, value in way_out.items()}


def _halvings(value: int, least: int = 1) -> Iterator[int]:
    """Yields the powers of two below `value`, largest first."""
    return (2**bits for bits in reversed(range((value - 1).bit_length())) if 2**bits >= least)


def _named(inputs: PreflightInput, layouts: Iterable[Changes], text: str = "") -> Candidates:
    """Names each layout, and leaves out those with more ranks than a recipe may have."""
    for changes in layouts:
        values = dict(inputs.recipe) | changes
        if values["tensor_parallel_size"] * values["pipeline_parallel_size"] <= MAX_RANKS:
            yield Remedy(name_after(inputs, changes) + text, changes)


def _with_replicas(inputs: PreflightInput, counts: Iterable[int]) -> Candidates:
    for replicas in counts:
        heads = inputs.model.mla.num_attention_heads * replicas // inputs.recipe.tensor_parallel_size
        yield from _named(inputs, [replicated(inputs, replicas)], f": {counted(heads, 'head')} a rank")


def _with_fewer_replicas(inputs: PreflightInput) -> Iterator[Candidates]:
    """Yields TEP, and then the layouts between that and the recipe's."""
    if (replicas := inputs.settings.parallel_config.dp_size) > 1:
        yield _with_replicas(inputs, [1])
        yield _with_replicas(inputs, (count for count in replica_counts(inputs) if count < replicas))


def _in_stages(inputs: PreflightInput) -> Candidates:
    return _named(inputs, pipelines(inputs, world_size(inputs.recipe)), ": the same ranks, in stages")


def _for_memory(inputs: PreflightInput) -> Iterator[Candidates]:
    settings, gpu = inputs.settings, inputs.budget.gpu
    if settings.kv_cache_max_tokens and settings.kv_cache_max_tokens < settings.max_seq_len:
        yield [Remedy("room for one sequence", {"kv_cache_config.max_tokens": settings.max_seq_len})]
    yield [Remedy("stages balanced by their weights", {"pp_partition": None})]
    if gpu:
        fractions = (fraction for fraction in (0.9, 1.0) if fraction > settings.free_gpu_memory_fraction)
        yield (
            Remedy("a step's room is kept anyway", {"kv_cache_config.free_gpu_memory_fraction": f}) for f in fractions
        )
    yield [Remedy("dense matrices in 8 bits; lossy", FP8_WEIGHTS)]
    if all(stage.weights_bytes < stage.capacity_bytes for stage in inputs.budget.stages):
        yield from _for_cache_room(inputs)
    if settings.dtype == "float32":
        yield [Remedy("half the bytes outside MXFP4 experts", {"dtype": "bfloat16"})]
    yield from _with_fewer_replicas(inputs)
    yield from _with_more_ranks(inputs)
    yield _in_stages(inputs)
    larger = (o for o in GPUS.values() if o.nvlink_domain > 1 and (not gpu or o.memory_gib > gpu.memory_gib))
    by_size = sorted(larger, key=lambda other: other.memory_gib)
    yield (Remedy(f"{size_text(other.memory_bytes)} a GPU", {"cluster.gpu": other.name}) for other in by_size)


def _with_more_ranks(inputs: PreflightInput) -> Iterator[Candidates]:
    parallel_config, node = inputs.settings.parallel_config, gpus_per_node(inputs.recipe)
    ranks, layers = parallel_config.tp_size, len(inputs.settings.model.layer_types)
    whole = [count for count in rank_counts(inputs) if count > ranks]
    yield _named(inputs, (resized(inputs, count) for count in whole), ", the next up with whole experts")
    deeper = range(parallel_config.pp_size + 1, min(MOST_RANKS // ranks, layers, MOST_STAGES) + 1)
    yield _named(inputs, (staged(inputs, stages) for stages in deeper), ": a stage holds only its layers")
    # Between TEP's sizes lie counts of whole nodes over which only the heads divide.
    for count in (n for n in range(ranks + 1, min(whole, default=0)) if n % node == 0):
        groups = {"moe_expert_parallel_size": math.gcd(count, inputs.model.moe.num_experts)}
        yield _named(inputs, [resized(inputs, count) | groups], ", with experts split by width")
    if parallel_config.dp_size > 1:
        replica = parallel_config.attn_tp_size
        counts = (
            n for n in rank_counts(inputs, enable_attention_dp=True) if n > ranks and n % node == n % replica == 0
        )
        yield _named(inputs, (resized(inputs, count, replicas=count // replica) for count in counts))


def _for_cache_room(inputs: PreflightInput) -> Iterator[Candidates]:
    settings, parallel_config = inputs.settings, inputs.settings.parallel_config
    yield (Remedy("a shorter context", {"max_seq_len": n}) for n in _halvings(settings.max_seq_len, SHORTEST_CONTEXT))
    wider = (size for size in parallel_config.valid_dcp_sizes if size > parallel_config.dcp_size)
    yield (Remedy(f"{size} ranks share out the pages", {"decode_context_parallel_size": size}) for size in wider)
    yield (Remedy("fewer requests at once", {"max_batch_size": n}) for n in _halvings(settings.max_batch_size))
    yield [Remedy("smaller rows; lossy", FP8_CACHE)]
    yield (Remedy("smaller steps", {"max_num_tokens": n}) for n in _halvings(settings.max_num_tokens, 256))
    pieces = _halvings(settings.max_expert_tokens, 1024)
    yield (Remedy("the experts take a step in pieces", {"moe_config.max_num_tokens": n}) for n in pieces)


def _smaller_dcp_sizes(inputs: PreflightInput) -> list[int]:
    parallel_config = inputs.settings.parallel_config
    return [size for size in reversed(parallel_config.valid_dcp_sizes) if size < parallel_config.dcp_size]


def _for_unsupported(inputs: PreflightInput) -> Iterator[Candidates]:
    keeping = {key: value for _, changes in event_obstacles(inputs) for key, value in changes.items()}
    yield [Remedy("keeps the events", keeping)]
    yield [Remedy("do without", _withdrawn(inputs))]


def _for_mla_heads(inputs: PreflightInput) -> Iterator[Candidates]:
    settings, parallel_config = inputs.settings, inputs.settings.parallel_config
    yield from _with_fewer_replicas(inputs)
    own = parallel_config.own_heads(settings.model.mla.num_attention_heads)
    smaller = _smaller_dcp_sizes(inputs)
    yield (Remedy(f"the kernel sees {own * size} heads", {"decode_context_parallel_size": size}) for size in smaller)
    if settings.fp8_cache:
        wider: Changes = {"kv_cache_config.dtype": settings.dtype}
        text = "halves the cache's tokens" if settings.dtype == "bfloat16" else "a larger cache row"
        yield Remedy(text, wider), Remedy(text, wider | {"kernels.mla_decode": "auto"})
    yield [Remedy("a kernel that takes this", {"kernels.mla_decode": "auto"})]
    yield [Remedy("our kernel takes any head count", {"kernels.mla_decode": "triton"})]
    if MLA_DECODE_KERNELS["cake"].misfit(mla_decode_shape(settings)) is None:
        yield [Remedy("FlashInfer's; needs nvcc", {"kernels.mla_decode": "cake"})]
    yield _in_stages(inputs)


def _for_partition(inputs: PreflightInput) -> Iterator[Candidates]:
    recipe, layers = inputs.recipe, len(inputs.settings.model.layer_types)
    partition, ranks = recipe.pp_partition or [], recipe.tensor_parallel_size
    if 0 < len(partition) <= MAX_RANKS // ranks:
        as_listed = staged(inputs, len(partition)) | {"pp_partition": partition}
        yield [Remedy("as many stages as it lists", as_listed)]
    yield [Remedy("stages balanced by their weights", {"pp_partition": None})]
    if len(partition) == recipe.pipeline_parallel_size > 1:
        yield [
            Remedy("the last stage takes the rest", {"pp_partition": [*partition[:-1], layers - sum(partition[:-1])]})
        ]
    if recipe.pipeline_parallel_size > layers:
        yield _named(inputs, [staged(inputs, layers)], ": one layer in each stage")
    yield [Remedy("all the layers", {"max_layers": None})]
    yield [Remedy("one stage", staged(inputs, 1) | {"pp_partition": None})]


def _for_divisibility(inputs: PreflightInput) -> Iterator[Candidates]:
    recipe, parallel_config, experts = inputs.recipe, inputs.settings.parallel_config, inputs.model.moe.num_experts
    ranks, replicas = parallel_config.tp_size, parallel_config.dp_size
    if asked := recipe.attention_dp_size:
        nearest = sorted((n for n in range(2, ranks + 1) if ranks % n == 0), key=lambda n: abs(n - asked))
        yield _with_replicas(inputs, nearest)
        yield _with_replicas(inputs, [1])
    yield (Remedy("divides the replica", {"decode_context_parallel_size": size}) for size in _smaller_dcp_sizes(inputs))
    groups = math.gcd(ranks, experts)
    text = "whole experts on each rank" if groups == ranks else f"experts split {ranks // groups} ways by width"
    by_default = groups == ranks and not recipe.moe_expert_parallel_size
    regrouped = {"moe_expert_parallel_size": None if by_default else groups, "moe_tensor_parallel_size": None}
    yield [Remedy(text, regrouped)]
    as_dep = replicas == ranks > 1
    counts = sorted(rank_counts(inputs, enable_attention_dp=as_dep), key=lambda n: (abs(n - ranks), -n))
    yield (
        Remedy("the nearest count that works", resized(inputs, n, replicas=n if as_dep else math.gcd(n, replicas)))
        for n in counts
        if n != ranks and n * recipe.pipeline_parallel_size <= MAX_RANKS
    )
    yield _in_stages(inputs)
    if replicas > 1:
        yield _with_replicas(inputs, [1])
    if as_dep and (dcp_size := parallel_config.dcp_size) > 1:
        yield _with_replicas(inputs, (n for n in replica_counts(inputs) if ranks // n % dcp_size == 0))
    elif replicas == 1 and not asked:
        mixed = (regrouped | replicated(inputs, count) for count in replica_counts(inputs))
        yield _named(inputs, mixed, " splits the heads over fewer ranks")
        yield [Remedy("DEP keeps the heads whole", regrouped | replicated(inputs, ranks))]
    yield [Remedy("no drafting", {"speculative_config": None})]


def _for_topology(inputs: PreflightInput) -> Iterator[Candidates]:
    nodes: Changes = {"cluster.nodes": None}
    yield [Remedy("as many nodes as the ranks need", nodes)]
    yield [Remedy("fewer instances", nodes | inputs.hoisted(_one_instance(inputs)))]


def _one_instance(inputs: PreflightInput) -> Changes:
    return {key: value for side in inputs.sides for key, value in side.as_written({"instances": 1}).items()}


def _for_disaggregation(inputs: PreflightInput) -> Iterator[Candidates]:
    for role in SIDES:
        agreed = {key: value for _, way_out in handover_obstacles(inputs, role) for key, value in way_out.items()}
        yield [Remedy("the sides then agree", agreed)]
    yield [Remedy("prefill and decode together", _together(inputs))]


def _for_host_memory(inputs: PreflightInput) -> Iterator[Candidates]:
    budget, host = inputs.budget, inputs.host_memory
    room = inputs.settings.host_cache_size - math.ceil(
        (host.needed_bytes - host.capacity_bytes) / budget.ranks_per_node
    )
    sizes: list[str | int] = [f"{room >> bits}{unit}" for bits, unit in ((30, "GiB"), (20, "MiB")) if room >> bits > 0]
    yield (Remedy("the most that fits", {"kv_cache_config.host_cache_size": size}) for size in [*sizes, 0])
    ranks = total_ranks(inputs.whole or inputs.recipe)
    more = (nodes for nodes in range(ranks // budget.ranks_per_node + 1, ranks + 1) if ranks % nodes == 0)
    yield (Remedy(f"{counted(ranks // nodes, 'rank')} a node", {"cluster.nodes": nodes}) for nodes in more)
    yield [Remedy("if the nodes have that much", {"cluster.host_memory": f"{math.ceil(host.needed_bytes / GIB)}GiB"})]


CANDIDATES: dict[str, Callable[[PreflightInput], Iterable[Candidates]]] = {
    "unsupported": _for_unsupported,
    "checkpoint": lambda _: [
        [Remedy("no drafting", {"speculative_config": None})],
        [Remedy("for a trial: random weights, and meaningless answers", {"load_format": "dummy"})],
    ],
    "tuning": lambda _: [[Remedy("the kernels' own configurations", NO_TUNING)]],
    "partition": _for_partition,
    "divisibility": _for_divisibility,
    "topology": _for_topology,
    "disaggregation": _for_disaggregation,
    "memory": _for_memory,
    "mla_heads": _for_mla_heads,
    "host_memory": _for_host_memory,
}
