"""This module finds the things worth knowing about a recipe that do not stop it from working."""

from collections.abc import Iterator
from dataclasses import replace

from kimi_launch.orchestrator.config.hardware import size_text
from kimi_launch.orchestrator.config.topology import (
    gpus_per_node,
    node_count,
    nodes_per_instance,
    ranks_per_node,
    world_size,
)
from kimi_launch.orchestrator.preflight.input import PreflightInput
from kimi_launch.orchestrator.preflight.layouts import name_after, pipelines, replica_counts, replicated
from kimi_launch.orchestrator.preflight.report import PreflightWarning, as_flags
from kimi_launch.orchestrator.preflight.rules import find_problems
from kimi_launch.orchestrator.recipe.sides import overridden_keys
from kimi_launch.orchestrator.recipe.tensorrt_llm import IGNORED, foreign_values
from kimi_launch.orchestrator.utils.text import counted
from kimi_launch.workers.spec.memory.sizing import host_state_bytes, wanted_snapshots
from kimi_launch.workers.spec.weights.inventory import distinct_weights

MOST_OVERCOMMITMENT = 10  # times the cache that a full batch may be able to ask for, since few requests are that long
MODEST_BATCH_SIZE = 32


def find_warnings(inputs: PreflightInput) -> Iterator[PreflightWarning]:
    """A warning that holds for only one side of `disaggregation` names that side."""
    by_role = {side.role: list(_of_one_role(side)) for side in inputs.sides}
    common = [each for each in by_role[inputs.sides[0].role] if all(each in found for found in by_role.values())]
    yield from common
    yield from _of_the_whole(inputs)
    for role, found in by_role.items():
        yield from (
            replace(each, message=f"on the {role} side, {each.message}") for each in found if each not in common
        )


def _of_the_whole(inputs: PreflightInput) -> Iterator[PreflightWarning]:
    recipe = inputs.recipe
    nodes, unused = node_count(recipe), gpus_per_node(recipe) - ranks_per_node(recipe)
    if inputs.budget.gpu and nodes > 1 and unused > 0:
        yield PreflightWarning(
            "idle_gpus", f"spread evenly, the ranks take {nodes} nodes and leave {unused * nodes} GPUs idle"
        )
    if keys := overridden_keys(recipe):
        yield PreflightWarning("overridden", f"ignored at the top level, as both sides set them: {', '.join(keys)}")


def _of_one_role(inputs: PreflightInput) -> Iterator[PreflightWarning]:
    recipe, settings, gpu = inputs.recipe, inputs.settings, inputs.budget.gpu
    if settings.max_prompt_tokens < settings.max_seq_len:
        limit = f"max_num_tokens ({settings.max_num_tokens:,})"
        yield PreflightWarning(
            "long_prompts", f"with enable_chunked_prefill off, a prompt longer than {limit} gets a 400"
        )
    slots, wanted = inputs.budget.sizes.snapshots, wanted_snapshots(settings)
    if slots < wanted and inputs.budget.pages >= inputs.budget.needed_pages:
        effect = "prefixes will be dropped early" if slots else "no prefix will be reused"
        yield PreflightWarning(
            "checkpoint_slots", f"there is room for {slots} of {wanted} KDA snapshot slots, so {effect}"
        )
    if _overfills_cache(inputs) and not find_problems(inputs):
        yield PreflightWarning("max_batch_size", _batch_message(inputs))
    if inputs.budget.step_shortfall and not find_problems(inputs):
        short = size_text(inputs.budget.step_shortfall)
        yield PreflightWarning(
            "full_steps", f"were all ranks to take full steps, {short} would be short; lower max_num_tokens"
        )
    snapshot_bytes = host_state_bytes(settings)
    if recipe.kv_cache_config.host_cache_size and not settings.enable_block_reuse:
        yield PreflightWarning("host_cache", "host_cache_size has no effect with enable_block_reuse off")
    elif 0 < settings.host_cache_size <= snapshot_bytes:
        yield PreflightWarning(
            "host_cache", f"host_cache_size cannot hold one KDA snapshot of {size_text(snapshot_bytes)}"
        )
    if settings.max_seq_len > settings.model.max_position_embeddings:
        yield PreflightWarning(
            "max_seq_len",
            f"max_seq_len is past the {settings.model.max_position_embeddings:,} that the model is made for",
        )
    if settings.drafter and (trained := settings.drafter.block_size) and settings.max_draft_len > trained:
        yield PreflightWarning("max_draft_len", f"max_draft_len is past the {trained} that the drafter is made for")
    if settings.dtype == "bfloat16" and (rounded := _rounded_modules(inputs)):
        yield PreflightWarning(
            "rounded_weights", f"held in BF16, which rounds their block-FP8 values: {', '.join(rounded)}"
        )
    if gpu and settings.parallel_config.tp_size > 1 and gpu.nvlink_domain == 1:
        yield PreflightWarning("interconnect", f"a {gpu.name} has no NVLink, so every layer's collectives cross PCIe")
    if _leaves_nvlink_domain(inputs) and not find_problems(inputs):
        yield PreflightWarning("nvlink_domain", _nvlink_domain_message(inputs))
    if (card := inputs.tuned_on) and not (gpu and card.capability == gpu.capability):
        yield PreflightWarning(
            "tuning", f"kernels.tuning was measured on {card}, so {recipe.cluster.gpu} ranks will ignore it"
        )
    if ignored := [".".join(path) for path, _ in foreign_values(recipe) if path in IGNORED]:
        yield PreflightWarning("ignored", f"ignored, as they only tune TensorRT-LLM: {', '.join(ignored)}")


def _overfills_cache(inputs: PreflightInput) -> bool:
    settings, capacity = inputs.settings, inputs.budget.capacity
    most = max(MOST_OVERCOMMITMENT * capacity.kv_tokens / settings.max_seq_len, MODEST_BATCH_SIZE)
    return settings.max_batch_size > most


def _batch_message(inputs: PreflightInput) -> str:
    settings, capacity = inputs.settings, inputs.budget.capacity
    holds = f"the cache holds {counted(capacity.sequences_at_max_len, 'sequence')} of max_seq_len"
    each = capacity.kv_tokens // settings.max_batch_size
    if settings.kv_cache_max_tokens is not None:
        more = ", or raise kv_cache_config.max_tokens"
    else:
        more = ", or raise decode_context_parallel_size" * (settings.parallel_config.num_kv_replicas > 1)
    return (
        f"max_batch_size is {settings.max_batch_size:,}, but {holds}, so a full batch has {each:,} tokens each; "
        f"if yours are longer, lower max_batch_size{more}"
    )


def _rounded_modules(inputs: PreflightInput) -> list[str]:
    sources = (source for weight, _ in distinct_weights(inputs.settings.model) for source in weight.rounded_sources)
    return sorted({source.name.removesuffix(".weight") for source in sources})


def _leaves_nvlink_domain(inputs: PreflightInput) -> bool:
    """Tells whether some all-reduce may cross the network. Placement knows of nodes, but not of racks."""
    gpu, node = inputs.budget.gpu, inputs.budget.ranks_per_node
    if gpu is None or gpu.nvlink_domain == 1 or nodes_per_instance(inputs.recipe) <= gpu.nvlink_domain // gpu.per_node:
        return False
    return node % inputs.settings.parallel_config.attn_tp_size > 0


def _nvlink_domain_message(inputs: PreflightInput) -> str:
    gpu, parallel_config = inputs.budget.gpu, inputs.settings.parallel_config
    assert gpu is not None
    verb = "may leave" if gpu.nvlink_domain > gpu.per_node else "leave"
    finding = f"every layer's all-reduces {verb} an NVLink domain of {gpu.nvlink_domain} GPUs"
    staged = list(pipelines(inputs, world_size(inputs.recipe)))
    mixed = [replicated(inputs, count) for count in sorted(replica_counts(inputs))]
    for layout in ({"cluster.nodes": None}, *(staged + mixed if parallel_config.dp_size == 1 else mixed + staged)):
        changes = inputs.without_no_ops(layout)
        other = inputs.changed(changes)
        if not _leaves_nvlink_domain(other) and not find_problems(other):
            nodes = counted(node_count(other.whole or other.recipe), "node")
            flags = as_flags(inputs.as_written(changes))
            return f"{finding}; {name_after(inputs, changes)} on {nodes} keeps them inside:\n  {flags}"
    return finding
