"""This module reads the files that a recipe names: the configs and headers of its model and drafter, and its tuning.

Most faults in them are noted in the `PreflightInput` and not raised, so that the rules can offer remedies.
"""

import os
from dataclasses import replace
from pathlib import Path

from kimi_launch.kernels.registry.tuning_file import TuningError, read_tuning
from kimi_launch.orchestrator.hub import drafters, models
from kimi_launch.orchestrator.preflight.input import PreflightInput
from kimi_launch.orchestrator.preflight.report import PreflightWarning
from kimi_launch.orchestrator.recipe import Recipe
from kimi_launch.workers.spec.drafter_config import read_drafter_config, target_mismatches
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.model_config import read_config
from kimi_launch.workers.spec.weights.checkpoint import (
    NoWeights,
    read_headers,
    verify_checkpoint,
    verify_drafter_tensors,
    verify_tensors,
)

MAX_TUNING_BYTES = 16 * 2**20  # far above any that the tuner writes, and far below a shard named by mistake


def read_input(recipe: Recipe) -> tuple[PreflightInput, list[PreflightWarning]]:
    """Reads the model's config, the tuning file and the drafter's config. Raises if the first cannot be used."""
    return _with_drafter(_with_tuning(PreflightInput(recipe, read_config(models.config_folder(recipe.model)))))


def _with_tuning(inputs: PreflightInput) -> PreflightInput:
    for name in dict.fromkeys(filter(None, (side.recipe.kernels.tuning for side in inputs.sides))):
        if (inputs := _with_tuning_from(inputs, name)).tuning_fault:
            return replace(inputs, faulty_tuning=name)
    return inputs


def _with_tuning_from(inputs: PreflightInput, name: str) -> PreflightInput:
    if os.path.exists(name) and not (os.path.isfile(name) and os.path.getsize(name) <= MAX_TUNING_BYTES):
        wanted = "the tuning.json that `python -m benchmarks.gpu tune` writes"
        return replace(
            inputs, tuning_fault=f"{name} is not a file of up to {MAX_TUNING_BYTES >> 20} MiB; name {wanted}"
        )
    try:
        return replace(inputs, tuned_on=read_tuning(Path(name)).card)
    except TuningError as error:
        return replace(inputs, tuning_fault=str(error))


def with_model_headers(
    inputs: PreflightInput, warnings: list[PreflightWarning]
) -> tuple[PreflightInput, list[PreflightWarning]]:
    """Verifies the tensors of the model's checkpoint by their headers, or warns that they could not be read."""
    name, model = inputs.recipe.model, inputs.settings.model
    folder = models.local_folder(name)
    if inputs.recipe.load_format == "dummy" or (folder is None and name.lower() in models.PUBLISHED):
        return inputs, warnings
    try:
        headers = {} if folder else models.hub_headers(name)
    except LaunchError:
        return inputs, [
            *warnings,
            PreflightWarning("weights_unchecked", f"the hub did not give the headers of {name}'s shards"),
        ]
    try:
        if folder:
            verify_checkpoint(folder, model)
        else:
            verify_tensors(headers, model, name)
    except NoWeights as absent:
        return inputs, [*warnings, PreflightWarning("weights_unchecked", str(absent))]
    except LaunchError as fault:
        return replace(inputs, checkpoint_fault=str(fault)), warnings
    return inputs, warnings


def drafter_named(inputs: PreflightInput) -> str | None:
    """With `disaggregation`, the decode side's drafter comes first."""
    names = (drafters.drafter_of(side.recipe, inputs.model) for side in reversed(inputs.sides))
    return next(filter(None, names), None)


def _with_drafter(inputs: PreflightInput) -> tuple[PreflightInput, list[PreflightWarning]]:
    if (name := drafter_named(inputs)) is None:
        return inputs, []
    if fault := drafters.known_fault(name, inputs.model):
        return replace(inputs, drafter_fault=fault), []
    try:
        return with_drafter_from(inputs, models.config_folder(name, "drafter")), []
    except models.Absent:
        absent = f"drafter {name} is not on this machine; assuming the published DSpark's size"
        published = models.config_folder(drafters.default_drafter(inputs.model), "drafter")
        return replace(inputs, drafter=read_drafter_config(published)), [PreflightWarning("drafter_absent", absent)]
    except LaunchError as error:
        return replace(inputs, drafter_fault=str(error)), []


def with_drafter_from(inputs: PreflightInput, folder: Path) -> PreflightInput:
    """Adds the drafter whose config is in `folder`, or the reason why it does not fit the target."""
    try:
        drafter = read_drafter_config(folder)
    except LaunchError as error:
        return replace(inputs, drafter=None, drafter_fault=str(error))
    if mismatches := list(target_mismatches(drafter, inputs.model)):
        fault = "\n".join([f"drafter {drafter_named(inputs)} was made for another model", *mismatches])
        return replace(inputs, drafter=None, drafter_fault=fault)
    return replace(inputs, drafter=drafter, drafter_fault=None)


def with_drafter_headers(
    inputs: PreflightInput, warnings: list[PreflightWarning]
) -> tuple[PreflightInput, list[PreflightWarning]]:
    """Verifies the tensors of the drafter's checkpoint by their headers, or warns that they could not be read."""
    name, drafter = drafter_named(inputs), inputs.drafter
    absent = any(warning.code == "drafter_absent" for warning in warnings)
    if not name or not drafter or absent or name.lower() in models.PUBLISHED or inputs.recipe.load_format == "dummy":
        return inputs, warnings
    try:
        folder = models.local_folder(name, "drafter")
        headers = read_headers(folder, drafter.num_hidden_layers) if folder else models.hub_headers(name, "drafter")
        verify_drafter_tensors(headers, drafter, name)
    except models.Absent:
        return inputs, [
            *warnings,
            PreflightWarning("weights_unchecked", f"the hub did not give the headers of {name}'s shards"),
        ]
    except NoWeights as error:
        return inputs, [*warnings, PreflightWarning("weights_unchecked", str(error))]
    except LaunchError as fault:
        return replace(inputs, drafter_checkpoint_fault=str(fault)), warnings
    return inputs, warnings


def fetch_drafter(inputs: PreflightInput) -> Path | None:
    """Returns the folder of the drafter's verified weights, downloaded if need be, or None if none are needed."""
    name, drafter = drafter_named(inputs), inputs.drafter
    if not name or not drafter or inputs.recipe.load_format == "dummy":
        return None
    folder = models.weights_folder(name, drafter.num_hidden_layers, "drafter")
    verify_drafter_tensors(read_headers(folder, drafter.num_hidden_layers), drafter, name)
    return folder
