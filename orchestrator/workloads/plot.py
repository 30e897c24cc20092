"""This module plots a workload's report."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from kimi_launch.orchestrator.workloads.files import leave_empty, save_figure
from kimi_launch.orchestrator.workloads.report import WorkloadReport

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_INCHES = (12, 8)


def save_plot(report: WorkloadReport, path: Path) -> None:
    save_figure(lambda: draw(report), path)


def draw(report: WorkloadReport) -> Figure:
    from matplotlib.figure import Figure

    figure = Figure(figsize=_INCHES, layout="constrained")
    figure.suptitle(f"{report.title}\nrequests: {report.outcomes}", parse_math=False)
    if report.bottleneck:
        figure.supxlabel(f"Bottleneck: {report.bottleneck}", parse_math=False, wrap=True, fontsize="medium")
    rows = "FS;HT" if report.step_time else "FS;HH"
    panels = figure.subplot_mosaic(rows, height_ratios=(3, 2))
    _draw_first_tokens(panels["F"], report)
    _draw_speeds(panels["S"], report)
    figures = report.figures
    tiers = {f"from the {tier}": rate for tier, rate in (figures.hit_rate_by_tier or {}).items()}
    hits = {"ideal": figures.ideal_hit_rate, "in all": figures.hit_rate, **tiers}
    _draw_shares(panels["H"], "Cache hits", "% of prompt tokens", {k: v for k, v in hits.items() if v is not None})
    if report.step_time:
        parts = dict(sorted(report.step_time.items(), key=lambda item: -item[1]))
        _draw_shares(panels["T"], "Where a step's time goes", f"% of {report.times} time", parts)
    return figure


def _draw_first_tokens(axes: Axes, report: WorkloadReport) -> None:
    axes.set(title="Time to first token", xlabel=f"sent at, {report.times} s", ylabel=f"{report.times} s")
    for outcome, marker in (("answered", "."), ("unfinished", "x")):
        requests = [each for each in report.figures.requests if each.outcome == outcome]
        if requests:
            waits = [each.first_token_s or 0.0 for each in requests]
            axes.plot([each.sent_s for each in requests], waits, marker, alpha=0.5, label=outcome)
    if not axes.lines:
        leave_empty(axes)
        return
    for (name, wait), style in zip(report.figures.first_token_s.items(), ("-", "--", ":"), strict=True):
        axes.axhline(wait or 0.0, color="black", linestyle=style, linewidth=1, label=name)
    axes.set_ylim(0, 1.15 * axes.get_ylim()[1])  # This leaves the legend a strip of its own.
    axes.grid(alpha=0.3)
    axes.legend(loc="upper center", ncols=5, fontsize="small")


def _draw_speeds(axes: Axes, report: WorkloadReport) -> None:
    axes.set(title="Speed for each user", xlabel="% of requests that are slower", ylabel=f"{report.times} tokens/s")
    speeds = sorted(each.tokens_per_s for each in report.figures.requests if each.tokens_per_s is not None)
    if not speeds:
        leave_empty(axes)
        return
    axes.stairs(speeds, np.linspace(0, 100, len(speeds) + 1), baseline=None)
    axes.set_ylim(0, 1.1 * speeds[-1] or None)
    axes.grid(alpha=0.3)


def _draw_shares(axes: Axes, title: str, unit: str, shares: dict[str, float]) -> None:
    axes.set(title=title, xlabel=unit)
    if not shares:
        leave_empty(axes)
        return
    axes.bar_label(axes.barh(list(shares), [100 * share for share in shares.values()]), fmt="%.1f", padding=3)
    axes.set_xlim(0, 108)
    axes.invert_yaxis()
