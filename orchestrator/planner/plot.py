"""This module plots a plan's deployments by their speed for each user and their throughput."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kimi_launch.orchestrator.planner.report import WorkloadPlan
from kimi_launch.orchestrator.workloads.files import leave_empty

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_INCHES = (10, 7)


def draw(plan: WorkloadPlan) -> Figure:
    from matplotlib.figure import Figure

    figure = Figure(figsize=_INCHES, layout="constrained")
    figure.suptitle(plan.title, parse_math=False)
    axes = figure.subplots()
    axes.set(xlabel="speed for each user: p10, simulated tokens/s", ylabel="throughput: simulated tokens/s a GPU")
    for trial in plan.trials:
        if (speed := trial.tokens_per_s_per_user_p10) is not None:
            marker = "*" if trial is plan.best else "o" if trial.meets_limits else "x"
            label = f"{trial.layout}, {trial.max_draft_len} drafts, {trial.gpus} GPUs"
            label += f"; first token {trial.first_token_s_p90:,.2f} s"
            axes.plot(speed, trial.output_tokens_per_s_per_gpu, marker, markersize=12, label=label)
    if not axes.lines:
        leave_empty(axes)
        return figure
    if least := plan.goal.limits.tokens_per_s:
        axes.axvline(least, color="black", linestyle="--", linewidth=1, label="the speed asked for")
    axes.set_xlim(0, 1.1 * axes.get_xlim()[1])
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    axes.grid(alpha=0.3)
    key = "A star is the best, a dot meets the limits, and a cross does not"
    figure.legend(loc="outside lower center", title=key, fontsize="small")
    return figure
