"""A verdict depends only on its `PreflightInput`, so that a remedy can be tried without reading any file again."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from kimi_launch.kernels.registry.tuning_file import Card
from kimi_launch.orchestrator.config.resolve import as_side, engine_settings
from kimi_launch.orchestrator.config.topology import placed_sides, ranks_per_node, total_ranks
from kimi_launch.orchestrator.preflight.budget import Budget, fullest_node
from kimi_launch.orchestrator.preflight.report import Changes, HostMemory
from kimi_launch.orchestrator.recipe import Recipe, read_recipe
from kimi_launch.orchestrator.recipe.sides import SIDES, is_shared, overlay_of
from kimi_launch.workers.spec.drafter_config import DrafterConfig
from kimi_launch.workers.spec.memory.sizing import wanted_snapshots
from kimi_launch.workers.spec.model_config import ModelConfig
from kimi_launch.workers.spec.settings import EngineSettings, Role

# A remedy that changes one of these changes it on both sides, which could not exchange a cache otherwise.
_KEYS_FOR_BOTH_SIDES = ("dtype", "kv_cache_config.dtype", "max_seq_len", "speculative_config")


@dataclass(frozen=True)
class PreflightInput:
    """This is a recipe together with its models' shapes, and the faults found in the files that it names.

    With `disaggregation` it has two `sides`, and its own settings and budget are the decode side's.
    """

    recipe: Recipe
    model: ModelConfig
    drafter: DrafterConfig | None = None
    drafter_fault: str | None = None
    checkpoint_fault: str | None = None
    drafter_checkpoint_fault: str | None = None
    tuned_on: Card | None = None
    tuning_fault: str | None = None
    faulty_tuning: str | None = None  # the file with that fault
    # These are set in a side, whose `recipe` is its own.
    role: Role = "both"
    whole: Recipe | None = None

    @cached_property
    def sides(self) -> list["PreflightInput"]:
        """Returns the input of each role, in the order of their instances."""
        if self.recipe.disaggregation is None:
            return [self]
        sides = placed_sides(self.recipe).items()
        return [replace(self, recipe=recipe, role=role, whole=self.recipe) for role, recipe in sides]

    @property
    def settings(self) -> EngineSettings:
        return self.budget.settings

    @cached_property
    def budget(self) -> Budget:
        """Where the recipe leaves it open, the experts take a whole step unless the smallest cache needs that room."""
        if self.recipe.disaggregation:
            return self.sides[-1].budget
        settings = engine_settings(self.recipe, self.model, self.drafter)
        settings = as_side(settings, self.role, self.whole) if self.whole else settings
        budget, piece = Budget(self.recipe, settings), self.recipe.moe_config.max_num_tokens
        if not budget.gpu or settings.max_expert_tokens <= piece:
            return budget
        if budget.pages >= budget.needed_pages and budget.sizes.snapshots >= wanted_snapshots(settings):
            return budget
        in_pieces = Budget(self.recipe, replace(settings, moe_max_num_tokens=piece))
        return budget if budget.pages >= budget.needed_pages and in_pieces.sizes == budget.sizes else in_pieces

    @property
    def host_memory(self) -> HostMemory:
        share_a_node = total_ranks(self.sides[0].recipe) % ranks_per_node(self.recipe) > 0
        return fullest_node([side.budget for side in self.sides], share_a_node=share_a_node)

    def changed(self, changes: Changes) -> "PreflightInput":
        """Applies `changes` through the same reader as `--set`, so that a remedy is checked as it will be used."""
        if self.whole is None:
            return replace(self, recipe=read_recipe(self.recipe, values=changes))
        whole = read_recipe(self.whole, values=self.as_written(changes))
        return replace(self, recipe=placed_sides(whole)[self.role], whole=whole)

    def as_written(self, changes: Changes) -> Changes:
        """Returns a side's changes with the keys that they have in the whole recipe."""
        written: Changes = {}
        for key, value in changes.items():
            if self.whole is None or is_shared(key):
                written[key] = value
            else:
                roles = SIDES if key in _KEYS_FOR_BOTH_SIDES else (self.role,)
                written |= {f"disaggregation.{role}.{key}": value for role in roles}
        return self.hoisted(written)

    def hoisted(self, changes: Changes) -> Changes:
        """Writes a change that is made to both sides as one to the top level, if neither side would override that."""
        whole, hoisted = self.whole or self.recipe, dict[str, Any]()
        for key, value in changes.items():
            inner = key.split(".", 2)[-1]
            on_both = all((f"disaggregation.{role}.{inner}", value) in changes.items() for role in SIDES)
            inherited = on_both and not any(inner.partition(".")[0] in overlay_of(whole, role) for role in SIDES)
            hoisted[inner if inherited else key] = value
        return hoisted

    def without_no_ops(self, changes: Changes) -> Changes:
        """Returns those of `changes` that differ from what the recipe has. Any that names its side is kept."""
        return {
            key: value
            for key, value in changes.items()
            if key.startswith("disaggregation.") or self._value(key) != value
        }

    def _value(self, key: str) -> Any:
        if key == "moe_config.max_num_tokens":  # its default is only the least that is derived
            return self.settings.max_expert_tokens
        value: Any = self.whole if self.whole and is_shared(key) else self.recipe
        for name in key.split("."):
            value = getattr(value, name, None)
        return value
