"""The doctor checks the node's needs as a launch would, and sets the environment in which its ranks would run."""

import os
import platform
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from kimi_launch.orchestrator.config.resolve import node_requirements_of
from kimi_launch.orchestrator.doctor.report import Check, DoctorReport, NeedCheck
from kimi_launch.orchestrator.node.needs.need import Need
from kimi_launch.orchestrator.node.needs.survey import survey_node
from kimi_launch.orchestrator.node.needs.toolchain import toolchain_needs
from kimi_launch.orchestrator.recipe import Recipe
from kimi_launch.workers.startup.self_check.passes import forget_passes


@contextmanager
def node_surveyed(recipe: Recipe, report: DoctorReport) -> Iterator[None]:
    """Adds the node's needs to `report`. Within the block, child processes use a launch's kernel cache."""
    requirements = node_requirements_of(recipe)
    if not (report.gpus or report.versions["driver"]):
        requirements = replace(requirements, on_gpu=False)
    with tempfile.TemporaryDirectory(prefix="kimi-launch-doctor-") as temporary:
        survey = survey_node(platform.node(), requirements, Path(temporary))
        report.warnings += survey.warnings
        report.needs += [_as_check(need, required=True) for need in survey.needs]
        if not requirements.compiles:  # this may be a login node, or the image that GPU nodes will run
            toolchain = toolchain_needs(survey.cache.triton_folder, with_libcuda=False)
            report.needs += [_as_check(need, required=False) for need in toolchain]
        if unmet := [need.name for need in survey.needs if not need.met]:
            report.checks.append(Check(name="node", status="failed", detail=f"unmet needs: {', '.join(unmet)}"))
        with environment(survey.cache.environment):
            yield
        if not report.ok:  # so that no launch skips its own check of a kernel that has just failed here
            forget_passes(survey.cache.folder)


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _as_check(need: Need, *, required: bool) -> NeedCheck:
    return NeedCheck(name=need.name, met=need.met, required=required, found=need.found, remedy=need.remedy)
