"""The results file is rewritten after each measurement, so that a run can be cut short and taken up again."""

import json
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from kimi_launch.kernels.registry.tuning_file import Card

FORMAT = 1
Row = dict[str, Any]


class OutOfTime(Exception):
    pass


class ResultsError(ValueError):
    """The folder holds results that this run cannot add to."""


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"


def raise_if_gpu_is_lost() -> None:
    """After a fault such as an illegal address every later call fails too, and only a new process can go on."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


class Results:
    def __init__(self, folder: Path, card: Card, deadline: float, *, rehearsal: bool) -> None:
        self.card = card
        self.file, self.tuning_file = folder / "results.json", folder / "tuning.json"
        self._deadline = deadline
        versions = {"card": card._asdict() | {"capability": list(card.capability)}, "torch": torch.__version__}
        header = {"format": FORMAT, **versions, "times_are_meaningless": rehearsal}
        self.document: Row = header | {"stages": {}}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if self.file.exists():
                self.document = json.loads(self.file.read_bytes())
            if {name: self.document[name] for name in header} != header or type(self.document["stages"]) is not dict:
                raise ValueError("it is from another card, or other versions")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ResultsError(f"cannot add to {self.file} ({summary(error)}); remove it or pass --out") from None

    def rows(self, stage: str) -> dict[str, Row]:
        return self.document["stages"].setdefault(stage, {})

    def drop(self, stages: Iterable[str]) -> None:
        for stage in stages:
            self.rows(stage).clear()

    def seconds_left(self) -> float:
        """Raises `OutOfTime` when there are none."""
        if (left := self._deadline - time.monotonic()) <= 0:
            raise OutOfTime
        return left

    def measure(self, stage: str, name: str, work: Callable[[], Row], text: Callable[[Row], str]) -> None:
        """Add a row, unless an earlier run has. If `work` raises, the row holds the error."""
        if name in self.rows(stage):
            return
        self.seconds_left()
        try:
            row = work()
        except OutOfTime:
            raise
        except Exception as error:
            row = {"error": summary(error), "traceback": traceback.format_exc()}
        self.add(stage, name, row, text)
        if "traceback" in row:
            raise_if_gpu_is_lost()

    def add(self, stage: str, name: str, row: Row, text: Callable[[Row], str]) -> None:
        self.rows(stage)[name] = row
        self.save()
        print(f"{name:<52} {'FAILED ' + row['error'] if 'error' in row else text(row)}", flush=True)

    def failures(self) -> list[str]:
        rows = [(stage, *each) for stage, rows in self.document["stages"].items() for each in rows.items()]
        own = [f"FAILED {stage}: {name}: {row['error']}" for stage, name, row in rows if "error" in row]
        return own + [
            f"FAILED {stage}: {name}: {candidate}: {outcome['skipped']}"
            for stage, name, row in rows
            for candidate, outcome in row.get("peers", {}).items()
            if outcome.get("failed")
        ]

    def save(self) -> None:
        partial = self.file.with_suffix(".partial")
        partial.write_text(json.dumps(self.document, indent=1))
        partial.replace(self.file)
