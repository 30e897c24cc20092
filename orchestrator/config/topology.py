"""This module counts a recipe's ranks, and spreads them over nodes.

The instances lie one after another, the prefill side's first, and every node has the same number of ranks.
"""

import math
from collections.abc import Iterator
from itertools import accumulate

from kimi_launch.orchestrator.config.hardware import GPUS
from kimi_launch.orchestrator.recipe import Recipe, RecipeError
from kimi_launch.orchestrator.recipe.sides import sides_of
from kimi_launch.workers.spec.settings import Role


def gpu_name(recipe: Recipe) -> str:
    if recipe.cluster.gpu is None:
        raise RecipeError(f"the recipe names no GPU; set cluster.gpu or pass --gpu, to one of: {', '.join(GPUS)}, cpu")
    return recipe.cluster.gpu


def world_size(recipe: Recipe) -> int:
    """Returns the ranks of one instance."""
    return recipe.pipeline_parallel_size * recipe.tensor_parallel_size


def instance_sizes(recipe: Recipe) -> list[int]:
    """Returns the ranks of each instance."""
    return [world_size(side) for side in sides_of(recipe).values() for _ in range(side.instances)]


def stage_sizes(recipe: Recipe) -> list[int]:
    """Returns the ranks of each stage of each instance."""
    sides = sides_of(recipe).values()
    return [side.tensor_parallel_size for side in sides for _ in range(side.instances * side.pipeline_parallel_size)]


def total_ranks(recipe: Recipe) -> int:
    return sum(side.instances * world_size(side) for side in sides_of(recipe).values())


def gpus_per_node(recipe: Recipe) -> int:
    """Returns as many as the recipe says, or as that GPU's usual node has. A CPU node takes any number of ranks."""
    usual = GPUS[name].per_node if (name := gpu_name(recipe)) in GPUS else total_ranks(recipe)
    return recipe.cluster.gpus_per_node or usual


def node_count(recipe: Recipe) -> int:
    """Returns as many as the recipe says, or the fewest that share the ranks evenly and split no stage or instance."""
    if recipe.cluster.nodes:
        return recipe.cluster.nodes
    ranks = total_ranks(recipe)
    even = (size for size in range(min(gpus_per_node(recipe), ranks), 0, -1) if ranks % size == 0)
    return ranks // next(size for size in even if not (split_stage(recipe, size) or splits_an_instance(recipe, size)))


def split_stage(recipe: Recipe, node_ranks: int) -> int | None:
    """Returns the size of a stage that nodes of so many ranks would cut unevenly, although it fits one node."""
    return next(
        (size for size in _cut_unevenly(stage_sizes(recipe), node_ranks) if size <= gpus_per_node(recipe)), None
    )


def splits_an_instance(recipe: Recipe, node_ranks: int) -> bool:
    """Tells whether, on nodes of so many ranks, some instance would have neither whole nodes nor a part of one."""
    return any(_cut_unevenly(instance_sizes(recipe), node_ranks))


def _cut_unevenly(sizes: list[int], node_ranks: int) -> Iterator[int]:
    """Yields those of the groups, laid one after another, that have neither whole nodes nor a part of one."""
    for first, size in zip(accumulate(sizes, initial=0), sizes, strict=False):
        if (place := first % node_ranks) + size > node_ranks and (place or size % node_ranks):
            yield size


def ranks_per_node(recipe: Recipe) -> int:
    """Returns the ranks on the fullest node. Preflight refuses ranks that the nodes do not share evenly."""
    return math.ceil(total_ranks(recipe) / node_count(recipe))


def nodes_per_instance(recipe: Recipe) -> int:
    """Returns the nodes of the largest instance."""
    return math.ceil(max(instance_sizes(recipe)) / ranks_per_node(recipe))


def placed_sides(recipe: Recipe) -> dict[Role, Recipe]:
    """Returns each role's recipe, with the number of nodes that its instances are on."""
    if recipe.disaggregation is None:
        return {"both": recipe}
    node_ranks = ranks_per_node(recipe)

    def placed(side: Recipe) -> Recipe:
        cluster = side.cluster.model_copy(update={"nodes": math.ceil(total_ranks(side) / node_ranks)})
        return side.model_copy(update={"cluster": cluster})

    return {role: placed(side) for role, side in sides_of(recipe).items()}
