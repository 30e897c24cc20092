"""With `disaggregation`, each side's keys are laid over the recipe's own, which gives that side a recipe to itself."""

from collections.abc import Iterator, Mapping
from typing import Any

from kimi_launch.orchestrator.recipe.schema import Recipe
from kimi_launch.workers.spec.settings import Role

SIDES: tuple[Role, ...] = ("prefill", "decode")
# These belong to the whole deployment. Preflight refuses them in a side.
SHARED_KEYS = frozenset(
    {"model", "load_format", "max_layers", "cluster", "disaggregation", "kv_events", "server", "supervision", "slurm"}
)


def is_shared(key: str) -> bool:
    """Tells whether a dotted key belongs to the whole deployment. The ranks of a node share its kernel cache."""
    return key.partition(".")[0] in SHARED_KEYS or key == "kernels.cache_dir"


def overlay_of(recipe: Recipe, role: Role) -> dict[str, Any]:
    overlay: dict[str, Any] = getattr(recipe.disaggregation, role)
    return overlay


def side_values(recipe: Recipe, role: Role) -> dict[str, Any]:
    """Returns the keys of one side's recipe, which have not been validated together."""
    own = {key: value for key, value in overlay_of(recipe, role).items() if key not in SHARED_KEYS}
    return _overlaid(recipe.model_dump(exclude_unset=True, exclude={"disaggregation"}), own)


def sides_of(recipe: Recipe) -> dict[Role, Recipe]:
    """Returns each role's recipe, in the order of their instances. `cluster.nodes` in it is still the whole's."""
    if recipe.disaggregation is None:
        return {"both": recipe}
    return {role: Recipe.model_validate(side_values(recipe, role)) for role in SIDES}


def misplaced_keys(recipe: Recipe) -> Iterator[str]:
    """Yields the dotted name of each shared key that a side has."""
    for role in SIDES if recipe.disaggregation else ():
        overlay = overlay_of(recipe, role)
        kernels = {f"kernels.{name}": value for name, value in (overlay.get("kernels") or {}).items()}
        for key, value in (overlay | kernels).items():
            if is_shared(key) and value is not None:
                yield f"disaggregation.{role}.{key}"


def overridden_keys(recipe: Recipe) -> list[str]:
    """Returns the top-level values that have no effect, since both sides have their own."""
    if recipe.disaggregation is None:
        return []
    prefill, decode = (overlay_of(recipe, role) for role in SIDES)
    values = recipe.model_dump(exclude_defaults=True).items()
    return [key for key, value in values if key in prefill and key in decode and not isinstance(value, dict)]


def _overlaid(base: Mapping[str, Any], overlay: Mapping[str, Any]) -> dict[str, Any]:
    """Sections are joined key by key. A null gives a key its default again."""
    joined = dict(base)
    for key, value in overlay.items():
        both_sections = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        joined[key] = _overlaid(base[key], value) if both_sections else value
    return joined
