"""This module plots a sweep's results."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kimi_launch.orchestrator.bench.figures import Level, Spread
from kimi_launch.orchestrator.bench.report import BenchReport
from kimi_launch.orchestrator.workloads.files import leave_empty, save_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_INCHES = (13, 4.2)
_HEADROOM = 1.12  # for the labels of the outermost points


def save_plot(report: BenchReport, path: Path) -> None:
    save_figure(lambda: draw(report), path)


def draw(report: BenchReport) -> Figure:
    from matplotlib.figure import Figure

    levels = sorted(report.levels, key=lambda level: level.concurrency)
    figure = Figure(figsize=_INCHES, layout="constrained")
    figure.suptitle(_title(report), parse_math=False)
    trade_off, first, between = figure.subplots(1, 3)
    _draw_trade_off(trade_off, levels, report.server.gpus)
    _draw_waits(first, "Time to first token", [(each.concurrency, each.time_to_first_token_s) for each in levels])
    _draw_waits(between, "Time between tokens", [(each.concurrency, each.time_between_tokens_s) for each in levels])
    return figure


def _title(report: BenchReport) -> str:
    notes = [] if report.complete else ["interrupted"]
    if failed := sum(level.failed for level in report.levels):
        notes.append(f"{failed:,} of {sum(level.requests for level in report.levels):,} requests failed")
    return f"{report.title} ({'; '.join(notes)})" if notes else report.title


def _draw_trade_off(axes: Axes, levels: Sequence[Level], gpus: int | None) -> None:
    axes.set(
        title="Throughput, labelled with concurrency",
        xlabel="tokens/s a user",
        ylabel="tokens/s a rank" if gpus else "tokens/s in all",
    )
    points = [
        (level.concurrency, level.tokens_per_s_per_user, level.tokens_per_s_per_gpu or level.tokens_per_s)
        for level in levels
        if level.tokens_per_s_per_user is not None
    ]
    if not points:
        leave_empty(axes)
        return
    _, of_a_user, of_a_rank = zip(*points, strict=True)
    axes.plot(of_a_user, of_a_rank, marker="o")
    for users, x, y in points:
        axes.annotate(str(users), (x, y), xytext=(5, 5), textcoords="offset points")
    axes.set(xlim=(0, _HEADROOM * max(of_a_user)), ylim=(0, _HEADROOM * max(of_a_rank)))
    axes.grid(alpha=0.3)


def _draw_waits(axes: Axes, title: str, waits: Sequence[tuple[int, Spread | None]]) -> None:
    axes.set(title=title, xlabel="concurrency", ylabel="ms")
    points = [(users, 1000 * spread.median, 1000 * spread.p99) for users, spread in waits if spread]
    if not points:
        leave_empty(axes)
        return
    users, medians, tails = zip(*points, strict=True)
    axes.plot(users, medians, marker="o", label="median")
    axes.plot(users, tails, marker="^", linestyle="--", label="p99")
    axes.set_xscale("log", base=2)
    axes.set_xticks(users, [str(each) for each in users])
    axes.minorticks_off()
    axes.set_ylim(0, _HEADROOM * max(tails) or None)
    axes.grid(alpha=0.3)
    axes.legend()
