"""This module runs a race's rounds, in which the servers take turns, and words its result."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

from common.harness import median_and_range, progress

HEADER = """\
| model | race | kimi-launch | llama.cpp | ratio (range) | target | llama.cpp's options |
|---|---|--:|--:|--:|--:|---|"""

Entrant = Callable[[int], float]  # It runs the round of that number, and returns its speed.


class Result(NamedTuple):
    """A result holds both servers' speeds in each round of a race."""

    race: str
    ours: list[float]
    theirs: list[float]
    llama_options: str
    note: str | None = None

    @property
    def ratios(self) -> list[float]:
        return [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    def meets(self, target: float) -> bool:
        return statistics.median(self.ratios) >= target

    def row(self, model: str, target: float) -> str:
        speeds = (f"{statistics.median(each):,.0f}" for each in (self.ours, self.theirs))
        verdict = f"{target}" if self.meets(target) else f"{target}, missed"
        cells = (model, self.race, *speeds, median_and_range(self.ratios), verdict, f"`{self.llama_options}`")
        return f"| {' | '.join(cells)} |"


def take_turns(race: str, ours: Entrant, theirs: Entrant, rounds: int) -> tuple[list[float], list[float]]:
    """The servers alternate in going first, so that a drift in the machine's speed favours neither."""
    our_speeds: list[float] = []
    their_speeds: list[float] = []
    entrants = [("kimi-launch", ours, our_speeds), ("llama.cpp", theirs, their_speeds)]
    for number in range(1, rounds + 1):
        for name, entrant, speeds in entrants:
            progress(f"{race}: round {number} of {rounds}, {name}")
            speeds.append(entrant(number))
        entrants.reverse()
    return our_speeds, their_speeds
