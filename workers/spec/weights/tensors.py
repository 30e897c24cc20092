"""These types describe a weight: its tensors in the checkpoint, and the share of each that a rank holds."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.weight_formats import Dtype as Dtype
from kimi_launch.workers.spec.weight_formats import Encoding, Fp8Format

Part = Literal["routed experts", "kda", "mla", "moe", "other", "vision"]

DTYPE_BYTES: dict[Dtype, int] = {"bfloat16": 2, "float32": 4, "float8_e4m3fn": 1, "uint8": 1}

SLAB_VALUES = 2**19  # so many of a matrix's values are rounded to FP8, or widened from it, at a time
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
    # The published form, if checkpoints reshape it. A vector may also be padded, and its first entries count.
    published_shape: tuple[int, ...] | None = None
    encoding: Encoding = "float"
    format: Fp8Format | None = None  # of a quantised projection, which comes with `tile_scales`

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.shape if self.published_shape is None else self.published_shape

    @property
    def stored_bytes(self) -> int:
        return math.prod(self.stored_shape) * DTYPE_BYTES[self.dtype]

    @property
    def tile_scales(self) -> "CheckpointTensor | None":
        """Returns the tensor that has the scales of a quantised projection."""
        if self.format is None:
            return None
        rows, columns = (-(-size // side) for size, side in zip(self.shape, self.format.tile, strict=True))
        return CheckpointTensor(
            f"{self.name}_scale",
            (rows, columns),
            self.format.scale_dtype,
            published_shape=(rows, 1, columns, 1) if self.format.has_unit_axes else None,
            encoding=self.format.scale_encoding,
        )

    def stored_in(self, fp8_format: Fp8Format) -> "CheckpointTensor":
        return replace(self, dtype="float8_e4m3fn", encoding="fp8 values", format=fp8_format)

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
    is_sliced: bool = False  # `sliced_linear` may read it, which takes no scales for blocks of inputs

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

    @property
    def block_size(self) -> int | None:
        """Returns the inputs that share a scale, if it stays in the checkpoint's FP8 since widening would round it."""
        first = self.sources[0].format
        if first is None or first.fits_bfloat16 or not self.fp8_capable or self.is_sliced:
            return None
        return first.tile[1] if all(source.format == first for source in self.sources) else None

    @property
    def rounded_sources(self) -> list[CheckpointTensor]:
        """Returns the quantised sources that are widened, though BF16 cannot hold their values."""
        return [] if self.block_size else [s for s in self.sources if s.format and not s.format.fits_bfloat16]

    def is_fp8_projection(self, fp8_weights: bool) -> bool:
        """Tells whether `fp8_linear` multiplies by it."""
        return self.block_size is not None or (fp8_weights and self.fp8_capable)

    def held_dtype(self, model_dtype: Dtype, fp8_weights: bool = False) -> Dtype:
        if self.is_fp8_projection(fp8_weights):
            return "float8_e4m3fn"
        first = self.sources[0]
        return model_dtype if first.dtype == "bfloat16" or first.format else first.dtype

    def held_scales_shape(self, parallel_config: ParallelConfig, fp8_weights: bool) -> tuple[int, ...] | None:
        """Returns the shape of an FP8 projection's FP32 scales. Each row has its own, for cutting and joining."""
        if not self.is_fp8_projection(fp8_weights):
            return None
        rows, columns = self.held_shape(parallel_config)
        if (size := self.block_size) is None:
            return (rows,)
        widest_offset = max(
            self.block_offset(parallel_config, rank) for rank in range(self.num_shards(parallel_config))
        )
        return rows, -(-(widest_offset + columns) // size)

    def block_offset(self, parallel_config: ParallelConfig, rank: int) -> int:
        """Returns how far into its first block the rank's share of the inputs starts."""
        num_shards = self.num_shards(parallel_config)
        start: int = self.sources[0].share(rank % num_shards, num_shards)[1].start
        return start % (self.block_size or 1)

    def held_bytes(self, parallel_config: ParallelConfig, model_dtype: Dtype, fp8_weights: bool = False) -> int:
        values = math.prod(self.held_shape(parallel_config)) * DTYPE_BYTES[self.held_dtype(model_dtype, fp8_weights)]
        scales = self.held_scales_shape(parallel_config, fp8_weights)
        return values + (math.prod(scales) * DTYPE_BYTES["float32"] if scales else 0)

    def transit_bytes(self, parallel_config: ParallelConfig, fp8_weights: bool, *, generated: bool) -> int:
        """Returns the most that its load borrows: a share as read or a whole tensor as generated, and a slab."""
        num_shards = 1 if generated else self.num_shards(parallel_config)
        tensor = max(math.prod(source.share_shape(num_shards)) * DTYPE_BYTES[source.dtype] for source in self.sources)
        is_quantised = any(source.format for source in self.sources)
        if generated and (is_quantised or self.sources[0].dtype == "float8_e4m3fn"):
            tensor *= 3  # e4m3 is drawn in BF16
        if not (is_quantised or (fp8_weights and self.fp8_capable)):
            return tensor
        slab = max(source.slab_rows * source.shape[1] for source in self.sources) * _SLAB_VALUE_BYTES
        return slab + (tensor if generated or is_quantised else 0)

    @property
    def stored_bytes(self) -> int:
        """Returns the size of the tensors that a checkpoint must have for it."""
        return sum(source.stored_bytes for source in self.required_sources) * max(self.experts, 1)

    @property
    def required_sources(self) -> list[CheckpointTensor]:
        own = [source for source in self.sources if not isinstance(source, Scale)]
        return own + [scales for source in own if (scales := source.tile_scales)]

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
        return Weight(held_prefix + self.name, self.part, sources, self.experts, self.fp8_capable, self.is_sliced)
