"""On the fake GPU, the loader refills no part of its pinned ring while a copy may still be reading it."""

import mmap

import pytest
import torch

from kimi_launch.workers.model.loader import load_checkpoint, loader, staging
from kimi_launch.workers.model.loader.random_weights import write_random_checkpoint
from kimi_launch.workers.model.weights import Weights
from kimi_launch.workers.spec.weights.inventory import checkpoint_weights
from tests.support.configs import odd_k3
from tests.support.gpu.fake_cuda import GPU, fake_gpu
from tests.support.gpu.stream_order import RaceError
from tests.support.workers.engines import settings_for

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests use the real GPU")


def load(settings):
    with fake_gpu():
        torch.cuda.set_device(GPU)
        weights = Weights.allocate(settings, 0, GPU, checkpoint_weights(settings.model))
        load_checkpoint(weights, settings.checkpoint, len(settings.model.layer_types), lambda nbytes: None)


@pytest.mark.slow
def test_a_load_passes_with_its_wait_and_is_caught_without(tmp_path, monkeypatch):
    write_random_checkpoint(odd_k3("km"), tmp_path)
    settings = settings_for(tmp_path)
    monkeypatch.setattr(loader, "load_block_bytes", lambda nbytes: 4 * mmap.PAGESIZE)  # so that the ring wraps
    load(settings)
    monkeypatch.setattr(staging, "_finish_copies", lambda device: None)
    with pytest.raises(RaceError, match="the host has rewritten pinned memory"):
        load(settings)
