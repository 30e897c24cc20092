"""One rank of a model of any size, on `meta` tensors and torch's fake process group.

Reading a `meta` tensor's value raises, so a step that runs here never waits for its device.
"""

import weakref
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kimi_launch.kernels.suite import load_kernels
from kimi_launch.workers.distributed.group import Group
from kimi_launch.workers.distributed.parallel_state import ParallelState
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.dspark import DSpark
from kimi_launch.workers.model.kimi import KimiModel
from kimi_launch.workers.model.weights import Weights
from kimi_launch.workers.runner.kv_tensors import KVCacheTensors
from kimi_launch.workers.runner.model_runner import ModelRunner
from kimi_launch.workers.runner.sampling.sampler import Sampler
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.spec.weights.drafter import drafter_weights

META = torch.device("meta")


class MemoryTrace(TorchDispatchMode):
    """Counts the bytes of the `meta` tensors that are made under it, for as long as each lives."""

    def __init__(self):
        super().__init__()
        self.live = self.peak = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        given = {id(t.untyped_storage()) for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)}
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta and id(tensor.untyped_storage()) not in given:
                self._add(size := tensor.untyped_storage().nbytes())
                weakref.finalize(tensor.untyped_storage(), self._add, -size)
        return result

    def _add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


@contextmanager
def meta_model(settings, rank=0, symmetric=None, wrap=lambda kernels: kernels):
    """Yields the model, its sampler and its weights. `symmetric` carries the small all-reduces.

    The model is built on `wrap(kernels)`.
    """
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=settings.parallel_config.world_size)
    try:
        context = Group(dist.new_subgroups(settings.parallel_config.dcp_size)[0])
        holders = Group(dist.new_subgroups(settings.parallel_config.num_kv_replicas)[0])
        parallel_state = ParallelState(
            settings.parallel_config,
            rank,
            META,
            world_group=Group(dist.group.WORLD, symmetric),
            dcp_group=context,
            kv_replica_group=holders,
        )
        weights = Weights.allocate(settings, rank, META)
        model = KimiModel(
            ModelContext(settings, parallel_state, wrap(load_kernels(settings.kernels.backends(), META))), weights
        )
        yield model, Sampler(model.ctx), weights
    finally:
        dist.destroy_process_group()


@contextmanager
def meta_rank(settings, pages, rank=0, symmetric=None, **options):
    """Yields the runner, the weights and the pools."""
    with meta_model(settings, rank, symmetric, **options) as (model, sampler, weights):
        pools = KVCacheTensors(settings, pages if isinstance(pages, PoolSizes) else PoolSizes(pages), META)
        dspark = None
        if settings.drafter:
            own = Weights.allocate(settings, rank, META, drafter_weights(settings.drafter))
            dspark = DSpark(model.ctx, settings.drafter, own, model.embedding)
        yield ModelRunner(model, pools, sampler, dspark), weights, pools
