"""From a recipe to its report, and on to a blueprint."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from kimi_launch.kernels.registry.support import NoKernelError
from kimi_launch.orchestrator.config.resolve import gpu_name, layout_of, node_count
from kimi_launch.orchestrator.hub import models
from kimi_launch.orchestrator.preflight import drafters
from kimi_launch.orchestrator.preflight.deployment_config import DeploymentConfig
from kimi_launch.orchestrator.preflight.input import PreflightInput
from kimi_launch.orchestrator.preflight.remedies import with_remedies
from kimi_launch.orchestrator.preflight.report import Attention, PreflightWarning, Problem, Report
from kimi_launch.orchestrator.preflight.rules import find_problems
from kimi_launch.orchestrator.preflight.terminal import refusal
from kimi_launch.orchestrator.preflight.tuning import with_tuning
from kimi_launch.orchestrator.preflight.warnings import find_cautions
from kimi_launch.orchestrator.recipe import Recipe, RecipeSource, given, read_recipe
from kimi_launch.workers.spec.config_file import UnsupportedConfig
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.model_config import read_config
from kimi_launch.workers.spec.weights.checkpoint import NoWeights, verify_checkpoint, verify_tensors


def check(
    recipe: RecipeSource,
    overrides: Sequence[str] = (),
    *,
    model: str | os.PathLike[str] | None = None,
    gpu: str | None = None,
) -> Report:
    """Whether `recipe` can work. `overrides` are texts as for `--set`. Raises only `RecipeError`.

    Of a checkpoint it reads the config and the headers; of the published models and drafter, nothing.
    """
    recipe = read_recipe(recipe, overrides, values=given({"model": model, "cluster.gpu": gpu}))
    bare = _bare_report(recipe)
    try:
        case, cautions = open_case(recipe)
    except LaunchError as error:
        code = "unsupported" if isinstance(error, UnsupportedConfig) else "model"
        return replace(bare, problems=(Problem(code, str(error)),))
    return report_on(*drafters.with_drafter_headers(*_with_headers(case, cautions)))


def admit(recipe: Recipe) -> tuple[PreflightInput, Report]:
    """What a launch will run. Raises if the recipe is refused; `prepare` looks at the weights."""
    gpu_name(recipe)
    case, cautions = open_case(recipe)
    return case, _accepted(report_on(case, cautions))


def prepare(case: PreflightInput) -> DeploymentConfig:
    """Download the model and the drafter if need be, and verify every tensor that the ranks will load."""
    recipe, dummy = case.recipe, case.recipe.load_format == "dummy"
    # The drafter is first, so that its faults show before the target's far longer download.
    case = _with_real_drafter(case)
    drafter_checkpoint = drafters.fetch_drafter(case)
    layers = len(case.settings.model.layer_types)
    folder = models.dummy_folder(recipe.model) if dummy else models.weights_folder(recipe.model, layers)
    if (found := read_config(folder)) != case.model:  # a published model's own config outranks our copy
        case = _with_real_drafter(replace(case, model=found))
        _accepted(report_on(case, []))
    settings = replace(case.settings, checkpoint=None if dummy else folder, drafter_checkpoint=drafter_checkpoint)
    if not dummy:
        verify_checkpoint(folder, settings.model)
    return DeploymentConfig(recipe=recipe, settings=settings, model_folder=folder)


def open_case(recipe: Recipe) -> tuple[PreflightInput, list[PreflightWarning]]:
    return drafters.with_drafter(with_tuning(PreflightInput(recipe, read_config(models.config_folder(recipe.model)))))


def _with_real_drafter(case: PreflightInput) -> PreflightInput:
    """With its own config in place of our copy or an assumed one. Raises if it is absent or refused."""
    if (name := drafters.drafter_named(case)) is None:
        return case
    locate = models.dummy_folder if case.recipe.load_format == "dummy" else models.small_files_folder
    found = drafters.with_drafter_from(case, locate(name, "drafter"))
    if found != case:
        _accepted(report_on(found, []))
    return found


def report_on(case: PreflightInput, cautions: list[PreflightWarning]) -> Report:
    settings, budget = case.settings, case.budget
    problems, fix = with_remedies(case, find_problems(case))
    kernel = None
    with suppress(NoKernelError):
        kernel = settings.choose_mla_decode()
    heads = settings.parallel_config.decode_heads(settings.model.mla.num_attention_heads)
    return replace(
        _bare_report(case.recipe),
        ok=not problems,
        memory=budget.memory,
        host_memory=budget.host_memory,
        capacity=budget.capacity,
        attention=Attention(heads=heads, mla_decode=kernel),
        problems=problems,
        warnings=(*cautions, *find_cautions(case)),
        fix=fix,
    )


def _bare_report(recipe: Recipe) -> Report:
    gpu, layout = gpu_name(recipe), layout_of(recipe)
    return Report(
        ok=False, model=recipe.model, layout=layout.name, ranks=layout.world_size, nodes=node_count(recipe), gpu=gpu
    )


def _with_headers(
    case: PreflightInput, cautions: list[PreflightWarning]
) -> tuple[PreflightInput, list[PreflightWarning]]:
    name, model = case.recipe.model, case.settings.model
    folder = models.local_folder(name)
    if case.recipe.load_format == "dummy" or (folder is None and name.lower() in models.PUBLISHED):
        return case, cautions
    try:
        headers = {} if folder else models.hub_headers(name)
    except LaunchError:
        return case, [
            *cautions,
            PreflightWarning("weights_unchecked", f"the hub did not give the headers of {name}'s shards"),
        ]
    try:
        if folder:
            verify_checkpoint(folder, model)
        else:
            verify_tensors(headers, model, name)
    except NoWeights as absent:
        return case, [*cautions, PreflightWarning("weights_unchecked", str(absent))]
    except LaunchError as fault:
        return replace(case, checkpoint_fault=str(fault)), cautions
    return case, cautions


def _accepted(report: Report) -> Report:
    if not report.ok:
        raise LaunchError("\n".join(refusal(report)))
    return report
