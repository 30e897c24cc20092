"""A calibration starts the recipe's ranks on this machine, and fits a profile to their times."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch.multiprocessing
from torch.multiprocessing.spawn import ProcessException

from kimi_launch.orchestrator.calibration import steps
from kimi_launch.orchestrator.calibration.timing import ADDRESS, Times, time_rank
from kimi_launch.orchestrator.cluster.placement import LocalPlacement
from kimi_launch.orchestrator.node.rank_env import rank_environment
from kimi_launch.orchestrator.simulator.cost.fitting import Sample, fit, relative_errors
from kimi_launch.orchestrator.simulator.cost.model import CostModel
from kimi_launch.orchestrator.simulator.cost.pricing import link_work
from kimi_launch.orchestrator.simulator.cost.profile import FAMILIES, Profile, shipped_profile
from kimi_launch.orchestrator.simulator.cost.work import Collective, Count, Work
from kimi_launch.workers.distributed.parallel_state import open_rendezvous
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.settings import EngineSettings

COLLECTIVES: tuple[Any, ...] = ("all_reduce", "all_gather", "all_to_all")
# These have coefficients of their own, so their own times tell those apart from the rest of a step's.
# The residual mix stands for the small kernels, which would else be charged for all that is fixed in a step.
TIMED_OPERATORS = ("experts", "kda_decode", "kda_verify", "kda_prefill", "mla_decode", "mla_prefill", "residual_mix")
STEP_WEIGHT = 3  # a whole step counts as this many samples, since it is what the profile must get right


class Calibration(NamedTuple):
    """A calibration has the profile, and how far its prices are from the steps that it was fitted to."""

    profile: Profile
    errors: list[float]


def calibrate(settings: EngineSettings, cluster_env: dict[str, str], name: str, seconds: float) -> Calibration:
    settings = replace(settings, model=replace(settings.model, vision=None), host_cache_size=0, role="both")
    ranks = settings.parallel_config.world_size
    env = rank_environment(LocalPlacement(0, ranks, ()), ADDRESS, {}, cluster_env) | cluster_env
    store, results = open_rendezvous(ADDRESS), torch.multiprocessing.get_context("spawn").SimpleQueue()
    try:
        arguments = settings, env, store.port, seconds, results
        torch.multiprocessing.spawn(time_rank, arguments, ranks, daemon=True)  # type: ignore[attr-defined,no-untyped-call]
    except ProcessException as error:
        raise LaunchError(f"a rank failed while it was timed: {str(error).strip().splitlines()[-1]}") from None
    source = (
        f"fitted to steps of {name} as {settings.parallel_config.name} in {settings.dtype} on a CPU, "
        f"with OMP_NUM_THREADS={env['OMP_NUM_THREADS']}; the server's times are assumed"
    )
    return fit_times(settings, results.get(), source)


def fit_times(settings: EngineSettings, times: Times, source: str) -> Calibration:
    """Whatever no step of the recipe depends on keeps the value that the shipped profile assumes."""
    profile = replace(shipped_profile("cpu"), source=source)
    ranks = settings.parallel_config.world_size
    collectives = [
        Sample([link_work(Collective(kind, ranks, size))], times[kind, size])
        for kind in COLLECTIVES
        for size in steps.COLLECTIVE_BYTES
        if ranks > 1
    ]
    profile = fit(profile, collectives, COLLECTIVES).with_fitted(_host_times(settings, times))
    model, whole, operators = CostModel(settings, profile, ranks), [], list[Sample]()
    for index, plan in enumerate(steps.timed_plans(settings, 0)):
        work = _as_work(model.step_counts([plan] * settings.parallel_config.dp_size))
        whole.append(Sample(work, times["step", index]))
        operators += _operator_samples(work, times, index)
    for index, contexts in enumerate(steps.drafted_contexts(settings)):
        whole.append(Sample(_as_work(model.draft_counts(contexts)), times["draft", index]))
    profile = fit(profile, STEP_WEIGHT * whole + operators, FAMILIES.keys() - set(COLLECTIVES))
    return Calibration(profile, relative_errors(profile, whole))


def _as_work(counts: Sequence[Count]) -> list[Work]:
    return [link_work(count) if isinstance(count, Collective) else count for count in counts]


def _operator_samples(step: Sequence[Work], times: Times, index: int) -> Iterator[Sample]:
    for operator in TIMED_OPERATORS:
        if (operator, index) in times:
            yield Sample([work for work in step if work.operator.startswith(operator)], times[operator, index])


def _host_times(settings: EngineSettings, times: Times) -> dict[str, float]:
    most, ranks = steps.sequences(settings), settings.parallel_config.world_size
    one_s = times["schedule", 1]
    values = {"host.step_s": one_s}
    if most > 1:
        sequence_s = min(max(times["schedule", most] - one_s, 0.0) / (most - 1), one_s)
        values = {"host.step_s": one_s - sequence_s, "host.sequence_s": sequence_s}
    return values | ({"host.exchange_s": times["exchange", 0] / math.log2(ranks)} if ranks > 1 else {})
