"""One rank of a model of any size, on `meta` tensors and torch's fake process group.

Reading a `meta` tensor's value raises, so a step that runs here never waits for its device.
"""

from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from kimi_launch.kernels.suite import load_kernels
from kimi_launch.kernels.support import choose_backends
from kimi_launch.workers.cache.pools import Pools
from kimi_launch.workers.engine.batching import BatchBuilder
from kimi_launch.workers.engine.runner import Runner
from kimi_launch.workers.engine.sampler import Sampler
from kimi_launch.workers.model.decoder import Decoder
from kimi_launch.workers.model.rig import Rig
from kimi_launch.workers.model.weights import Weights
from kimi_launch.workers.parallel.group import Group
from kimi_launch.workers.parallel.mesh import Mesh

META = torch.device("meta")


@contextmanager
def meta_rank(settings, pages, rank=0):
    """Yields the runner, the weights and the pools."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=settings.layout.ranks)
    try:
        mesh = Mesh(settings.layout, rank, META, world=Group(dist.group.WORLD))
        kernels = load_kernels(choose_backends(settings.kernel_backend, settings.mla_decode, on_gpu=True), META)
        weights, pools = Weights.allocate(settings, rank, META), Pools(settings, pages, META)
        model = Decoder(Rig(settings, mesh, kernels), weights)
        sampler = Sampler(settings.max_batch_size, settings.model.vocab, META)
        yield Runner(model, BatchBuilder(settings, pools, mesh), sampler), weights, pools
    finally:
        dist.destroy_process_group()
