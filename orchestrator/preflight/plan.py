"""`kimi-launch plan` compares the layouts that a number of GPUs allows."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from kimi_launch.orchestrator.config.resolve import dcp_suffix, layout_name, parallel_config_of
from kimi_launch.orchestrator.config.topology import node_count, world_size
from kimi_launch.orchestrator.preflight.input import PreflightInput
from kimi_launch.orchestrator.preflight.layouts import pipelines, rank_counts, replica_counts
from kimi_launch.orchestrator.preflight.remedy_candidates import FP8_WEIGHTS
from kimi_launch.orchestrator.preflight.report import Capacity, Changes
from kimi_launch.orchestrator.preflight.rules import find_problems
from kimi_launch.orchestrator.preflight.warnings import find_warnings
from kimi_launch.workers.spec.memory.kv_cache import unit_bytes
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.weights.inventory import distinct_weights
from kimi_launch.workers.spec.weights.tensors import DTYPE_BYTES

BATCH_SIZES = (16, 8, 4, 2, 1)  # the first that fits is planned
ENOUGH_SEQUENCES = 8  # of the whole context; with fewer, a few long requests take all the cache


@dataclass(frozen=True, kw_only=True)
class LayoutOption:
    """This is one layout of a plan, with whether it fits and the bounds on its speed."""

    layout: str
    fits: bool
    problems: dict[str, str]  # by code
    warnings: dict[str, str]
    nodes: int
    weights_bytes: int  # on the fullest rank
    replicas: int  # of all instances
    capacity: Capacity
    step_read_bytes: int  # by one rank of each stage, to give one user a token, with an empty cache
    # The GPU's bandwidth over the bytes read: limits that no engine can pass, not forecasts.
    bound_tokens_per_s: float | None
    bound_tokens_per_s_at_context: float | None
    recipe: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A plan lists the layouts for one number of GPUs, and names the best that fits."""

    gpu: str
    gpus: int
    context: int
    layouts: list[LayoutOption]
    best: str | None
    fewest_gpus_that_fit: int | None  # under TEP, with whole experts


def make_plan(inputs: PreflightInput) -> Plan:
    """Makes the plan for the recipe's GPU and `max_seq_len`, with its GPUs. Any other key that it sets is kept."""
    ranks, instances = world_size(inputs.recipe), inputs.recipe.instances
    options = list(_layouts(inputs, ranks))
    if "divisibility" in options[0].problems and "instances" not in inputs.recipe.model_fields_set:
        options += _in_instances(inputs, ranks)
    if not any(option.fits for option in options) and "fp8_weights" not in inputs.recipe.model_fields_set:
        options += _lossy_layouts(inputs, ranks)
    best = _best(options)
    stages = inputs.recipe.pipeline_parallel_size
    fitting = (n * stages * instances for n in rank_counts(inputs) if _option(inputs, _tep(n)).fits)
    return Plan(
        gpu=inputs.recipe.cluster.gpu or "",
        gpus=ranks * instances,
        context=inputs.settings.max_seq_len,
        layouts=options,
        best=best.layout if best else None,
        fewest_gpus_that_fit=next(fitting, None),
    )


def _best(options: Iterable[LayoutOption]) -> LayoutOption | None:
    """`min` keeps the first of equals, which has the fewest collectives."""
    return min((option for option in options if option.fits), key=_slowness, default=None)


def _slowness(option: LayoutOption) -> tuple[bool, int, int, int]:
    """All-reduces over the network, and then too little room for the context, cost more than any extra reads.

    Instances beat as many more stages.
    """
    lacking = max(ENOUGH_SEQUENCES - option.capacity.sequences_at_max_len, 0)
    return "nvlink_domain" in option.warnings, lacking, option.step_read_bytes, -option.recipe.get("instances", 1)


def step_read_bytes(settings: EngineSettings, context: int) -> int:
    """Returns the least that is read in a decode step for one sequence, by each stage's busiest rank in turn."""
    parallel_config, moe = settings.parallel_config, settings.model.moe
    # At best, the chosen experts are spread evenly over the ranks.
    expert_share = (
        math.ceil(moe.num_experts_per_token / parallel_config.ep_size) * parallel_config.ep_size / moe.num_experts
    )
    total = 0.0
    for weight, count in distinct_weights(settings.model):
        if weight.name == "embed" or weight.part == "vision":  # of the embedding, only one row is read
            continue
        share = expert_share if weight.experts else 1
        total += count * share * weight.held_bytes(parallel_config, settings.dtype, settings.fp8_weights)
    pages, stages = settings.rank_pages_for(context), settings.for_each_stage()
    cached = sum(unit_bytes(each, "mamba") + pages * unit_bytes(each, "mla_attention") for each in stages)
    return round(total) + cached - _unchosen_row_bytes(settings, pages * settings.tokens_per_block)


def _unchosen_row_bytes(settings: EngineSettings, rows: int) -> int:
    """Sparse attention reads all the indexer's keys, but only the chosen rows. At best the ranks share those evenly."""
    model = settings.model
    if model.dsa is None:
        return 0
    unchosen = max(rows - math.ceil(model.dsa.index_topk / settings.parallel_config.dcp_size), 0)
    value_bytes = 1 if settings.fp8_cache else DTYPE_BYTES[settings.dtype]
    return model.layer_types.count("mla") * unchosen * model.mla.row_width * value_bytes


def _layouts(inputs: PreflightInput, ranks: int) -> Iterable[LayoutOption]:
    """The keys that the user has set may make several layouts the same, and each is then listed once."""
    return {option.layout: option for option in _usual_layouts(inputs, ranks)}.values()


def _usual_layouts(inputs: PreflightInput, ranks: int) -> Iterator[LayoutOption]:
    recipe = inputs.recipe
    size = max(ranks // recipe.pipeline_parallel_size, 1)
    groups = math.gcd(size, inputs.model.moe.num_experts)
    is_usual = groups == size or recipe.moe_tensor_parallel_size
    tep = _tep(size) | {"moe_expert_parallel_size": None if is_usual else groups}
    if recipe.attention_dp_size:
        yield from _with_and_without_dcp(inputs, tep | {"enable_attention_dp": True})
        return
    yield from _with_and_without_dcp(inputs, tep)
    if size == 1:
        return
    staged = (_tep(each["tensor_parallel_size"], each["pipeline_parallel_size"]) for each in pipelines(inputs, ranks))
    nodes = node_count(_changed(inputs, tep).recipe)
    changes = next((each for each in staged if node_count(inputs.changed(each).recipe) == nodes), None)
    if changes and "pipeline_parallel_size" not in recipe.model_fields_set:
        yield from _with_and_without_dcp(inputs, changes)
    dep = tep | {"enable_attention_dp": True}
    if mixed := [dep | {"attention_dp_size": count} for count in replica_counts(_changed(inputs, tep))]:
        yield _first_that_fits(inputs, mixed)
    yield _option(inputs, dep)


def _in_instances(inputs: PreflightInput, ranks: int) -> Iterator[LayoutOption]:
    """Yields the best layout for each number of instances over whose ranks the heads divide, while any fits."""
    sizes = [count * inputs.recipe.pipeline_parallel_size for count in rank_counts(inputs)]
    for size in (size for size in reversed(sizes) if size < ranks and ranks % size == 0):
        if (best := _best(_layouts(inputs.changed({"instances": ranks // size}), size))) is None:
            return
        yield best


def _with_and_without_dcp(inputs: PreflightInput, layout: Changes) -> Iterator[LayoutOption]:
    yield _option(inputs, layout)
    if sizes := parallel_config_of(_changed(inputs, layout).recipe).valid_dcp_sizes[:0:-1]:
        yield _first_that_fits(inputs, [layout | {"decode_context_parallel_size": size} for size in sizes])


def _first_that_fits(inputs: PreflightInput, layouts: list[Changes]) -> LayoutOption:
    """Returns the first of all if none fits."""
    options = (_option(inputs, changes) for changes in layouts)
    first = next(options)
    return next((option for option in chain([first], options) if option.fits), first)


def _lossy_layouts(inputs: PreflightInput, ranks: int) -> Iterator[LayoutOption]:
    warning = {"lossy": "only fp8_weights makes it fit, and that changes the answers a little"}
    for option in _layouts(inputs.changed(FP8_WEIGHTS), ranks):
        if option.fits:
            yield replace(option, layout=f"{option.layout}/FP8", warnings=warning | option.warnings)


def _tep(ranks: int, stages: int = 1) -> Changes:
    return {"tensor_parallel_size": ranks, "pipeline_parallel_size": stages}


def _changed(inputs: PreflightInput, changes: Changes) -> PreflightInput:
    """Makes those of the changes that leave the user's keys alone. A stage's size follows from the GPUs."""
    kept = inputs.recipe.model_fields_set - {"tensor_parallel_size"}
    return inputs.changed({key: value for key, value in changes.items() if key not in kept})


def _name(inputs: PreflightInput) -> str:
    recipe, layout = inputs.recipe, inputs.settings.parallel_config
    experts = f"/EP{layout.ep_size}" if layout.moe_tp_size > 1 else ""
    return layout_name(recipe) + experts + dcp_suffix(recipe.decode_context_parallel_size)


def _option(inputs: PreflightInput, changes: Changes) -> LayoutOption:
    changes = inputs.without_no_ops(changes)
    tried = [_changed(inputs, changes | {"max_batch_size": size}) for size in BATCH_SIZES]
    inputs = next((each for each in tried if not find_problems(each)), tried[0])
    settings, gpu, problems = inputs.settings, inputs.budget.gpu, find_problems(inputs)
    instances = inputs.recipe.instances
    reads = [step_read_bytes(settings, context) for context in (0, settings.max_seq_len)]
    short, long = (round(gpu.bandwidth_tb_s * 1e12 / read, 1) if gpu else None for read in reads)
    return LayoutOption(
        layout=_name(inputs),
        fits=not problems,
        problems=problems,
        warnings={each.code: each.message for each in find_warnings(inputs)},
        nodes=node_count(inputs.recipe),
        weights_bytes=inputs.budget.weights_bytes,
        replicas=instances * settings.parallel_config.dp_size,
        capacity=inputs.budget.capacity,
        step_read_bytes=reads[0],
        bound_tokens_per_s=short,
        bound_tokens_per_s_at_context=long,
        recipe={"model": inputs.recipe.model} | inputs.recipe.model_dump(mode="json", exclude_unset=True),
    )
