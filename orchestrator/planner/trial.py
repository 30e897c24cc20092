"""A trial simulates one copy of a candidate's design under its share of the workload."""

import math
from dataclasses import dataclass, replace
from typing import Any

from kimi_launch.orchestrator.config.resolve import layout_name
from kimi_launch.orchestrator.config.topology import node_count, total_ranks
from kimi_launch.orchestrator.planner.candidates import Candidate
from kimi_launch.orchestrator.planner.demand import Demand, part_of_trace
from kimi_launch.orchestrator.planner.goal import Goal
from kimi_launch.orchestrator.preflight.verdict import lossy_keys
from kimi_launch.orchestrator.preflight.warnings import find_warnings
from kimi_launch.orchestrator.simulator.simulation import simulate
from kimi_launch.orchestrator.workloads.agents import Agents
from kimi_launch.orchestrator.workloads.trace import TraceReplay

REQUESTS_MEASURED = 200  # roughly, in a brief trial
MOST_AGENTS_IN_FULL = 16  # So few, on one copy, are run just as `simulate` would run them.


@dataclass(frozen=True, kw_only=True)
class Trial:
    """This is a simulated deployment. Its fields are those of `plan --json`."""

    layout: str
    gpus: int
    nodes: int
    meets_limits: bool
    first_token_s_p90: float | None
    tokens_per_s_per_user_p10: float | None
    output_tokens_per_s_per_gpu: float
    hit_rate: float | None
    not_served: int  # the requests that were refused or failed
    bottleneck: str | None
    in_full: bool  # It ran as `simulate` would, and so needs no margin.
    simulated_gpus: int
    simulated_requests: int
    max_draft_len: int
    lossy: tuple[str, ...]
    notes: list[str]  # the workload's, as `simulate` gives them
    warnings: dict[str, str]
    recipe: dict[str, Any]

    def headrooms(self, goal: Goal) -> tuple[float, float]:
        """Returns the factors by which the first token and the speed pass the limits, with a margin if need be."""
        limits = goal.limits if self.in_full else goal.limits.with_margin()
        if self.first_token_s_p90 is None or self.not_served:
            return 0.0, 0.0
        return limits.headrooms(self.first_token_s_p90, self.tokens_per_s_per_user_p10)


def workload_for(goal: Goal, demand: Demand, copies: int, tokens_per_s: float) -> Agents | TraceReplay:
    """Returns one copy's part of the workload. `tokens_per_s` is an estimate of how fast it will be answered."""
    whole = goal.workload
    if isinstance(whole, TraceReplay):
        return part_of_trace(whole, copies) if copies > 1 else whole
    if copies == 1 and whole.count <= MOST_AGENTS_IN_FULL:
        return whole
    count = math.ceil(whole.count / copies)
    turn_s = demand.pause_s + demand.answer_tokens / tokens_per_s
    return replace(
        whole, count=count, duration_s=min(REQUESTS_MEASURED * turn_s / count, whole.duration_s), primed=True
    )


def run_trial(candidate: Candidate, workload: Agents | TraceReplay, goal: Goal) -> Trial:
    report = simulate(candidate.part, workload, profile=goal.profile, acceptance=goal.acceptance, seed=workload.seed)
    figures, recipe = report.figures, candidate.whole.recipe
    trial = Trial(
        layout=layout_name(recipe, with_dcp=True),
        gpus=total_ranks(recipe),
        nodes=node_count(recipe),
        meets_limits=False,
        first_token_s_p90=figures.first_token_s["p90"],
        tokens_per_s_per_user_p10=figures.tokens_per_s_per_user["p10"],
        output_tokens_per_s_per_gpu=figures.output_tokens_per_s_per_gpu or 0.0,
        hit_rate=figures.hit_rate,
        not_served=figures.refused + figures.failed,
        bottleneck=report.bottleneck,
        in_full=candidate.copies == 1 and workload == goal.workload,
        simulated_gpus=total_ranks(candidate.part.recipe),
        simulated_requests=len(figures.requests),
        max_draft_len=candidate.whole.settings.max_draft_len,
        lossy=lossy_keys(recipe),
        notes=report.run.notes,
        warnings={each.code: each.message for each in find_warnings(candidate.whole)},
        recipe={"model": recipe.model} | recipe.model_dump(mode="json", exclude_unset=True),
    )
    return replace(trial, meets_limits=min(trial.headrooms(goal)) >= 1)
