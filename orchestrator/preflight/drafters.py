"""Add a recipe's DSpark drafter to its case: the config, the fit to the target, and the tensors."""

from dataclasses import replace
from pathlib import Path

from kimi_launch.orchestrator.hub import models
from kimi_launch.orchestrator.preflight.input import PreflightInput
from kimi_launch.orchestrator.preflight.report import PreflightWarning
from kimi_launch.workers.spec.drafter_config import read_drafter_config, target_mismatches
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.weights.checkpoint import NoWeights, read_headers, verify_drafter_tensors


def drafter_named(case: PreflightInput) -> str | None:
    speculation = case.recipe.speculative_config
    return speculation.speculative_model if speculation and speculation.decoding_type == "DSpark" else None


def with_drafter(case: PreflightInput) -> tuple[PreflightInput, list[PreflightWarning]]:
    if (name := drafter_named(case)) is None:
        return case, []
    try:
        return with_drafter_from(case, models.config_folder(name, "drafter")), []
    except models.Absent:
        absent = f"drafter {name} is not on this machine; assuming the published DSpark's size"
        return replace(case, drafter=read_drafter_config(models.DSPARK_SHAPES)), [
            PreflightWarning("drafter_absent", absent)
        ]
    except LaunchError as error:
        return replace(case, drafter_fault=str(error)), []


def with_drafter_from(case: PreflightInput, folder: Path) -> PreflightInput:
    try:
        drafter = read_drafter_config(folder)
    except LaunchError as error:
        return replace(case, drafter=None, drafter_fault=str(error))
    if mismatches := list(target_mismatches(drafter, case.model)):
        fault = "\n".join([f"drafter {drafter_named(case)} was made for another model", *mismatches])
        return replace(case, drafter=None, drafter_fault=fault)
    return replace(case, drafter=drafter, drafter_fault=None)


def with_drafter_headers(
    case: PreflightInput, cautions: list[PreflightWarning]
) -> tuple[PreflightInput, list[PreflightWarning]]:
    name, drafter = drafter_named(case), case.drafter
    absent = any(caution.code == "drafter_absent" for caution in cautions)
    if not name or not drafter or absent or name.lower() in models.PUBLISHED or case.recipe.load_format == "dummy":
        return case, cautions
    try:
        folder = models.local_folder(name, "drafter")
        headers = read_headers(folder, drafter.num_hidden_layers) if folder else models.hub_headers(name, "drafter")
        verify_drafter_tensors(headers, drafter, name)
    except models.Absent:
        return case, [
            *cautions,
            PreflightWarning("weights_unchecked", f"the hub did not give the headers of {name}'s shards"),
        ]
    except NoWeights as error:
        return case, [*cautions, PreflightWarning("weights_unchecked", str(error))]
    except LaunchError as fault:
        return replace(case, drafter_checkpoint_fault=str(fault)), cautions
    return case, cautions


def fetch_drafter(case: PreflightInput) -> Path | None:
    """Its verified weights, downloaded if need be. None where there is no drafter, or its weights are to be random."""
    name, drafter = drafter_named(case), case.drafter
    if not name or not drafter or case.recipe.load_format == "dummy":
        return None
    folder = models.weights_folder(name, drafter.num_hidden_layers, "drafter")
    verify_drafter_tensors(read_headers(folder, drafter.num_hidden_layers), drafter, name)
    return folder
