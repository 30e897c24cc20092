"""These types describe a weight: its tensors in the checkpoint, and the share of each that a rank holds."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from kimi_launch.workers.spec.parallel_config import ParallelConfig

Dtype = Literal["bfloat16", "float32", "float8_e4m3fn", "uint8"]
Part = Literal["routed experts", "kda", "mla", "moe", "other", "vision"]

DTYPE_BYTES: dict[Dtype, int] = {"bfloat16": 2, "float32": 4, "float8_e4m3fn": 1, "uint8": 1}

SLAB_VALUES = 2**19  # so many of a matrix's values are rounded to FP8 at a time
_SLAB_VALUE_BYTES = 12  # as read, in FP32 at most; widened; and the device's copy of a strided result


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclass(frozen=True)
class CheckpointTensor:
    """This describes one tensor of a checkpoint, or one for each expert where its name has `{expert}`."""

    name: str
    shape: tuple[int, ...]
    dtype: Dtype = "bfloat16"  # as K3 stores it; any float dtype can stand in for another
    axis: int | None = None  # the axis that ranks split; None if each holds it whole
    granule: int = 1  # a share is a multiple of this along `axis`
    alignment: int = 1  # and is held padded to a multiple of this
    # For a vector that checkpoints reshape or pad: the published form. In any form its first entries count.
    published_shape: tuple[int, ...] | None = None

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.published_shape or self.shape

    @property
    def slab_rows(self) -> int:
        return min(max(SLAB_VALUES // self.shape[1], 1), self.shape[0])

    def share_shape(self, num_shards: int) -> tuple[int, ...]:
        """Returns the shape of every rank's share. Where `axis` does not divide, the last shares end in zeros."""
        if self.axis is None:
            return self.shape
        size = _rounded_up(_rounded_up(self.shape[self.axis], self.granule * num_shards) // num_shards, self.alignment)
        return (*self.shape[: self.axis], size, *self.shape[self.axis + 1 :])

    def share(self, index: int, num_shards: int) -> tuple[slice, ...]:
        """Returns where share `index` lies in the whole tensor."""
        bounds = [slice(0, size) for size in self.shape]
        if self.axis is not None:
            whole = self.shape[self.axis]
            size = _rounded_up(whole, self.granule * num_shards) // num_shards
            bounds[self.axis] = slice(min(index * size, whole), min((index + 1) * size, whole))
        return tuple(bounds)

    def under(self, prefix: str) -> "CheckpointTensor":
        return replace(self, name=prefix + self.name)


@dataclass(frozen=True)
class Scale(CheckpointTensor):
    """A scale is one positive number that a checkpoint may leave out, and which is then 1."""

    shape: tuple[int, ...] = (1,)
    dtype: Dtype = "float32"
    other_names: tuple[str, ...] = ()

    def name_in(self, names: Container[str]) -> str | None:
        """Returns the first of its spellings that a checkpoint has."""
        return next((name for name in (self.name, *self.other_names) if name in names), None)

    def under(self, prefix: str) -> "Scale":
        return replace(self, name=prefix + self.name, other_names=tuple(prefix + name for name in self.other_names))


@dataclass(frozen=True)
class Weight:
    """A weight is a tensor that a rank holds: its shares of `sources`, one below the other.

    Projections of the same input are joined in this way, so that they take one GEMM. Routed experts
    get a leading axis for those of the rank.
    """

    name: str
    part: Part
    sources: tuple[CheckpointTensor, ...]
    experts: int = 0  # in the whole model
    fp8_capable: bool = False  # `fp8_weights` holds it in e4m3, with an FP32 scale for each row

    def num_shards(self, parallel_config: ParallelConfig) -> int:
        return parallel_config.moe_tp_size if self.experts else parallel_config.attn_tp_size

    def row_counts(self, parallel_config: ParallelConfig) -> list[int]:
        return [source.share_shape(self.num_shards(parallel_config))[0] for source in self.sources]

    def held_shape(self, parallel_config: ParallelConfig) -> tuple[int, ...]:
        shape = (
            sum(self.row_counts(parallel_config)),
            *self.sources[0].share_shape(self.num_shards(parallel_config))[1:],
        )
        return (self.experts // parallel_config.ep_size, *shape) if self.experts else shape

    def held_dtype(self, model_dtype: Dtype, fp8_weights: bool = False) -> Dtype:
        if fp8_weights and self.fp8_capable:
            return "float8_e4m3fn"
        stored = self.sources[0].dtype
        return model_dtype if stored == "bfloat16" else stored

    def held_bytes(self, parallel_config: ParallelConfig, model_dtype: Dtype, fp8_weights: bool = False) -> int:
        shape, dtype = self.held_shape(parallel_config), self.held_dtype(model_dtype, fp8_weights)
        row_scales = shape[0] * DTYPE_BYTES["float32"] if dtype == "float8_e4m3fn" else 0
        return math.prod(shape) * DTYPE_BYTES[dtype] + row_scales

    def transit_bytes(self, parallel_config: ParallelConfig, fp8_weights: bool, *, generated: bool) -> int:
        """Returns the most that its load borrows: a share as read or a whole tensor as generated, and a slab."""
        num_shards = 1 if generated else self.num_shards(parallel_config)
        tensor = max(math.prod(source.share_shape(num_shards)) * DTYPE_BYTES[source.dtype] for source in self.sources)
        if not (fp8_weights and self.fp8_capable):
            return tensor
        slab = max(source.slab_rows * source.shape[1] for source in self.sources) * _SLAB_VALUE_BYTES
        return slab + (tensor if generated else 0)

    @property
    def required_sources(self) -> list[CheckpointTensor]:
        return [source for source in self.sources if not isinstance(source, Scale)]

    @property
    def scales(self) -> list[Scale]:
        return [source for source in self.sources if isinstance(source, Scale)]

    def stored_tensors(self) -> Iterator[tuple[str, CheckpointTensor]]:
        """Yields every tensor that a checkpoint must have for this weight, with its full name."""
        sources = self.required_sources
        for expert in range(max(self.experts, 1)):
            for source in sources:
                yield source.name.format(expert=expert), source

    def under(self, held_prefix: str, stored_prefix: str) -> "Weight":
        sources = tuple(source.under(stored_prefix) for source in self.sources)
        return Weight(held_prefix + self.name, self.part, sources, self.experts, self.fp8_capable)
