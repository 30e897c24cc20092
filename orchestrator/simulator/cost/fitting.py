"""This module fits a profile's coefficients to measured times, whether of single kernels or of whole steps."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from kimi_launch.orchestrator.config.hardware import GPUS
from kimi_launch.orchestrator.simulator.cost.pricing import TERMS, Prices
from kimi_launch.orchestrator.simulator.cost.profile import FAMILIES, Profile
from kimi_launch.orchestrator.simulator.cost.work import Work

_OVERLAPPED = slice(1, 4)  # of `TERMS`
_ROUNDS = 200
_LONGEST_MOVE = 0.5  # of a coefficient's logarithm, in one round
_OUTLIER = 0.1  # a sample whose relative error is larger counts for less, as in Huber's loss
_PULL = 1e-3  # towards the starting values, which so decide whatever the samples cannot


class Sample(NamedTuple):
    """A sample is some work, and the time that it was measured to take."""

    work: Sequence[Work]
    seconds: float


def fit(start: Profile, samples: Sequence[Sample], families: Collection[str]) -> Profile:
    """Returns the profile with the least relative errors, by Gauss-Newton steps on the coefficients' logarithms.

    It changes only coefficients of these families, and of those only the ones that some sample depends on. No rate
    passes the GPU's published peak, since the samples' shapes are not the only ones that it will price.
    """
    table = _Table(samples)
    names = [f"{family}.{term}" for family in FAMILIES for term in TERMS]
    unit_s = np.array([start.unit_s(name) for name in names])
    counted = table.times_and_shares(unit_s)[1].any(axis=0)
    free = np.flatnonzero(counted & np.array([name.partition(".")[0] in families for name in names]))
    gpu = GPUS.get(start.gpu)
    peaks = {"bytes_per_s": gpu.bandwidth_tb_s * 1e12, "flops_per_s": gpu.bf16_tflop_s * 1e12} if gpu else {}
    least = np.array([1 / peaks.get(names[index].partition(".")[2], np.inf) for index in free])
    first = unit_s[free] = np.maximum(unit_s[free], least)
    for _ in range(_ROUNDS if len(free) else 0):
        seconds, shares = table.times_and_shares(unit_s)
        errors, slopes = np.log(seconds / table.seconds), shares[:, free]
        weights = _OUTLIER / np.maximum(np.abs(errors), _OUTLIER)
        gradient = slopes.T @ (weights * errors) + _PULL * np.log(unit_s[free] / first)
        may_move = (unit_s[free] > least) | (gradient < 0)
        curvature = (slopes.T * weights) @ slopes * np.outer(may_move, may_move) + _PULL * np.eye(len(free))
        move = -np.linalg.solve(curvature, gradient * may_move) / 2
        move *= _LONGEST_MOVE / max(longest := np.abs(move).max(), _LONGEST_MOVE)
        unit_s[free] = np.maximum(unit_s[free] * np.exp(move), least)
        if longest < 1e-4:
            break
    return start.with_fitted({names[i]: 1 / unit_s[i] if names[i].endswith("_per_s") else unit_s[i] for i in free})


def relative_errors(profile: Profile, samples: Sequence[Sample]) -> list[float]:
    """Returns by what share each sample's price is off its measured time."""
    prices = Prices(profile, domain=1)
    return [abs(sum(map(prices.seconds, work)) / seconds - 1) for work, seconds in samples]


class _Table:
    """The table prices all samples at once, by the formula of `Prices.seconds`."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.seconds = np.array([sample.seconds for sample in samples])
        rows = [(index, work) for index, sample in enumerate(samples) for work in sample.work]
        first_column = {family: len(TERMS) * index for index, family in enumerate(FAMILIES)}
        self._samples = np.array([[index] for index, _ in rows], int).reshape(-1, 1)
        self._columns = np.array([first_column[w.family] for _, w in rows], int)[:, None] + np.arange(len(TERMS))
        counts = [[w.times * count for count in (w.launches, w.bytes, w.flops, w.serial, w.peers)] for _, w in rows]
        self._counts = np.array(counts, float).reshape(-1, len(TERMS))

    def times_and_shares(self, unit_s: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each sample's price, and the share of it that each coefficient accounts for."""
        terms = self._counts * unit_s[self._columns]
        overlapped = np.linalg.norm(terms[:, _OVERLAPPED], axis=1, keepdims=True)
        terms[:, _OVERLAPPED] **= 2
        terms[:, _OVERLAPPED] /= np.maximum(overlapped, 1e-30)
        shares = np.zeros((len(self.seconds), len(unit_s)))
        np.add.at(shares, (self._samples, self._columns), terms)
        seconds = shares.sum(axis=1)
        return seconds, shares / seconds[:, None]
