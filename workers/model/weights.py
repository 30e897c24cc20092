"""A rank's weights are allocated once from the inventory, filled in place, and looked up by name."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_launch.kernels.dense.fp8_linear import InputBlocks
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.weights.inventory import stage_weights
from kimi_launch.workers.spec.weights.tensors import CheckpointTensor, Dtype, Scale, Weight

_ROW_SCALES = ".row_scales"  # follows the name of an FP8 matrix, to name its scales
_BLOCK_SCALES = ".block_scales"  # does so for one in block FP8


def torch_dtype(name: Dtype) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


class WeightShard(NamedTuple):
    """A weight shard is one rank's share of one checkpoint tensor, with the place where the rank holds it."""

    name: str
    stored: CheckpointTensor
    bounds: tuple[slice, ...]  # in the checkpoint's tensor
    target: Tensor  # may be larger than `bounds`; the rest is padding
    row_scales: Tensor | None = None  # only if `fp8_weights` rounds `target`
    block_scales: Tensor | None = None  # only if `target` stays in block FP8

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.target, self.row_scales, self.block_scales) if each is not None)

    def of_rows(self, held: slice) -> "WeightShard":
        """Returns the shard of some of its rows, counted from its first."""
        first = self.bounds[0].start
        return self._replace(
            bounds=(slice(first + held.start, first + held.stop), *self.bounds[1:]),
            target=self.target[held],
            row_scales=None if self.row_scales is None else self.row_scales[held],
            block_scales=None if self.block_scales is None else self.block_scales[held],
        )

    def fill_padding(self) -> None:
        """Comes before the values. A rank may also touch fewer blocks than it has scales for."""
        if tuple(bound.stop - bound.start for bound in self.bounds) != self.target.shape:
            self.target.zero_()
        for scales in (self.row_scales, self.block_scales):
            if scales is not None:
                scales.fill_(1.0)

    def fill(self, values: Tensor) -> None:
        self.fill_padding()
        held = values.reciprocal() if self.stored.encoding == "global divisor" else values
        self.target[tuple(slice(size) for size in values.shape)] = held


@dataclass(frozen=True)
class Weights:
    """This table holds all of a rank's weight tensors by name. A layer gets a view of it, `under` its own prefix."""

    parallel_config: ParallelConfig
    rank: int
    device: torch.device
    specs: dict[str, Weight]
    tensors: dict[str, Tensor]
    prefix: str = ""
    arranged: bool = False  # They come from a holder: an earlier rank has filled them, and built its layers on them.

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
        for name, weight in specs.items():
            if shape := weight.held_scales_shape(settings.parallel_config, settings.fp8_weights):
                suffix = _BLOCK_SCALES if weight.block_size else _ROW_SCALES
                tensors[name + suffix] = torch.empty(shape, dtype=torch.float32, device=device)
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
        """Returns the scales of a matrix that `fp8_weights` has rounded, or None for any other."""
        return self.get(name + _ROW_SCALES)

    def input_blocks(self, name: str) -> InputBlocks | None:
        """Returns where the scales change along the inputs of a matrix in block FP8, or None for any other."""
        weight = self.specs[self.prefix + name]
        if weight.block_size is None:
            return None
        return InputBlocks(weight.block_size, weight.block_offset(self.parallel_config, self.rank))

    def block_scales(self, name: str) -> Tensor:
        return self[name + _BLOCK_SCALES]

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
            held = self.tensors[name]
            all_scales = (self.tensors.get(name + suffix) for suffix in (_ROW_SCALES, _BLOCK_SCALES))
            scales = [[None] * len(rows) if each is None else each.split(rows) for each in all_scales]
            experts = self.parallel_config.experts_of(self.rank, weight.experts) if weight.experts else [0]
            for expert, matrix in zip(experts, held if weight.experts else [held], strict=True):
                for source, where, *places in zip(weight.sources, bounds, matrix.split(rows), *scales, strict=True):
                    yield WeightShard(source.name.format(expert=expert), source, where, *places)
