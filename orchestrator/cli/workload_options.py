"""This module defines the options that choose a workload, which `simulate`, `plan` and `bench` share."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from kimi_launch.orchestrator.workloads.agents import Agents
    from kimi_launch.orchestrator.workloads.run import Progress, Workload
    from kimi_launch.orchestrator.workloads.trace import TraceReplay

MAX_AGENTS = 4096

_MAX_TOKENS = 1 << 24
_MAX_SECONDS = 86_400
_PLAIN_STEPS = 10  # lines of progress, where stderr is no terminal
_TRACE_ONLY = ("trace_lines", "pace")


def _refuse_nan(value: float | None) -> float | None:
    if value is not None and math.isnan(value):
        raise typer.BadParameter("give a number")
    return value


def _tokens(text: str, least: int = 1) -> Any:
    return typer.Option(min=least, max=_MAX_TOKENS, metavar="N", help=f"Agents: {text}")


def _seconds(flag: str, text: str, least: float = 0) -> Any:
    return typer.Option(
        flag, min=least, max=_MAX_SECONDS, callback=_refuse_nan, metavar="SECONDS", help=f"Agents: {text}"
    )


@dataclass(frozen=True, kw_only=True)
class WorkloadOptions:
    """These are the options as given. `with_workload_options` makes a flag of each field."""

    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Replay a trace in Mooncake's format.")] = None
    trace_lines: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Trace: take only its first N requests.")
    ] = None
    pace: Annotated[
        float | None,
        typer.Option(
            min=0.001,
            max=1e6,
            callback=_refuse_nan,
            metavar="X",
            help="Trace: 0.2 is a fifth of its pace.  [default: 1]",
        ),
    ] = None
    agents: Annotated[
        int | None, typer.Option(min=1, max=MAX_AGENTS, metavar="N", help="Run N agents, each in a closed loop.")
    ] = None
    system_tokens: Annotated[int | None, _tokens("the system prompt that all share.  [default: 15000]", 0)] = None
    own_tokens: Annotated[int | None, _tokens("what each has of its own after that.  [default: 5000]", 0)] = None
    tool_tokens: Annotated[int | None, _tokens("the median that a turn adds.  [default: 2000]")] = None
    answer_tokens: Annotated[int | None, _tokens("the median answer.  [default: 444]")] = None
    context_tokens: Annotated[int | None, _tokens("start afresh here, or at max_seq_len.  [default: 260000]")] = None
    pause_s: Annotated[float | None, _seconds("--pause", "the median pause for a tool.  [default: 5]")] = None
    sigma: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=4,
            callback=_refuse_nan,
            metavar="X",
            help="Agents: the log-normal spread of these.  [default: 1]",
        ),
    ] = None
    duration_s: Annotated[float | None, _seconds("--duration", "how long to measure.  [default: 300]", 0.1)] = None
    max_warm_up_s: Annotated[
        float | None, _seconds("--max-warm-up", "the longest wait for warm caches.  [default: 1800]")
    ] = None
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Chooses the prompts.")] = 0

    def workload(self) -> "Workload":
        """Returns the workload that the options choose, and refuses them if they choose none."""
        if (workload := self.workload_if_any()) is None:
            raise typer.BadParameter("give a workload: --trace FILE or --agents N")
        return workload

    def workload_if_any(self) -> "Agents | TraceReplay | None":
        from kimi_launch.orchestrator.workloads.agents import Agents
        from kimi_launch.orchestrator.workloads.trace import TraceReplay, read_trace

        if self.trace is not None and self.agents is not None:
            raise typer.BadParameter("give --trace or --agents, not both")
        given = {each.name: value for each in fields(self) if (value := getattr(self, each.name)) is not None}
        settings = {name: value for name, value in given.items() if name not in ("trace", "agents", "seed")}
        for name in settings:
            if (needed := "trace" if name in _TRACE_ONLY else "agents") not in given:
                flag = f"--{name.removesuffix('_s').replace('_', '-')}"
                raise typer.BadParameter(f"it goes only with --{needed}", param_hint=flag)
        if self.trace is not None:
            return TraceReplay(read_trace(self.trace, self.trace_lines), self.pace or 1.0, self.seed)
        return None if self.agents is None else Agents(self.agents, seed=self.seed, **settings)


def with_workload_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer a flag for each field of `WorkloadOptions`, in place of the command's keyword-only `options`."""
    flags = inspect.signature(WorkloadOptions).parameters

    @wraps(command)
    def with_flags(**given: Any) -> None:
        options = WorkloadOptions(**{name: given.pop(name) for name in flags})
        command(options=options, **given)

    parameters = [
        each
        for name, own in inspect.signature(command).parameters.items()
        for each in (flags.values() if name == "options" else [own])
    ]
    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_flags


@contextmanager
def progress_bar(label: str) -> Iterator["Progress"]:
    """Gives a function that shows the fraction done on stderr: as a bar, or in a job's log as a few lines."""
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True, highlight=False)
    if console.is_terminal:
        with rich.progress.Progress(console=console, transient=True, refresh_per_second=4) as bar:
            task = bar.add_task(label, total=1)
            yield lambda done: bar.update(task, completed=done)
        return
    shown = 0

    def show(done: float) -> None:
        nonlocal shown
        if (step := int(done * _PLAIN_STEPS)) > shown:
            shown = step
            typer.echo(f"{label}: {step / _PLAIN_STEPS:.0%}", err=True)

    yield show
