"""A verdict depends only on its `PreflightInput`, so that a remedy can be tried without reading any file again."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from kimi_launch.kernels.registry.tuning_file import Card
from kimi_launch.orchestrator.config.resolve import engine_settings
from kimi_launch.orchestrator.preflight.budget import Budget
from kimi_launch.orchestrator.preflight.report import Changes
from kimi_launch.orchestrator.recipe import Recipe, read_recipe
from kimi_launch.workers.spec.drafter_config import DrafterConfig
from kimi_launch.workers.spec.memory.sizing import wanted_snapshots
from kimi_launch.workers.spec.model_config import ModelConfig
from kimi_launch.workers.spec.settings import EngineSettings


@dataclass(frozen=True)
class PreflightInput:
    """This is a recipe together with its models' shapes, and the faults found in the files that it names."""

    recipe: Recipe
    model: ModelConfig
    drafter: DrafterConfig | None = None
    drafter_fault: str | None = None
    checkpoint_fault: str | None = None
    drafter_checkpoint_fault: str | None = None
    tuned_on: Card | None = None
    tuning_fault: str | None = None

    @property
    def settings(self) -> EngineSettings:
        return self.budget.settings

    @cached_property
    def budget(self) -> Budget:
        """Where the recipe leaves it open, the experts take a whole step unless the smallest cache needs that room."""
        settings = engine_settings(self.recipe, self.model, self.drafter)
        budget, piece = Budget(self.recipe, settings), self.recipe.moe_config.max_num_tokens
        if not budget.gpu or settings.max_expert_tokens <= piece:
            return budget
        if budget.pages >= budget.needed_pages and budget.sizes.snapshots >= wanted_snapshots(settings):
            return budget
        in_pieces = Budget(self.recipe, replace(settings, moe_max_num_tokens=piece))
        return budget if budget.pages >= budget.needed_pages and in_pieces.sizes == budget.sizes else in_pieces

    def changed(self, changes: Changes) -> "PreflightInput":
        """Applies `changes` through the same reader as `--set`, so that a remedy is checked as it will be used."""
        return replace(self, recipe=read_recipe(self.recipe, values=changes))

    def without_no_ops(self, changes: Changes) -> Changes:
        """Returns those of `changes` that differ from what the recipe has."""
        return {key: value for key, value in changes.items() if self._value(key) != value}

    def _value(self, key: str) -> Any:
        if key == "moe_config.max_num_tokens":  # its default is only the least that is derived
            return self.settings.max_expert_tokens
        value: Any = self.recipe
        for name in key.split("."):
            value = getattr(value, name, None)
        return value
