"""Preflight hands the launcher a `DeploymentConfig`, which goes on to the controller."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kimi_launch.orchestrator.config.topology import placed_sides
from kimi_launch.orchestrator.preflight.budget import Budget
from kimi_launch.orchestrator.recipe.schema import Recipe
from kimi_launch.workers.spec.settings import EngineSettings


@dataclass(frozen=True, kw_only=True)
class InstanceConfig:
    """This is one instance of a deployment. Ranks and replicas are numbered through all instances."""

    index: int
    first_rank: int
    first_replica: int
    recipe: Recipe  # of its role
    budget: Budget

    @property
    def settings(self) -> EngineSettings:
        return self.budget.settings

    @property
    def ranks(self) -> range:
        return range(self.first_rank, self.first_rank + self.settings.parallel_config.world_size)

    @property
    def replicas(self) -> range:
        return range(self.first_replica, self.first_replica + self.settings.parallel_config.dp_size)


def instance_configs(recipe: Recipe, budgets: Sequence[Budget]) -> list[InstanceConfig]:
    """Returns all instances of a recipe, given the budget of each of its roles."""
    instances: list[InstanceConfig] = []
    for side, budget in zip(placed_sides(recipe).values(), budgets, strict=True):
        for _ in range(side.instances):
            rank, replica = (instances[-1].ranks.stop, instances[-1].replicas.stop) if instances else (0, 0)
            instances.append(
                InstanceConfig(index=len(instances), first_rank=rank, first_replica=replica, recipe=side, budget=budget)
            )
    return instances


@dataclass(frozen=True, kw_only=True)
class DeploymentConfig:
    """This is an accepted recipe with everything that follows from it, once its weights are on disk."""

    recipe: Recipe
    settings: EngineSettings  # of the instances that decode
    prefill_settings: EngineSettings | None = None  # of the others, with `disaggregation`
    model_folder: Path  # holds the config and, where the model has them, the tokenizer's files

    @cached_property
    def instances(self) -> list[InstanceConfig]:
        roles = zip(
            placed_sides(self.recipe).values(), filter(None, (self.prefill_settings, self.settings)), strict=True
        )
        return instance_configs(self.recipe, [Budget(side, settings) for side, settings in roles])

    @property
    def budget(self) -> Budget:
        return self.instances[-1].budget
