"""A rank's weights are allocated once from the inventory, filled in place, and looked up by name."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.weights.inventory import stage_weights
from kimi_launch.workers.spec.weights.tensors import CheckpointTensor, Dtype, Scale, Weight

_ROW_SCALES = ".row_scales"  # follows the name of an FP8 matrix, to name its scales


def torch_dtype(name: Dtype) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


class WeightShard(NamedTuple):
    """A weight shard is one rank's share of one checkpoint tensor, with the place where the rank holds it."""

    name: str
    stored: CheckpointTensor
    bounds: tuple[slice, ...]  # in the checkpoint's tensor
    target: Tensor  # may be larger than `bounds`; the rest is padding
    row_scales: Tensor | None = None  # only if `target` is in FP8

    @property
    def nbytes(self) -> int:
        return self.target.nbytes + (0 if self.row_scales is None else self.row_scales.nbytes)

    def fill(self, values: Tensor) -> None:
        if values.shape != self.target.shape:
            self.target.zero_()
        self.target[tuple(slice(size) for size in values.shape)] = values


@dataclass(frozen=True)
class Weights:
    """This table holds all of a rank's weight tensors by name. A layer gets a view of it, `under` its own prefix."""

    parallel_config: ParallelConfig
    rank: int
    device: torch.device
    specs: dict[str, Weight]
    tensors: dict[str, Tensor]
    prefix: str = ""

    @classmethod
    def allocate(
        cls, settings: EngineSettings, rank: int, device: torch.device, inventory: Iterable[Weight] | None = None
    ) -> "Weights":
        """Allocates the stage's share of the target, or else `inventory`. The tensors are left uninitialised."""
        specs = {weight.name: weight for weight in (stage_weights(settings.stage) if inventory is None else inventory)}
        tensors = {
            name: torch.empty(
                weight.held_shape(settings.parallel_config),
                dtype=torch_dtype(weight.held_dtype(settings.dtype, settings.fp8_weights)),
                device=device,
            )
            for name, weight in specs.items()
        }
        tensors |= {
            name + _ROW_SCALES: torch.empty(len(values), dtype=torch.float32, device=device)
            for name, values in tensors.items()
            if values.dtype == torch.float8_e4m3fn
        }
        return cls(settings.parallel_config, rank, device, specs, tensors)

    @property
    def nbytes(self) -> int:
        return sum(tensor.untyped_storage().nbytes() for tensor in self.tensors.values())

    def under(self, prefix: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{prefix}.")

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[self.prefix + name]

    def get(self, name: str) -> Tensor | None:
        """Returns a weight that only some configs have, or None."""
        return self.tensors.get(self.prefix + name)

    def row_scales(self, name: str) -> Tensor | None:
        """Returns the scales of a matrix that is held in FP8, or None for any other."""
        return self.get(name + _ROW_SCALES)

    def sections(self, name: str) -> list[int]:
        """Returns the output widths of the projections that were merged into one weight."""
        return self.specs[self.prefix + name].row_counts(self.parallel_config)

    def scales(self) -> Iterator[tuple[Scale, Tensor]]:
        """Yields each scale of an FP8 KV cache, with the tensor that holds it."""
        return ((scale, self.tensors[name]) for name, weight in self.specs.items() for scale in weight.scales)

    def shares(self) -> Iterator[WeightShard]:
        """Yields this rank's shard of every checkpoint tensor except the KV cache's scales."""
        for name, weight in self.specs.items():
            if weight.scales:
                continue
            num_shards, rows = weight.num_shards(self.parallel_config), weight.row_counts(self.parallel_config)
            bounds = [source.share(self.rank % num_shards, num_shards) for source in weight.sources]
            held, scales = self.tensors[name], self.tensors.get(name + _ROW_SCALES)
            row_scales = [None] * len(rows) if scales is None else scales.split(rows)
            experts = self.parallel_config.experts_of(self.rank, weight.experts) if weight.experts else [0]
            for expert, matrix in zip(experts, held if weight.experts else [held], strict=True):
                for source, where, target, own in zip(
                    weight.sources, bounds, matrix.split(rows), row_scales, strict=True
                ):
                    yield WeightShard(source.name.format(expert=expert), source, where, target, own)
