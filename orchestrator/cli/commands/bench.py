"""This module implements `kimi-launch bench`."""

import re
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kimi_launch.orchestrator.cli.options import JsonOption
from kimi_launch.orchestrator.cli.report_options import OutputOption, PlotOption, check_files, deliver
from kimi_launch.orchestrator.cli.server_options import KeyFileOption, UrlArgument, connector
from kimi_launch.orchestrator.cli.signals import stop_signals, until_signalled
from kimi_launch.orchestrator.cli.workload_options import WorkloadOptions, progress_bar, with_workload_options

if TYPE_CHECKING:
    from kimi_launch.orchestrator.bench.report import BenchReport
    from kimi_launch.orchestrator.utils.http_client import ServerClient

MAX_USERS = 4096

_SWEEP_ONLY = ("concurrency", "input_tokens", "output_tokens", "requests")


@with_workload_options
def bench(
    context: typer.Context,
    url: UrlArgument = "",
    concurrency: Annotated[str, typer.Option(metavar="N,N,...", help="Sweep: the numbers of users to try.")] = "1,4,16",
    input_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="Sweep: the length of each prompt.")] = 1024,
    output_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="Sweep: the length of each answer.")] = 128,
    requests: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Sweep: at each concurrency, and one a user at least.  [default: 4 a user]"
        ),
    ] = None,
    *,
    options: WorkloadOptions,
    as_json: JsonOption = False,
    output: OutputOption = None,
    plot: PlotOption = None,
    api_key_file: KeyFileOption = None,
) -> None:
    """Measure a running server's latency and throughput.

    It replays --trace or runs --agents, as `simulate` does. With neither, it sweeps over numbers of users.

    Exits 1 if a request fails or it is interrupted.
    """
    from kimi_launch.orchestrator.bench.replay import replay
    from kimi_launch.orchestrator.bench.report import BenchReport
    from kimi_launch.orchestrator.bench.target import describe

    concurrencies = _concurrencies(concurrency)
    if (workload := options.workload_if_any()) is not None:
        _refuse_sweep_options(context)
    plot = check_files(output, plot, [options.trace, api_key_file])
    connect = connector(url, api_key_file)
    with closing(connect()) as server:
        target = describe(server)
        if workload is not None:
            with progress_bar("measuring") as progress:
                replayed = replay(server, target, workload, progress, stop_signals())
            deliver(replayed, as_json, output, plot)
            raise typer.Exit(0 if replayed.run.complete and not replayed.figures.failed else 1)
    target.check_fits(input_tokens, output_tokens)
    report = BenchReport(server=target, input_tokens=input_tokens, output_tokens=output_tokens, seed=options.seed)
    _sweep(connect, report, concurrencies, requests, output)
    _deliver_sweep(report, as_json, plot)
    raise typer.Exit(0 if report.complete and not any(level.failed for level in report.levels) else 1)


def _sweep(
    connect: Callable[[], "ServerClient"],
    report: "BenchReport",
    concurrencies: list[int],
    requests: int | None,
    output: Path | None,
) -> None:
    from kimi_launch.orchestrator.bench.sweep import sweep

    if output:
        report.save(output)
    with until_signalled():
        for level in sweep(connect, report, concurrencies, requests):
            report.levels.append(level)
            report.complete = len(report.levels) == len(concurrencies)
            if output:
                report.save(output)


def _deliver_sweep(report: "BenchReport", as_json: bool, plot: Path | None) -> None:
    from kimi_launch.orchestrator.bench.plot import save_plot

    typer.echo(report.to_json() if as_json else "\n".join(report.table()))
    if plot and report.levels:
        save_plot(report, plot)
        typer.echo(f"the plot is in {plot}", err=True)
    if not report.complete:
        typer.echo("the sweep was interrupted", err=True)


def _concurrencies(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(re.fullmatch("[0-9]{1,9}", word) and 1 <= int(word) <= MAX_USERS for word in words):
        raise typer.BadParameter(f"give numbers from 1 to {MAX_USERS}, such as 1,4,16", param_hint="--concurrency")
    return [int(word) for word in words]


def _refuse_sweep_options(context: typer.Context) -> None:
    for name in _SWEEP_ONLY:
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE":
            advice = "; agents take --answer-tokens" if name == "output_tokens" else ""
            raise typer.BadParameter(
                f"it is for a sweep, and does not go with --trace or --agents{advice}",
                param_hint=f"--{name.replace('_', '-')}",
            )
