"""This module writes a run's figures as a table and as JSON, in one form whether they are simulated or measured."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field
from functools import cached_property
from pathlib import Path

from kimi_launch.orchestrator.workloads.figures import OUTCOMES, Figures, Percentiles, summarise
from kimi_launch.orchestrator.workloads.files import writing
from kimi_launch.orchestrator.workloads.run import Run

FORMAT_VERSION = 1

_ERRORS_SHOWN = 3


@dataclass(frozen=True, kw_only=True)
class Served:
    """This describes the deployment that a workload ran on."""

    model: str
    layout: str | None
    gpus: int | None
    gpu: str | None = None  # their kind
    url: str | None = None


@dataclass(frozen=True)
class WorkloadReport:
    """The report says how a deployment served a workload. Only a simulation knows where the time went."""

    run: Run
    deployment: Served
    _: KW_ONLY
    simulated: bool
    step_time: Mapping[str, float] = field(default_factory=dict)  # each part's share
    stages_busy: Sequence[float] = ()  # each pipeline stage's share of the time with work
    bottleneck: str | None = None
    notes: Sequence[str] = ()

    @cached_property
    def figures(self) -> Figures:
        return summarise(self.run, self.deployment.gpus)

    @property
    def times(self) -> str:
        """Returns the word that goes with every time."""
        return "simulated" if self.simulated else "measured"

    @property
    def title(self) -> str:
        served = self.deployment
        gpus = f"{served.gpus} x {served.gpu}" if served.gpus and served.gpu else None
        where = ", ".join(filter(None, (served.layout, gpus)))
        title = f"{' on '.join(filter(None, (served.model, where)))}: {self.run.title}, {self.times}"
        return title if self.run.complete else f"{title} (interrupted)"

    @property
    def outcomes(self) -> str:
        counts = (f"{count:,} {name}" for name in OUTCOMES if (count := getattr(self.figures, name)))
        return ", ".join(counts) or "none"

    def table(self) -> Iterator[str]:
        yield self.title
        rows = list(self._rows())
        width = max(len(label) for label, _ in rows)
        for label, text in rows:
            yield f"  {label:<{width}}  {text}"
        for error, count in list(self.figures.errors.items())[:_ERRORS_SHOWN]:
            yield f"{count:,} not served: {error}"
        if self.bottleneck:
            yield f"Bottleneck: {self.bottleneck}"
        yield from self._notes()

    def to_json(self) -> str:
        figures = asdict(self.figures)
        requests = figures.pop("requests")
        summary = {
            "format_version": FORMAT_VERSION,
            "kind": "simulation" if self.simulated else "replay",
            "times": self.times,
            "complete": self.run.complete,
            "deployment": asdict(self.deployment),
            "workload": self.run.settings,
            **figures,
            "step_time": dict(self.step_time) or None,
            "stages_busy": list(self.stages_busy) or None,
            "bottleneck": self.bottleneck,
            "notes": self._notes(),
        }
        return json.dumps(summary | {"requests": requests}, indent=2)

    def save(self, path: Path) -> None:
        with writing(path, "--output"):
            path.write_text(self.to_json() + "\n")

    def _notes(self) -> list[str]:
        notes = [*self.run.notes, *self.notes]
        if waiting := sum(each.outcome == "unfinished" and not each.output_tokens for each in self.figures.requests):
            notes.append(f"{waiting:,} had no first token by the end. Each counts its wait so far, which is too short.")
        return notes

    def _rows(self) -> Iterator[tuple[str, str]]:
        figures, times = self.figures, self.times
        yield "requests", f"{self.outcomes} in {figures.duration_s:,.1f} {times} s"
        yield f"first token, {times} s", _percentiles(figures.first_token_s, ",.3f")
        yield f"longest gap, {times} s", _percentiles(figures.longest_gap_s, ",.3f")
        yield f"tokens/s a user, {times}", _percentiles(figures.tokens_per_s_per_user, ",.1f")
        in_all = f"{_shown(figures.output_tokens_per_s, ',.1f')} in all"
        yield f"tokens/s a GPU, {times}", f"{_shown(figures.output_tokens_per_s_per_gpu, ',.1f')} ({in_all})"
        tiers = "".join(f", {tier} {rate:.1%}" for tier, rate in (figures.hit_rate_by_tier or {}).items())
        ideal = _shown(figures.ideal_hit_rate, ".1%")
        yield "cache hits", f"{_shown(figures.hit_rate, '.1%')} of prompt tokens (ideal {ideal}){tiers}"
        yield "prefilled over new tokens", _shown(figures.prefilled_over_new_tokens, ",.2f")
        yield "preemptions", _shown(figures.preemptions, ",")
        if self.stages_busy:
            yield f"stages busy, {times}", "  ".join(f"{share:.0%}" for share in self.stages_busy)
        label = f"a step's time, {times}"
        for part, share in sorted(self.step_time.items(), key=lambda item: -item[1]):
            yield label, f"{share:6.1%} {part}"
            label = ""


def _percentiles(percentiles: Percentiles, form: str) -> str:
    return "  ".join(f"{name} {_shown(value, form):<8}" for name, value in percentiles.items()).rstrip()


def _shown(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
