"""The engine runs in this process, with no Ray and no HTTP."""

import torch

from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.worker import Worker


def ready_rank(settings: EngineSettings) -> Worker:
    rank = Worker(settings, 0, torch.device("cpu"))
    rank.load()
    rank.allocate()
    return rank
