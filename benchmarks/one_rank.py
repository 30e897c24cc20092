"""The engine in this process, with no Ray and no HTTP."""

import torch

from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.worker import Rank


def ready_rank(settings: EngineSettings) -> Rank:
    rank = Rank(settings, 0, torch.device("cpu"))
    rank.load()
    rank.allocate()
    return rank
