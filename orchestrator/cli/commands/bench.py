"""This module implements `kimi-launch bench`."""

import os
import re
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from kimi_launch.orchestrator.cli.server_options import KeyFileOption, UrlArgument, connector
from kimi_launch.orchestrator.cli.signals import until_signalled

MAX_USERS = 4096
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def bench(
    url: UrlArgument = "",
    concurrency: Annotated[str, typer.Option(metavar="N,N,...", help="The numbers of users to try.")] = "1,4,16",
    input_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="The length of each prompt.")] = 1024,
    output_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="The length of each answer.")] = 128,
    requests: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="At each concurrency, and one a user at least.  [default: 4 a user]"),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Chooses the prompts.")] = 0,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the results as JSON.")] = None,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also draw them, as .png, .svg or .pdf.  [default: a .png beside --output]"),
    ] = None,
    api_key_file: KeyFileOption = None,
) -> None:
    """Measure a running server's latency and throughput.

    Exits 1 if a request fails or the sweep is interrupted.
    """
    from kimi_launch.orchestrator.bench.plot import check_writable, save_plot
    from kimi_launch.orchestrator.bench.report import BenchReport
    from kimi_launch.orchestrator.bench.sweep import sweep
    from kimi_launch.orchestrator.bench.target import describe

    concurrencies = _concurrencies(concurrency)
    _check_plot(plot, output)
    connect = connector(url, api_key_file)
    with closing(connect()) as server:
        target = describe(server)
    target.check_fits(input_tokens, output_tokens)
    report = BenchReport(server=target, input_tokens=input_tokens, output_tokens=output_tokens, seed=seed)
    if output:
        report.save(output)  # a bad path is refused now, not after the sweep
        plot = plot or _beside(output)
    if plot:
        check_writable(plot)
    with until_signalled():
        for level in sweep(connect, report, concurrencies, requests):
            report.levels.append(level)
            report.complete = len(report.levels) == len(concurrencies)
            if output:
                report.save(output)
    typer.echo("\n".join(report.table()))
    if plot and report.levels:
        save_plot(report, plot)
        typer.echo(f"the plot is in {plot}", err=True)
    if not report.complete:
        typer.echo("the sweep was interrupted", err=True)
    raise typer.Exit(0 if report.complete and not any(level.failed for level in report.levels) else 1)


def _concurrencies(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(re.fullmatch("[0-9]{1,9}", word) and 1 <= int(word) <= MAX_USERS for word in words):
        raise typer.BadParameter(f"give numbers from 1 to {MAX_USERS}, such as 1,4,16", param_hint="--concurrency")
    return [int(word) for word in words]


def _check_plot(plot: Path | None, output: Path | None) -> None:
    if plot and plot.suffix.lower() not in PLOT_SUFFIXES:
        raise typer.BadParameter(f"end the name in one of {', '.join(PLOT_SUFFIXES)}", param_hint="--plot")
    if plot and output and os.path.realpath(plot) == os.path.realpath(output):
        raise typer.BadParameter("it would overwrite --output; choose another file", param_hint="--plot")


def _beside(output: Path) -> Path | None:
    """Returns the default plot's path, or None for the likes of /dev/stdout, whose folder is no place for a plot."""
    if not output.is_file() or output.absolute().parent in (Path("/dev"), Path("/dev/fd")):
        return None
    return output.with_suffix(".plot.png" if output.suffix.lower() == ".png" else ".png")
