"""These are the changes that might clear each kind of problem. They are guesses, which `remedies` checks."""

import math
from collections.abc import Callable, Iterable, Iterator

from kimi_launch.orchestrator.config.hardware import GIB, GPUS, size_text
from kimi_launch.orchestrator.config.resolve import gpus_per_node
from kimi_launch.orchestrator.preflight.input import PreflightInput
from kimi_launch.orchestrator.preflight.report import Changes, Remedy
from kimi_launch.orchestrator.preflight.rules import event_obstacles, unsupported_settings
from kimi_launch.orchestrator.utils.text import counted

MOST_RANKS = 128  # no remedy proposes more
SHORTEST_CONTEXT = 1024  # no remedy proposes a shorter max_seq_len
FP8_WEIGHTS: Changes = {"fp8_weights": True}
NO_TUNING: Changes = {"kernels.tuning": None}
FP8_CACHE: Changes = {"kv_cache_config.dtype": "fp8"}

# These are the forms of one idea, from its mildest to its strongest. The first that works is offered.
Candidates = Iterable[Remedy]


def fresh_starts(inputs: PreflightInput) -> Iterator[Changes]:
    """Yields plain TEP recipes: the nearest rank count first, and for each, smaller and smaller limits."""
    settings, ranks = inputs.settings, inputs.settings.parallel_config.world_size
    plain = _withdrawn(inputs) | {
        "enable_attention_dp": False,
        "kernels.mla_decode": "auto",
        "kv_cache_config.host_cache_size": 0,
        "kv_cache_config.max_tokens": None,
        "kv_cache_config.free_gpu_memory_fraction": max(0.9, settings.free_gpu_memory_fraction),
    }
    if inputs.tuning_fault:
        plain |= NO_TUNING
    for count in sorted(rank_counts(inputs), key=lambda count: (count < ranks, abs(count - ranks))):
        for context, batch, tokens in ((2**31, 2**31, 2**31), (131072, 16, 8192), (8192, 4, 2048), (1024, 1, 256)):
            yield (
                plain
                | _resized(inputs, count)
                | {
                    "decode_context_parallel_size": 1,
                    "max_seq_len": min(context, settings.max_seq_len),
                    "max_batch_size": min(batch, settings.max_batch_size),
                    "max_num_tokens": min(tokens, settings.max_num_tokens),
                }
            )


def rank_counts(inputs: PreflightInput, *, enable_attention_dp: bool = False) -> list[int]:
    """Returns the numbers of ranks over which the heads and whole experts divide."""
    model, drafter = inputs.settings.model, inputs.settings.drafter
    heads = []
    if not enable_attention_dp:
        heads += [model.kda.num_heads, model.mla.num_attention_heads]
        if drafter:
            heads.append(drafter.mla.num_attention_heads)
    common = math.gcd(model.moe.num_experts, *heads)
    return [count for count in range(1, min(common, MOST_RANKS) + 1) if common % count == 0]


def _resized(inputs: PreflightInput, ranks: int) -> Changes:
    """Returns the changes for another number of ranks, including the keys that were written for the old number."""
    recipe = inputs.recipe
    return {
        "tensor_parallel_size": ranks,
        "moe_expert_parallel_size": recipe.moe_expert_parallel_size and ranks,
        "moe_tensor_parallel_size": None,
        "decode_context_parallel_size": math.gcd(ranks, recipe.decode_context_parallel_size),
        "cluster.nodes": recipe.cluster.nodes if ranks == recipe.tensor_parallel_size else None,
    }


def _withdrawn(inputs: PreflightInput) -> Changes:
    """Returns the changes that withdraw every unsupported setting."""
    return {key: value for _, way_out in unsupported_settings(inputs) for key, value in way_out.items()}


def _halvings(value: int, least: int = 1) -> Iterator[int]:
    """Yields the powers of two below `value`, largest first."""
    return (2**bits for bits in reversed(range((value - 1).bit_length())) if 2**bits >= least)


def _as_tep(inputs: PreflightInput) -> Candidates:
    ranks = inputs.settings.parallel_config.world_size
    heads = inputs.model.mla.num_attention_heads // ranks
    yield Remedy(f"TEP{ranks}: {counted(heads, 'head')} a rank", {"enable_attention_dp": False})


def _for_memory(inputs: PreflightInput) -> Iterator[Candidates]:
    settings, parallel_config, gpu = inputs.settings, inputs.settings.parallel_config, inputs.budget.gpu
    if settings.kv_cache_max_tokens and settings.kv_cache_max_tokens < settings.max_seq_len:
        yield [Remedy("room for one sequence", {"kv_cache_config.max_tokens": settings.max_seq_len})]
    if gpu:
        fractions = (fraction for fraction in (0.9, 1.0) if fraction > settings.free_gpu_memory_fraction)
        yield (
            Remedy("a step's room is kept anyway", {"kv_cache_config.free_gpu_memory_fraction": f}) for f in fractions
        )
    yield [Remedy("dense matrices in 8 bits; lossy", FP8_WEIGHTS)]
    if inputs.budget.weights_bytes < inputs.budget.capacity_bytes:
        yield from _for_cache_room(inputs)
    if settings.dtype == "float32":
        yield [Remedy("half the bytes outside MXFP4 experts", {"dtype": "bfloat16"})]
    yield _as_tep(inputs)
    as_tep = {"enable_attention_dp": False}
    whole = [count for count in rank_counts(inputs) if count > parallel_config.world_size]
    yield (Remedy(f"TEP{n}, the next up with whole experts", _resized(inputs, n) | as_tep) for n in whole)
    # Between those lie counts of whole nodes over which only the heads divide.
    node = gpus_per_node(inputs.recipe)
    for count in (n for n in range(parallel_config.world_size + 1, min(whole, default=0)) if n % node == 0):
        groups = {"moe_expert_parallel_size": math.gcd(count, inputs.model.moe.num_experts)}
        yield [Remedy(f"TEP{count}, with experts split by width", _resized(inputs, count) | groups | as_tep)]
    if parallel_config.dp_size > 1:
        counts = (
            count for count in rank_counts(inputs, enable_attention_dp=True) if count > parallel_config.world_size
        )
        whole_nodes = (count for count in counts if count % gpus_per_node(inputs.recipe) == 0)
        yield (Remedy(f"DEP{count}", _resized(inputs, count)) for count in whole_nodes)
    larger = (o for o in GPUS.values() if o.nvlink_domain > 1 and (not gpu or o.memory_gib > gpu.memory_gib))
    by_size = sorted(larger, key=lambda other: other.memory_gib)
    yield (Remedy(f"{size_text(other.memory_bytes)} a GPU", {"cluster.gpu": other.name}) for other in by_size)


def _for_cache_room(inputs: PreflightInput) -> Iterator[Candidates]:
    settings, parallel_config = inputs.settings, inputs.settings.parallel_config
    yield (Remedy("a shorter context", {"max_seq_len": n}) for n in _halvings(settings.max_seq_len, SHORTEST_CONTEXT))
    wider = (size for size in parallel_config.valid_dcp_sizes if size > parallel_config.dcp_size)
    yield (Remedy(f"{size} ranks share out the pages", {"decode_context_parallel_size": size}) for size in wider)
    yield (Remedy("fewer requests at once", {"max_batch_size": n}) for n in _halvings(settings.max_batch_size))
    yield [Remedy("smaller rows; lossy", FP8_CACHE)]
    yield (Remedy("smaller steps", {"max_num_tokens": n}) for n in _halvings(settings.max_num_tokens, 256))


def _smaller_dcp_sizes(inputs: PreflightInput) -> list[int]:
    parallel_config = inputs.settings.parallel_config
    return [size for size in reversed(parallel_config.valid_dcp_sizes) if size < parallel_config.dcp_size]


def _for_unsupported(inputs: PreflightInput) -> Iterator[Candidates]:
    keeping = {key: value for _, changes in event_obstacles(inputs) for key, value in changes.items()}
    yield [Remedy("keeps the events", keeping)]
    yield [Remedy("do without", _withdrawn(inputs))]


def _for_mla_heads(inputs: PreflightInput) -> Iterator[Candidates]:
    settings, parallel_config = inputs.settings, inputs.settings.parallel_config
    yield _as_tep(inputs)
    own = parallel_config.own_heads(settings.model.mla.num_attention_heads)
    smaller = _smaller_dcp_sizes(inputs)
    yield (Remedy(f"the kernel sees {own * size} heads", {"decode_context_parallel_size": size}) for size in smaller)
    if settings.fp8_cache:
        wider: Changes = {"kv_cache_config.dtype": settings.dtype}
        text = "halves the cache's tokens" if settings.dtype == "bfloat16" else "a larger cache row"
        yield Remedy(text, wider), Remedy(text, wider | {"kernels.mla_decode": "auto"})
    yield [Remedy("a kernel that takes this", {"kernels.mla_decode": "auto"})]
    yield [Remedy("our kernel takes any head count", {"kernels.mla_decode": "triton"})]


def _for_divisibility(inputs: PreflightInput) -> Iterator[Candidates]:
    parallel_config, experts = inputs.settings.parallel_config, inputs.model.moe.num_experts
    yield (Remedy("divides the replica", {"decode_context_parallel_size": size}) for size in _smaller_dcp_sizes(inputs))
    groups = math.gcd(parallel_config.world_size, experts)
    text = (
        "whole experts on each rank"
        if groups == parallel_config.world_size
        else f"experts split {parallel_config.world_size // groups} ways by width"
    )
    regrouped = {"moe_expert_parallel_size": groups, "moe_tensor_parallel_size": None}
    yield [Remedy(text, regrouped)]
    nearest = sorted(
        rank_counts(inputs, enable_attention_dp=parallel_config.dp_size > 1),
        key=lambda n: (abs(n - parallel_config.world_size), -n),
    )
    yield (
        Remedy("the nearest count that works", _resized(inputs, count))
        for count in nearest
        if count != parallel_config.world_size
    )
    if parallel_config.dp_size > 1:
        yield _as_tep(inputs)
    else:
        as_dep = {"enable_attention_dp": True, "decode_context_parallel_size": 1}
        yield [Remedy("DEP keeps the heads whole", regrouped | as_dep)]
    yield [Remedy("no drafting", {"speculative_config": None})]


def _for_host_memory(inputs: PreflightInput) -> Iterator[Candidates]:
    budget, host = inputs.budget, inputs.budget.host_memory
    room = inputs.settings.host_cache_size - math.ceil(
        (host.needed_bytes - host.capacity_bytes) / budget.ranks_per_node
    )
    sizes: list[str | int] = [f"{room >> bits}{unit}" for bits, unit in ((30, "GiB"), (20, "MiB")) if room >> bits > 0]
    yield (Remedy("the most that fits", {"kv_cache_config.host_cache_size": size}) for size in [*sizes, 0])
    ranks = inputs.settings.parallel_config.world_size
    more = (nodes for nodes in range(ranks // budget.ranks_per_node + 1, ranks + 1) if ranks % nodes == 0)
    yield (Remedy(f"{ranks // nodes} ranks a node", {"cluster.nodes": nodes}) for nodes in more)
    yield [Remedy("if the nodes have that much", {"cluster.host_memory": f"{math.ceil(host.needed_bytes / GIB)}GiB"})]


CANDIDATES: dict[str, Callable[[PreflightInput], Iterable[Candidates]]] = {
    "unsupported": _for_unsupported,
    "checkpoint": lambda _: [
        [Remedy("no drafting", {"speculative_config": None})],
        [Remedy("for a trial: random weights, and meaningless answers", {"load_format": "dummy"})],
    ],
    "tuning": lambda _: [[Remedy("the kernels' own configurations", NO_TUNING)]],
    "divisibility": _for_divisibility,
    "topology": lambda _: [[Remedy("as many nodes as the ranks need", {"cluster.nodes": None})]],
    "memory": _for_memory,
    "mla_heads": _for_mla_heads,
    "host_memory": _for_host_memory,
}
