"""One rank of a model of any size, on `meta` tensors and torch's fake process group.

Reading a `meta` tensor's value raises, so a step that runs here never waits for its device.
"""

import weakref
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kimi_launch.kernels.suite import load_kernels
from kimi_launch.workers.distributed.group import Group
from kimi_launch.workers.distributed.parallel_state import ParallelState
from kimi_launch.workers.distributed.pipeline_group import PipelineGroup
from kimi_launch.workers.model.build import build_models
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.runner.kv_tensors import KVCacheTensors
from kimi_launch.workers.runner.model_runner import ModelRunner
from kimi_launch.workers.runner.sampling.sampler import Sampler
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.startup.dummy_rank import FakeGroup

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


def state_in_fake_world(layout, rank, device, symmetric=None):
    """Torch's fake process group carries its tensors. On the host, the other ranks say whatever this one does."""

    @cache
    def group_of(ranks):
        return Group(dist.new_group(list(ranks)))

    def along(axis):
        return group_of(layout.group_of(rank, axis))

    def on_host(axis):
        return FakeGroup(along(axis).size, along(axis).rank)

    along("attn_tp").symmetric = symmetric
    state = ParallelState.with_groups(layout, rank, device, along, on_host)
    return replace(state, pp_group=PipelineGroup(along("pp").handle))


@contextmanager
def _meta_models(settings, rank, symmetric, wrap):
    settings = settings.for_rank(rank)
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=settings.parallel_config.world_size)
    try:
        parallel_state = state_in_fake_world(settings.parallel_config, rank, META, symmetric)
        kernels = wrap(load_kernels(settings.kernels.backends(), META))
        yield build_models(ModelContext(settings, parallel_state, kernels), lambda *_: None)
    finally:
        dist.destroy_process_group()


@contextmanager
def meta_model(settings, rank=0, symmetric=None, wrap=lambda kernels: kernels):
    """Yields the model, its sampler and its weights. `symmetric` carries the small all-reduces.

    The model is built on `wrap(kernels)`.
    """
    with _meta_models(settings, rank, symmetric, wrap) as (model, weights, _):
        yield model, Sampler(model.ctx), weights


@contextmanager
def meta_rank(settings, pages, rank=0, symmetric=None, wrap=lambda kernels: kernels):
    """Yields the runner, the weights and the pools."""
    with _meta_models(settings, rank, symmetric, wrap) as (model, weights, dspark):
        pools = KVCacheTensors(model.ctx.settings, pages if isinstance(pages, PoolSizes) else PoolSizes(pages), META)
        yield ModelRunner(model, pools, Sampler(model.ctx), dspark), weights, pools
