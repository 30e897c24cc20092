"""Preflight hands the launcher a `DeploymentConfig`, which goes on to the controller."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kimi_launch.orchestrator.preflight.budget import Budget
from kimi_launch.orchestrator.recipe.schema import Recipe
from kimi_launch.workers.spec.settings import EngineSettings


@dataclass(frozen=True, kw_only=True)
class DeploymentConfig:
    """This is an accepted recipe with everything that follows from it, once its weights are on disk."""

    recipe: Recipe
    settings: EngineSettings
    model_folder: Path  # holds the config and, where the model has them, the tokenizer's files

    @cached_property
    def budget(self) -> Budget:
        return Budget(self.recipe, self.settings)
