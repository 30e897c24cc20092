"""A dummy rank stands in for a real one. It has a few layers at the real shapes, random weights and no peers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from kimi_launch.kernels.suite import Kernels
from kimi_launch.workers.distributed.group import Group
from kimi_launch.workers.distributed.parallel_state import ParallelState
from kimi_launch.workers.model.build import build_models
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.layers.embedding import VocabShard
from kimi_launch.workers.model.loader.random_weights import fill_share_randomly
from kimi_launch.workers.model.weights import Weights, WeightShard
from kimi_launch.workers.runner.kv_tensors import KVCacheTensors
from kimi_launch.workers.runner.model_runner import ModelRunner
from kimi_launch.workers.runner.sampling.sampler import Sampler
from kimi_launch.workers.spec.memory.kv_cache import layer_cache_specs
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.spec.parallel_config import Axis, ParallelConfig
from kimi_launch.workers.spec.settings import EngineSettings

T = TypeVar("T")

ROW_SCALE = 0.25  # of an FP8 cache; at 1 a kernel could ignore it
# Powers of two for the experts' gate, up and down. SiTU's caps are 4 and 25, and values near 1 would not show them.
_SITU_GAINS = {".w1.": 2, ".w3.": 4, ".w2.": -6}
_STATE_SPREAD = 0.1  # about that of a real KDA state; MLA rows are normalised


class FakeGroup(Group):
    """A fake group has a real group's size, and gives results of the right shapes from this rank's data alone."""

    def __init__(self, size: int, rank: int) -> None:
        super().__init__()
        self.size, self.rank = size, rank

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        return x.expand(self.size, *x.shape).contiguous()

    def all_gather_rows(self, x: Tensor, sizes: Sequence[int]) -> Tensor:
        if min(sizes) == max(sizes):
            return super().all_gather_rows(x, sizes)
        return x[torch.arange(sum(sizes), device=x.device) % len(x)]

    def reduce_scatter_rows(self, x: Tensor, sizes: Sequence[int]) -> Tensor:
        return x.narrow(0, sum(sizes[: self.rank]), sizes[self.rank]).clone()

    def all_to_all(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        if list(sent) != list(received):
            raise ValueError("a dummy rank's peers take as many tokens as it does")
        return x

    def broadcast(self, x: Tensor, source: int = 0) -> Tensor:
        return x if source == self.rank else x.zero_()

    def gather_objects(self, value: T) -> list[T]:
        return [value] * self.size


def fake_parallel_state(
    parallel_config: ParallelConfig, rank: int, device: torch.device, group: Callable[[int, int], FakeGroup] = FakeGroup
) -> ParallelState:
    """Returns the state of that rank, or of the one in its place if the config has only the first stage."""
    rank %= parallel_config.world_size

    def along(axis: Axis, make: Callable[[int, int], FakeGroup] = FakeGroup) -> Group:
        ranks = parallel_config.group_of(rank, axis)
        return make(len(ranks), ranks.index(rank))

    return ParallelState.with_groups(parallel_config, rank, device, partial(along, make=group), along)


def few_layers(settings: EngineSettings) -> EngineSettings:
    """Keeps one stage with a layer of each kind and one of the drafter's, and no checkpoint, tower or host tier."""
    model, drafter = settings.model, settings.drafter
    layers, are_dense, formats = zip(*dict.fromkeys(map(model.layer_kind, range(len(model.layer_types)))), strict=True)
    return replace(
        settings.as_one_stage(),
        model=replace(
            model,
            layer_types=layers,
            first_k_dense_replace=sum(are_dense),
            projection_formats=formats if model.projection_formats else (),
            vision=None,
        ),
        checkpoint=None,
        drafter=drafter
        and replace(
            drafter, num_hidden_layers=1, target_layer_ids=(len(layers) - 1,), target_num_hidden_layers=len(layers)
        ),
        drafter_checkpoint=None,
        host_cache_size=0,
    )


@dataclass(frozen=True)
class DummyRank:
    """A dummy rank is a model of a few layers with its caches, whose `runner` takes steps as a real rank's does."""

    ctx: ModelContext
    weights: Weights
    kv_tensors: KVCacheTensors
    runner: ModelRunner

    @classmethod
    def build(
        cls, ctx: ModelContext, sizes: PoolSizes, wrap: Callable[[Kernels], Kernels] | None = None
    ) -> "DummyRank":
        """`ctx` has settings from `few_layers` and a `fake_parallel_state`. The model is built on `wrap(ctx.kernels)`.

        The pools hold finite noise, so any slot can decode at any position once its page table is filled.
        """
        ctx = replace(ctx, kernels=wrap(ctx.kernels)) if wrap else ctx
        model, weights, dspark = build_models(ctx, lambda weights, _: _fill_weights(weights, ctx))
        kv_tensors = KVCacheTensors(ctx.settings, sizes, ctx.parallel_state.device)
        _fill_with_noise(kv_tensors, ctx)
        return cls(ctx, weights, kv_tensors, ModelRunner(model, kv_tensors, Sampler(ctx), dspark))

    def own_pages(self, first: int, count: int) -> list[int]:
        """Returns the replica's numbers for this rank's pages from `first` on. Page 0 is reserved."""
        dcp_group = self.ctx.parallel_state.dcp_group
        return [page * dcp_group.size + dcp_group.rank for page in range(first, first + count)]

    def token_ids(self, count: int, seed: int = 0) -> list[int]:
        return own_token_ids(self.ctx, count, seed)


def own_token_ids(ctx: ModelContext, count: int, seed: int) -> list[int]:
    """Draws from this rank's shard of the vocabulary, since nobody supplies the other embeddings."""
    ids = VocabShard(ctx).ids
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(min(ids.start, ids.stop - 1), ids.stop, (count,), generator=generator).tolist()


def _fill_weights(weights: Weights, ctx: ModelContext) -> None:
    """Each shard is drawn as if it were a whole tensor, which keeps activations their size without an all-reduce."""
    for shard in weights.shares():
        _fill_randomly(shard)
        if ctx.config.situ_caps:
            _reach_the_caps(shard)
    for _, scale in weights.scales():
        scale.fill_(ROW_SCALE)


def _reach_the_caps(shard: WeightShard) -> None:
    gain = next((gain for matrix, gain in _SITU_GAINS.items() if matrix in shard.name), 0)
    if gain and shard.stored.encoding == "mxfp4 exponents":
        shard.target.copy_((shard.target.int() + gain).clamp_(min=0))
    elif gain and shard.stored.encoding in ("float", "global scale", "global divisor"):
        shard.target.mul_(2.0**gain)


def _fill_randomly(shard: WeightShard) -> None:
    shape = tuple(bound.stop - bound.start for bound in shard.bounds)
    stored = replace(shard.stored, shape=shape, published_shape=None)
    fill_share_randomly(shard._replace(stored=stored, bounds=tuple(slice(0, size) for size in shape)))
    if shard.block_scales is not None:  # A share that starts inside a block may touch one more than was drawn.
        shard.block_scales[:, -1] = shard.block_scales[:, 0]


def _fill_with_noise(kv_tensors: KVCacheTensors, ctx: ModelContext) -> None:
    generator = torch.Generator(ctx.parallel_state.device).manual_seed(0)
    for layer, spec in enumerate(layer_cache_specs(ctx.settings)):
        spread = _STATE_SPREAD if spec.kind == "mamba" else 1.0
        for array in (*kv_tensors.arrays[layer], *kv_tensors.records.get(layer, ())):
            array.copy_(torch.empty_like(array, dtype=torch.bfloat16).normal_(0.0, spread, generator=generator))
