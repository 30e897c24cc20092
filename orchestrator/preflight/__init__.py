"""Decide whether a recipe can work, with no GPU, no weights, no torch and no Ray."""

from kimi_launch.orchestrator.blueprint import Blueprint
from kimi_launch.orchestrator.preflight import models, rules
from kimi_launch.orchestrator.preflight.report import Report
from kimi_launch.orchestrator.preflight.resolve import engine_settings, gpu_name, node_count
from kimi_launch.orchestrator.recipe import Recipe
from kimi_launch.workers.spec.checkpoint import verify_checkpoint
from kimi_launch.workers.spec.config import read_config
from kimi_launch.workers.spec.inventory import rank_weights_bytes

__all__ = ["Report", "check", "prepare"]


def check(recipe: Recipe) -> Report:
    gpu = gpu_name(recipe)
    settings = engine_settings(recipe, read_config(models.config_folder(recipe.model)))
    return Report(
        layout=settings.layout.name,
        ranks=settings.layout.ranks,
        nodes=node_count(recipe),
        gpu=gpu,
        problems=tuple(rules.problems(recipe, settings)),
        warnings=tuple(rules.warnings(recipe, settings)),
    )


def prepare(recipe: Recipe) -> Blueprint:
    """Check the recipe, download its model if need be, and verify every tensor that the ranks will load."""
    check(recipe).raise_if_refused()
    dummy = recipe.load_format == "dummy"
    if dummy:
        folder = models.dummy_folder(recipe.model)
    else:
        layers = read_config(models.config_folder(recipe.model)).first_layers(recipe.max_layers).layers
        folder = models.weights_folder(recipe.model, len(layers))
    settings = engine_settings(recipe, read_config(folder), None if dummy else folder)
    if not dummy:
        verify_checkpoint(folder, settings.model)
    return Blueprint(
        recipe=recipe,
        settings=settings,
        model_folder=folder,
        nodes=node_count(recipe),
        weights_bytes=rank_weights_bytes(settings.model, settings.layout, settings.dtype),
    )
