"""This module knows the published drafters by their hub ids, since no drafter's config names its model."""

from kimi_launch.orchestrator.recipe import Recipe
from kimi_launch.workers.spec.drafter_config import USE_DSPARK
from kimi_launch.workers.spec.model_config import K3, K31, ModelConfig

DEFAULT_DRAFTERS = {K3: "Inferact/Kimi-K3-DSpark", K31: "Inferact/Kimi-K3.1-Pro-DSpark-preview"}

# K3 and K3.1 have the same shapes, so each one's drafter would load for the other, and only draft badly.
_TARGETS = {name.lower(): target for target, name in DEFAULT_DRAFTERS.items()} | {"inferact/kimi-k3.1-pro-dspark": K31}
_TARGET_NAMES = {K3: "Kimi K3", K31: "Kimi K3.1"}
_OTHER_DESIGNS = {
    "radixark/kimi-k3.1-dflash2-preview": "DFlash2",
    "radixark/kimi-k3-dspark": "DSpark on grouped-query attention",
    "redhatai/kimi-k3-speculator.dspark": "DSpark on grouped-query attention",
    "modal-labs/kimi-k3-dflash": "DFlash",
}


def default_drafter(model: ModelConfig) -> str:
    """Kimi-Linear has no drafter. It gets K3's, which preflight then refuses by its shapes."""
    return DEFAULT_DRAFTERS.get(model.architecture, DEFAULT_DRAFTERS[K3])


def drafter_of(recipe: Recipe, model: ModelConfig) -> str | None:
    """Returns the draft model that the recipe names, or else the model's own. Without DSpark it returns None."""
    speculation = recipe.speculative_config
    if not speculation or speculation.decoding_type != "DSpark":
        return None
    is_named = "speculative_model" in speculation.model_fields_set
    return speculation.speculative_model if is_named else default_drafter(model)


def known_fault(drafter: str, model: ModelConfig) -> str | None:
    """Returns the reason why a published drafter cannot draft for `model`, if its hub id shows one."""
    if design := _OTHER_DESIGNS.get(drafter.lower()):
        return f"drafter {drafter} is a {design}, which is not supported; {USE_DSPARK}"
    target = _TARGETS.get(drafter.lower(), model.architecture)
    if target == model.architecture or not model.is_k3_family:
        return None
    mismatch = f"was made for {_TARGET_NAMES[target]}, and the model is {_TARGET_NAMES[model.architecture]}"
    return f"drafter {drafter} {mismatch}; set speculative_model to {default_drafter(model)}"
