"""The doctor checks the machine and its needs, then the kernels on each device, their times, and the CUDA graphs."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from multiprocessing.pool import ThreadPool

from kimi_launch.orchestrator.doctor import check_settings, jobs, machine
from kimi_launch.orchestrator.doctor.child import ChildJob, run_in_child
from kimi_launch.orchestrator.doctor.needs import environment, node_surveyed
from kimi_launch.orchestrator.doctor.report import Check, DoctorReport
from kimi_launch.orchestrator.preflight.input import PreflightInput
from kimi_launch.orchestrator.preflight.verdict import require_feasible
from kimi_launch.orchestrator.recipe import Recipe, RecipeError
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.kernel_candidates import runs_numba
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.status import KernelChoice

Say = Callable[[str], None]


def diagnose(recipe: Recipe, say: Say, progress: Say) -> DoctorReport:
    """Runs every check. `say` gets the findings as they come, and `progress` gets what is running."""
    with environment(recipe.cluster.env):
        report = _look_at_machine(progress)
        with node_surveyed(recipe, report):
            needs = (line for need in report.needs for line in need.lines())
            for line in (*machine.describe(report), *needs, *(f"warning: {warning}" for warning in report.warnings)):
                say(line)
            if report.ok:
                report.checks += _checks(recipe, report, say, progress)
    for check in report.checks:
        for line in check.lines():
            say(line)
    for device, choices in report.kernel_choices.items():
        say(f"the fastest kernels on {device}, as timed just now:")
        for choice in choices:
            say(f"        {choice}")
    return report


def _look_at_machine(progress: Say) -> DoctorReport:
    report = machine.first_report()
    progress("asking torch for the GPUs")
    surveys: list[jobs.Survey] = []
    if death := run_in_child(jobs.survey, surveys.append):
        report.checks.append(Check(name="torch", status="failed", detail=f"looking for GPUs {death}"))
    for survey in surveys:
        report.versions |= survey.versions
        report.gpus += survey.gpus
    report.warnings += machine.warnings(report)
    return report


def _checks(recipe: Recipe, report: DoctorReport, say: Say, progress: Say) -> list[Check]:
    try:
        inputs, _ = require_feasible(recipe)
    except RecipeError:
        raise
    except LaunchError as refusal:
        return [Check(name="recipe", status="failed", detail=str(refusal))]
    for warning in machine.tuning_warnings(report, inputs.tuned_on):
        report.warnings.append(warning)
        say(f"warning: {warning}")
    return [check for side in inputs.sides for check in _side_checks(side, report, say, progress)]


def _side_checks(side: PreflightInput, report: DoctorReport, say: Say, progress: Say) -> list[Check]:
    """With `disaggregation`, the decode side comes last, so the report keeps its `subject` and its choices."""
    settings, parallel_config = replace(side.settings, role="both"), side.settings.parallel_config
    rank = f"{parallel_config.name} {side.role} rank" if side.whole else f"{parallel_config.name} rank"
    if report.gpus and side.recipe.cluster.gpu != "cpu":
        devices = {f"cuda:{gpu['index']}": check_settings.on_gpu(settings, gpu["capability"]) for gpu in report.gpus}
        how = f"on each GPU, at the shapes of a {rank}"
    elif runs_numba(settings):
        devices = {"cpu": settings}
        how = f"as Numba compiles it for this CPU, at the shapes of a {rank}"
    else:
        settings = check_settings.interpreted(settings)
        devices = {"cpu": settings}
        how = f"in Triton's interpreter, for a miniature of a {rank}"
        how += "; this says nothing about any GPU"
    report.subject = {"checked": how, **check_settings.summary(settings)}
    say(f"comparing each kernel with its torch version, {how}")
    work = [
        (check_settings.as_one_stage(each), index % parallel_config.tp_size, name, progress)
        for index, (name, each) in enumerate(devices.items())
    ]
    with ThreadPool(len(work)) as pool:  # its threads do not hold up an interrupted doctor
        outcomes = dict(zip(devices, pool.starmap(_examine, work), strict=True))
    report.kernel_choices = {device: choices for device, (_, choices) in outcomes.items() if choices}
    return [_on_side(check, side) for checks, _ in outcomes.values() for check in checks]


def _on_side(check: Check, side: PreflightInput) -> Check:
    if side.whole is None:
        return check
    way_out = check.way_out and f"disaggregation.{side.role}.{check.way_out}"
    return replace(check, detail=f"{side.role} side: {check.detail}".removesuffix(": "), way_out=way_out)


def _examine(settings: EngineSettings, rank: int, device: str, progress: Say) -> tuple[list[Check], list[KernelChoice]]:
    def tell(text: str) -> None:
        progress(f"{device}: {text}")

    checks = kernel_checks(lambda skipped: partial(jobs.check_kernels, settings, rank, device, skipped), tell)
    if not checks:
        checks = [Check(name="kernels", status="skipped", detail="all are torch's own")]
    choices: list[KernelChoice] = []
    if contested := _contested(checks):
        job = partial(jobs.choose_kernels, settings, rank, device, contested)
        checks += _attempt(job, tell, stage="timing", on_choice=choices.append)
    if device == "cpu":
        reason = "a launch checks its tapes" if runs_numba(settings) else "they need a GPU"
    elif not settings.cuda_graph_batch_sizes:
        reason = "the recipe turns them off"
    elif any(check.status == "failed" for check in checks):
        reason = "a kernel has failed"
    else:
        reason = ""
        checks += _attempt(partial(jobs.check_graphs, settings, device), tell, stage="graphs")
    if reason:
        checks.append(Check(name="graphs", status="skipped", detail=reason))
    return [replace(check, device=device) for check in checks], choices


def _contested(checks: list[Check]) -> dict[str, list[str]]:
    """Returns the operators of which several kernels have passed."""
    passed = defaultdict(list)
    for check in checks:
        if check.status == "ok":
            passed[check.name].append(check.backend)
    return {operator: backends for operator, backends in passed.items() if len(backends) > 1}


def kernel_checks(job_without: Callable[[frozenset[str]], ChildJob], progress: Say) -> list[Check]:
    """A faulty kernel may take the process or its GPU down, so the rest are then tried again without it."""
    failed: dict[str, Check] = {}
    while True:
        checks = list(_attempt(job_without(frozenset(failed)), progress, stage="self-check"))
        by_name = {jobs.kernel_name(check.name, check.backend): check for check in checks}
        new = {name: check for name, check in by_name.items() if check.status == "failed" and name not in failed}
        failed |= new
        if not new or "self-check" in new:
            return [*(check for check in checks if check.status != "failed"), *failed.values()]


def _attempt(
    job: ChildJob, progress: Say, stage: str, on_choice: Callable[[KernelChoice], None] = lambda _: None
) -> Iterator[Check]:
    messages: list[Check | jobs.CheckInProgress] = []
    started: set[str] = set()

    def on_message(message: Check | jobs.CheckInProgress | KernelChoice) -> None:
        if isinstance(message, KernelChoice):
            on_choice(message)
            return
        messages.append(message)
        if isinstance(message, jobs.CheckInProgress) and message.suspect and message.suspect.name not in started:
            started.add(message.suspect.name)
            progress(f"trying {message.suspect.name}")

    progress("building a few layers with random weights")
    death = run_in_child(job, on_message)
    yield from (message for message in messages if isinstance(message, Check))
    if death:
        suspect = messages[-1].suspect if messages and isinstance(messages[-1], jobs.CheckInProgress) else None
        yield replace(suspect or Check(name=stage, status="failed"), detail=death)
