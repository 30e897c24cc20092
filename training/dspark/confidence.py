"""The confidence head is fitted to a finished drafter, and its calibration is measured."""

import torch
import torch.nn.functional as F
from torch import Tensor

from training.dspark.acceptance import Replay
from training.dspark.model import CONFIDENCE, CONFIDENCE_BIAS, TrainableDSpark

_NEWTON_STEPS = 12
_RIDGE = 3.0
_BINS = 10


def calibrate(drafter: TrainableDSpark, replay: Replay) -> None:
    """Fits a logistic regression. The dialogues must be unseen, as the drafter does better on those that it learned."""
    x, y = F.pad(replay.features, (0, 1), value=1.0).double(), replay.passed.double()
    weights = torch.zeros_like(x[0])
    for _ in range(_NEWTON_STEPS):
        chances = (x @ weights).sigmoid()
        curvature = (x.T * chances * (1 - chances)) @ x + _RIDGE * torch.eye(len(weights))
        weights -= torch.linalg.solve(curvature, x.T @ (chances - y) + _RIDGE * weights)
    drafter.parameters[CONFIDENCE].copy_(weights[None, :-1])
    drafter.parameters[CONFIDENCE_BIAS].copy_(weights[-1:])


def calibration_error(chances: Tensor, passed: Tensor) -> float:
    """Returns the mean gap between the chance given and the share that passed, over ten bins of chance."""
    bins = (chances * _BINS).long().clamp(max=_BINS - 1)
    return float(torch.zeros(_BINS).index_add(0, bins, chances - passed.float()).abs().sum()) / len(chances)
