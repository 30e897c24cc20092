"""These functions turn a recipe's layout into another, with every key that depends on it. None checks the result."""

import math
from collections.abc import Iterator

from kimi_launch.orchestrator.config.topology import gpus_per_node, world_size
from kimi_launch.orchestrator.preflight.input import PreflightInput
from kimi_launch.orchestrator.preflight.report import Changes
from kimi_launch.workers.spec.parallel_config import ParallelConfig

MOST_RANKS = 128  # no other layout has more
SMALLEST_PUBLISHED_REPLICA = 4  # ranks; the DP x TP layouts that K3 is served in have at least so many


def rank_counts(inputs: PreflightInput, *, enable_attention_dp: bool = False) -> list[int]:
    """Returns the numbers of ranks in a stage over which the heads and whole experts divide."""
    common = math.gcd(inputs.model.moe.num_experts, 0 if enable_attention_dp else _common_heads(inputs))
    return [count for count in range(1, min(common, MOST_RANKS) + 1) if common % count == 0]


def replicated(inputs: PreflightInput, replicas: int, ranks: int | None = None) -> Changes:
    """Returns the changes for so many replicas, in a stage of `ranks` or of the recipe's size."""
    ranks = ranks or inputs.recipe.tensor_parallel_size
    return {
        "enable_attention_dp": replicas > 1,
        "attention_dp_size": replicas if 1 < replicas < ranks else None,
        "decode_context_parallel_size": math.gcd(ranks // replicas, inputs.recipe.decode_context_parallel_size),
    }


def staged(inputs: PreflightInput, stages: int, ranks: int | None = None) -> Changes:
    """Returns the changes for so many stages, each of `ranks` or of the recipe's size."""
    recipe = inputs.recipe
    same_total = stages * (ranks or recipe.tensor_parallel_size) == world_size(recipe)
    return {
        "pipeline_parallel_size": stages,
        "pp_partition": recipe.pp_partition if stages == recipe.pipeline_parallel_size else None,
        "cluster.nodes": (inputs.whole or recipe).cluster.nodes if same_total else None,
    }


def resized(inputs: PreflightInput, ranks: int, *, stages: int | None = None, replicas: int = 1) -> Changes:
    """Returns the changes for stages of another size, including the keys that were written for the old size."""
    recipe = inputs.recipe
    sizes = {
        "tensor_parallel_size": ranks,
        "moe_expert_parallel_size": recipe.moe_expert_parallel_size and ranks,
        "moe_tensor_parallel_size": None,
    }
    return sizes | staged(inputs, stages or recipe.pipeline_parallel_size, ranks) | replicated(inputs, replicas, ranks)


def pipelines(inputs: PreflightInput, ranks: int) -> Iterator[Changes]:
    """Yields the ways to cut `ranks` into TEP stages that each fit an NVLink domain, with the fewest stages first."""
    gpu, node = inputs.budget.gpu, gpus_per_node(inputs.recipe)
    domain = gpu.nvlink_domain if gpu and gpu.nvlink_domain > gpu.per_node else node
    for size in reversed(rank_counts(inputs)):
        stages = ranks // size
        if size <= domain and ranks % size == 0 and 1 < stages <= len(inputs.settings.model.layer_types):
            yield resized(inputs, size, stages=stages)


def replica_counts(inputs: PreflightInput) -> list[int]:
    """Returns the values of `attention_dp_size` between TEP and DEP over whose ranks the heads divide.

    More replicas come first, but those that are smaller than any published one come last.
    """
    ranks = inputs.recipe.tensor_parallel_size
    sizes = [size for size in range(2, ranks) if math.gcd(ranks, _common_heads(inputs)) % size == 0]
    return [ranks // size for size in sorted(sizes, key=lambda size: size < SMALLEST_PUBLISHED_REPLICA)]


def name_after(inputs: PreflightInput, changes: Changes) -> str:
    """Returns the name of the layout that these changes make."""
    values = dict(inputs.recipe) | changes
    ranks = values["tensor_parallel_size"]
    replicas = (values["attention_dp_size"] or ranks) if values["enable_attention_dp"] else 1
    return ParallelConfig(ranks, ranks, dp_size=replicas, pp_size=values["pipeline_parallel_size"]).name


def _common_heads(inputs: PreflightInput) -> int:
    model, drafter = inputs.settings.model, inputs.settings.drafter
    return math.gcd(
        model.kda.num_heads, model.mla.num_attention_heads, drafter.mla.num_attention_heads if drafter else 0
    )
