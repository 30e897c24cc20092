"""This module takes a recipe to its report and, for a launch, on to a `DeploymentConfig`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from kimi_launch.kernels.registry.support import NoKernelError
from kimi_launch.orchestrator.config.resolve import layout_name
from kimi_launch.orchestrator.config.topology import gpu_name, instance_sizes, node_count, total_ranks
from kimi_launch.orchestrator.hub import models
from kimi_launch.orchestrator.preflight import reading
from kimi_launch.orchestrator.preflight.deployment_config import DeploymentConfig
from kimi_launch.orchestrator.preflight.input import PreflightInput
from kimi_launch.orchestrator.preflight.remedies import with_remedies
from kimi_launch.orchestrator.preflight.report import (
    Attention,
    PreflightWarning,
    Problem,
    Report,
    SideReport,
    StageReport,
)
from kimi_launch.orchestrator.preflight.rules import find_problems
from kimi_launch.orchestrator.preflight.terminal import refusal
from kimi_launch.orchestrator.preflight.warnings import find_warnings
from kimi_launch.orchestrator.recipe import Recipe, RecipeSource, given, read_recipe
from kimi_launch.orchestrator.recipe.sides import sides_of
from kimi_launch.workers.spec.config_file import UnsupportedConfig
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.kernel_candidates import runs_numba
from kimi_launch.workers.spec.model_config import read_config
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.weights.checkpoint import verify_checkpoint


def check(
    recipe: RecipeSource,
    overrides: Sequence[str] = (),
    *,
    model: str | os.PathLike[str] | None = None,
    gpu: str | None = None,
) -> Report:
    """Reports whether `recipe` can work. `overrides` are texts as for `--set`. Raises only `RecipeError`.

    Of a checkpoint it reads the config and the headers; of the published models and drafter, nothing.
    """
    recipe = read_recipe(recipe, overrides, values=given({"model": model, "cluster.gpu": gpu}))
    bare = _bare_report(recipe)
    try:
        inputs, warnings = reading.read_input(recipe)
    except LaunchError as error:
        code = "unsupported" if isinstance(error, UnsupportedConfig) else "model"
        return replace(bare, problems=(Problem(code, str(error)),))
    return report_on(*reading.with_drafter_headers(*reading.with_model_headers(inputs, warnings)))


def require_feasible(recipe: Recipe) -> tuple[PreflightInput, Report]:
    """Checks a recipe for a launch, and raises if it is refused. The weights are left for `prepare` to look at."""
    gpu_name(recipe)
    inputs, warnings = reading.read_input(recipe)
    return inputs, _accepted(report_on(inputs, warnings))


def prepare(inputs: PreflightInput) -> DeploymentConfig:
    """Downloads the model and the drafter if need be, and verifies every tensor that the ranks will load."""
    recipe, dummy = inputs.recipe, inputs.recipe.load_format == "dummy"
    # The drafter is first, so that its faults show before the target's far longer download.
    inputs = _with_real_drafter(inputs)
    drafter_checkpoint = reading.fetch_drafter(inputs)
    layers = len(inputs.settings.model.layer_types)
    folder = models.dummy_folder(recipe.model) if dummy else models.weights_folder(recipe.model, layers)
    if (found := read_config(folder)) != inputs.model:  # a published model's own config outranks our copy
        inputs = _with_real_drafter(replace(inputs, model=found))
        _accepted(report_on(inputs, []))

    def on_disk(settings: EngineSettings) -> EngineSettings:
        drafter_folder = drafter_checkpoint if settings.drafter else None
        return replace(settings, checkpoint=None if dummy else folder, drafter_checkpoint=drafter_folder)

    settings = on_disk(inputs.settings)
    if not dummy:
        verify_checkpoint(folder, settings.model)
    prefill = on_disk(inputs.sides[0].settings) if recipe.disaggregation else None
    return DeploymentConfig(recipe=recipe, settings=settings, prefill_settings=prefill, model_folder=folder)


def _with_real_drafter(inputs: PreflightInput) -> PreflightInput:
    """Puts the drafter's own config in place of our copy or an assumed one. Raises if it is absent or refused."""
    if (name := reading.drafter_named(inputs)) is None:
        return inputs
    locate = models.dummy_folder if inputs.recipe.load_format == "dummy" else models.small_files_folder
    found = reading.with_drafter_from(inputs, locate(name, "drafter"))
    if found != inputs:
        _accepted(report_on(found, []))
    return found


def report_on(inputs: PreflightInput, warnings: list[PreflightWarning]) -> Report:
    settings, budget = inputs.settings, inputs.budget
    problems, fix = with_remedies(inputs, find_problems(inputs))
    fullest = max(inputs.sides, key=lambda side: side.budget.memory.steady_bytes)
    kernel = None
    with suppress(NoKernelError):
        kernel = settings.choose_mla_decode()
    if runs_numba(settings, "mla_decode") and not settings.fp8_cache:
        kernel = "numba"
    dsa = settings.model.dsa
    heads = settings.parallel_config.decode_heads(settings.model.mla.num_attention_heads)
    return replace(
        _bare_report(inputs.recipe),
        ok=not problems,
        memory=fullest.budget.memory if _replicas_divide(inputs.recipe) else None,
        fullest_stage=fullest.budget.fullest_stage,
        stages=tuple(_stage_reports(fullest)),
        sides=tuple(map(_side_report, inputs.sides)) if inputs.recipe.disaggregation else (),
        host_memory=inputs.host_memory,
        capacity=budget.capacity,
        attention=Attention(heads=heads, mla_decode=kernel, index_topk=dsa.index_topk if dsa else None),
        problems=problems,
        warnings=(*warnings, *find_warnings(inputs)),
        fix=fix,
    )


def _side_report(side: PreflightInput) -> SideReport:
    layout, budget = side.settings.parallel_config.name, side.budget
    return SideReport(
        role=side.role,
        instances=side.recipe.instances,
        layout=layout,
        decode_context_parallel_size=side.recipe.decode_context_parallel_size,
        memory=budget.memory,
        capacity=budget.capacity,
    )


def _stage_reports(inputs: PreflightInput) -> Iterator[StageReport]:
    for index, (stage, memory) in enumerate(zip(inputs.budget.stages, inputs.budget.stage_memories, strict=True)):
        layers = stage.settings.stage.layers
        yield StageReport(stage=index, first_layer=layers.start, layers=len(layers), memory=memory)


def _replicas_divide(recipe: Recipe) -> bool:
    """If they do not, the settings are those of a nearby layout, which the report must not pass off as the recipe's."""
    sides = (side for side in sides_of(recipe).values() if side.enable_attention_dp)
    return all(side.tensor_parallel_size % (side.attention_dp_size or 1) == 0 for side in sides)


def _bare_report(recipe: Recipe) -> Report:
    gpu, is_named = gpu_name(recipe), recipe.disaggregation or _replicas_divide(recipe)
    return Report(
        ok=False,
        model=recipe.model,
        layout=layout_name(recipe) if is_named else f"DP{recipe.attention_dp_size}",
        decode_context_parallel_size=[*sides_of(recipe).values()][-1].decode_context_parallel_size,
        ranks=total_ranks(recipe),
        instances=len(instance_sizes(recipe)),
        nodes=node_count(recipe),
        gpu=gpu,
        lossy=lossy_keys(recipe),
    )


def lossy_keys(recipe: Recipe) -> tuple[str, ...]:
    sides = sides_of(recipe).values()
    keys = {
        "fp8_weights": any(side.fp8_weights for side in sides),
        "fp8_activations": any(side.fp8_activations for side in sides),
        "kv_cache_config.dtype": any(side.kv_cache_config.dtype == "fp8" for side in sides),
    }
    return tuple(key for key, is_on in keys.items() if is_on)


def _accepted(report: Report) -> Report:
    if not report.ok:
        raise LaunchError("\n".join(refusal(report)))
    return report
