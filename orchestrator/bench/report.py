"""This module writes a sweep's results as a table and as JSON."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from kimi_launch.orchestrator.bench.figures import Level, Spread
from kimi_launch.orchestrator.bench.target import Target
from kimi_launch.orchestrator.workloads.files import writing

FORMAT_VERSION = 1

_ERRORS_SHOWN = 3
_HEADINGS = (
    ("", "", "", "first ms", "", "between ms", "", "tokens/s", "", ""),
    ("users", "requests", "failed", "median", "p99", "median", "p99", "a user", "in all", "a rank"),
)


@dataclass(kw_only=True)
class BenchReport:
    """The report holds a sweep's settings and its results so far. Its fields are the keys of the JSON file."""

    server: Target
    input_tokens: int
    output_tokens: int
    seed: int
    complete: bool = False  # It stays False if the sweep is cut short.
    levels: list[Level] = field(default_factory=list)

    @property
    def title(self) -> str:
        served = " on ".join(filter(None, (self.server.model, self.server.layout)))
        return f"{served}: {self.input_tokens:,} tokens in, {self.output_tokens:,} out"

    def table(self) -> Iterator[str]:
        yield self.title
        rows = [*_HEADINGS, *map(_row, self.levels)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            yield "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for level in self.levels:
            for error, count in list(level.errors.items())[:_ERRORS_SHOWN]:
                yield f"{count} failed at concurrency {level.concurrency}: {error}"

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, "kind": "sweep", **asdict(self)}, indent=2)

    def save(self, path: Path) -> None:
        with writing(path, "--output"):
            path.write_text(self.to_json() + "\n")


def _row(level: Level) -> tuple[str, ...]:
    figures = (
        *_milliseconds(level.time_to_first_token_s),
        *_milliseconds(level.time_between_tokens_s),
        *(level.tokens_per_s_per_user, level.tokens_per_s, level.tokens_per_s_per_gpu),
    )
    counts = (level.concurrency, level.requests, level.failed)
    return (*map(str, counts), *("-" if figure is None else f"{figure:,.1f}" for figure in figures))


def _milliseconds(spread: Spread | None) -> tuple[float | None, float | None]:
    return (spread.median * 1000, spread.p99 * 1000) if spread else (None, None)
