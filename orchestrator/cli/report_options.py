"""This module defines the options that say where the report of `simulate` or `bench` goes."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from kimi_launch.orchestrator.workloads.report import WorkloadReport

PLOT_SUFFIXES = (".png", ".svg", ".pdf")

OutputOption = Annotated[Path | None, typer.Option("--output", metavar="FILE", help="Also write the results as JSON.")]
PlotOption = Annotated[
    Path | None,
    typer.Option(
        "--plot", metavar="FILE", help="Also draw them, as .png, .svg or .pdf.  [default: a .png beside --output]"
    ),
]


def check_files(output: Path | None, plot: Path | None, inputs: Iterable[Path | None]) -> Path | None:
    """Refuses a bad path now, and not after the run. `inputs` are the files that it reads. Returns the plot's path."""
    from kimi_launch.orchestrator.workloads.files import check_writable

    if plot and plot.suffix.lower() not in PLOT_SUFFIXES:
        raise typer.BadParameter(f"end the name in one of {', '.join(PLOT_SUFFIXES)}", param_hint="--plot")
    if plot and output and os.path.realpath(plot) == os.path.realpath(output):
        raise typer.BadParameter("it would overwrite --output; choose another file", param_hint="--plot")
    if output:
        for each in filter(None, inputs):
            if os.path.isfile(each) and os.path.isfile(output) and output.samefile(each):
                raise typer.BadParameter(f"it would overwrite {each}; choose another file", param_hint="--output")
        check_writable(output, "--output")
        plot = plot or _beside(output)
    if plot:
        check_writable(plot, "--plot")
    return plot


def deliver(report: "WorkloadReport", as_json: bool, output: Path | None, plot: Path | None) -> None:
    """Prints the report and writes its files. `plot` is what `check_files` returned."""
    from kimi_launch.orchestrator.workloads.plot import save_plot

    typer.echo(report.to_json() if as_json else "\n".join(report.table()))
    if output:
        report.save(output)
    if plot:
        save_plot(report, plot)
        typer.echo(f"the plot is in {plot}", err=True)


def _beside(output: Path) -> Path | None:
    """Returns the default plot's path, or None for the likes of /dev/stdout, whose folder is no place for a plot."""
    if (output.exists() and not output.is_file()) or output.absolute().parent in (Path("/dev"), Path("/dev/fd")):
        return None
    return output.with_suffix(".plot.png" if output.suffix.lower() == ".png" else ".png")
