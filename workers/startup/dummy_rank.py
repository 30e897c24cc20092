"""A stand-in for one rank: a few layers at its real shapes, with random weights and no peers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from kimi_launch.kernels.registry.suite import Kernels
from kimi_launch.workers.distributed.group import Group
from kimi_launch.workers.distributed.parallel_state import Mesh
from kimi_launch.workers.model.context import Rig
from kimi_launch.workers.model.dspark import DSpark
from kimi_launch.workers.model.kimi import Decoder
from kimi_launch.workers.model.layers.embedding import VocabularyShare
from kimi_launch.workers.model.loader.quantising import fill_in_fp8
from kimi_launch.workers.model.loader.random_weights import random_tensor
from kimi_launch.workers.model.weights import Share, Weights
from kimi_launch.workers.runner.kv_tensors import Pools
from kimi_launch.workers.runner.model_runner import Runner
from kimi_launch.workers.runner.sampling.sampler import Sampler
from kimi_launch.workers.spec.drafter_config import drafter_weights
from kimi_launch.workers.spec.memory.kv_cache import layer_cache_specs
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.spec.parallel_config import Layout
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.weights.inventory import checkpoint_weights
from kimi_launch.workers.spec.weights.tensors import Weight

T = TypeVar("T")

ROW_SCALE = 0.25  # of an FP8 cache; at 1 a kernel could ignore it
_STATE_SPREAD = 0.1  # about that of a real KDA state; MLA rows are normalised


class LoneGroup(Group):
    """Has a real group's size and gives its shapes, from this rank's data alone."""

    def __init__(self, size: int, rank: int) -> None:
        super().__init__()
        self.size, self.rank = size, rank

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        return x.expand(self.size, *x.shape).contiguous()

    def all_to_all(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        if list(sent) != list(received):
            raise ValueError("a specimen's peers take as many tokens as it does")
        return x

    def broadcast(self, x: Tensor, source: int = 0) -> Tensor:
        return x if source == self.rank else x.zero_()

    def gather_objects(self, value: T) -> list[T]:
        return [value] * self.size


def lone_mesh(
    layout: Layout, rank: int, device: torch.device, group: Callable[[int, int], LoneGroup] = LoneGroup
) -> Mesh:
    owners = layout.context_ranks
    return Mesh(
        layout,
        rank,
        device,
        world=group(layout.ranks, rank),
        host=LoneGroup(layout.ranks, rank),
        context=group(owners, rank % owners),
        holders=group(layout.page_holders, rank % layout.replica_ranks // owners),
    )


def few_layers(settings: EngineSettings) -> EngineSettings:
    """One layer of each kind that the model has and one of its drafter's, with no checkpoint, tower or host tier."""
    model, drafter = settings.model, settings.drafter
    dense = tuple(dict.fromkeys(model.layers[: model.dense_layers]))
    layers = (*dense, *dict.fromkeys(model.layers[model.dense_layers :]))
    return replace(
        settings,
        model=replace(model, layers=layers, dense_layers=len(dense), vision=None),
        checkpoint=None,
        drafter=drafter and replace(drafter, layers=1, taps=(len(layers) - 1,), target_layers=len(layers)),
        drafter_checkpoint=None,
        host_cache_bytes=0,
    )


@dataclass(frozen=True)
class Specimen:
    """Drive it with `runner.run(plan)`. Under DEP a plan's `rank_tokens` must all be equal."""

    rig: Rig
    weights: Weights
    pools: Pools
    runner: Runner

    @classmethod
    def build(cls, rig: Rig, sizes: PoolSizes, wrap: Callable[[Kernels], Kernels] | None = None) -> "Specimen":
        """`rig` has settings from `few_layers` and a `lone_mesh`. The model is built on `wrap(rig.kernels)`.

        The pools hold finite noise, so any slot can decode at any position once it has been granted pages.
        """
        rig = replace(rig, kernels=wrap(rig.kernels)) if wrap else rig
        settings, drafter = rig.settings, rig.settings.drafter
        weights = _random_weights(rig, checkpoint_weights(settings.model))
        model = Decoder(rig, weights)
        dspark = None
        if drafter:
            dspark = DSpark(rig, drafter, _random_weights(rig, drafter_weights(drafter)), model.vocabulary)
        pools = Pools(settings, sizes, rig.mesh.device)
        _fill_with_noise(pools, rig)
        return cls(rig, weights, pools, Runner(model, pools, Sampler(rig), dspark))

    def own_pages(self, first: int, count: int) -> list[int]:
        """The replica's numbers for this rank's pages from `first` on. Page 0 is reserved."""
        context = self.rig.mesh.context
        return [page * context.size + context.rank for page in range(first, first + count)]

    def token_ids(self, count: int, seed: int = 0) -> list[int]:
        return own_token_ids(self.rig, count, seed)


def own_token_ids(rig: Rig, count: int, seed: int) -> list[int]:
    """Draws from this rank's share of the vocabulary, since nobody supplies the other embeddings."""
    ids = VocabularyShare(rig).ids
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(min(ids.start, ids.stop - 1), ids.stop, (count,), generator=generator).tolist()


def _random_weights(rig: Rig, inventory: Iterable[Weight]) -> Weights:
    """Each share is drawn as if it were a whole tensor, which keeps activations their size without an all-reduce."""
    weights = Weights.allocate(rig.settings, rig.mesh.rank, rig.mesh.device, inventory)
    for share in weights.shares():
        _fill_randomly(share)
    for _, scale in weights.scales():
        scale.fill_(ROW_SCALE)
    return weights


def _fill_randomly(share: Share) -> None:
    shape, device = tuple(bound.stop - bound.start for bound in share.bounds), share.target.device
    stored = replace(share.stored, shape=shape, published_shape=None)
    values = torch.zeros(shape, device=device) if 0 in shape else random_tensor(share.name, stored, device)
    if share.row_scales is None:
        share.fill(values)
    elif 0 in shape:
        share.target.zero_()
        share.row_scales.fill_(1.0)
    else:
        whole = share._replace(stored=stored, bounds=tuple(slice(0, size) for size in shape))
        fill_in_fp8(whole, share.row_scales, lambda rows: values[rows])


def _fill_with_noise(pools: Pools, rig: Rig) -> None:
    generator = torch.Generator(rig.mesh.device).manual_seed(0)
    for layer, spec in enumerate(layer_cache_specs(rig.settings)):
        spread = _STATE_SPREAD if spec.kind == "mamba" else 1.0
        for array in (*pools.arrays[layer], *pools.records.get(layer, ())):
            array.copy_(torch.empty_like(array, dtype=torch.bfloat16).normal_(0.0, spread, generator=generator))
