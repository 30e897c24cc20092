"""A weight format declares the tensors in which a checkpoint stores a matrix, and what their entries mean.

The inventory lists tensors from these declarations, and the loader and the random weights go by each one's `Encoding`.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from kimi_launch.kernels.registry.expert_kernels import NVFP4_GROUP, ExpertsFormat
from kimi_launch.kernels.registry.support import MXFP4_GROUP

Dtype = Literal["bfloat16", "float32", "float8_e4m3fn", "uint8"]
Encoding = Literal[
    "float",  # plain values
    "fp4 pairs",  # two E2M1 values to a byte, the low nibble first
    "mxfp4 exponents",  # a byte stands for 2^(byte - 127)
    "nvfp4 scales",
    "global scale",  # multiplies a whole matrix
    "global divisor",  # divides it, and is held as its reciprocal
    "fp8 values",
    "fp8 scales",
    "mxfp8 exponents",  # as for MXFP4
]


class ExpertArray(NamedTuple):
    """An array is one of the tensors that make up an expert's matrix."""

    held_suffix: str  # follows `gate_up` or `down` in a rank's name for it
    stored_name: str  # follows the module's name in the checkpoint
    dtype: Dtype
    encoding: Encoding
    inputs: int | None  # that one entry covers; None for one number that covers the matrix


@dataclass(frozen=True)
class ExpertFormat:
    """The routed experts are held and multiplied in the format in which they are stored."""

    name: ExpertsFormat  # as the kernels know it
    arrays: tuple[ExpertArray, ...]

    @property
    def granule(self) -> int:
        """Returns the inputs that share a scale, and which ranks therefore never split."""
        return max(array.inputs or 1 for array in self.arrays)


@dataclass(frozen=True)
class Fp8Format:
    """A projection is stored as an e4m3 `weight`, and a `weight_scale` for each tile. Edge tiles may be partial."""

    name: str  # ModelOpt's `quant_algo`
    tile: tuple[int, int]  # outputs and inputs
    scale_dtype: Dtype
    scale_encoding: Encoding
    fits_bfloat16: bool  # Widening it rounds nothing, since its scales are powers of two.
    has_unit_axes: bool = False  # Its scales are published as [outputs, 1, inputs, 1].


PLAIN = ExpertFormat("plain", (ExpertArray("", "weight", "bfloat16", "float", 1),))
MXFP4 = ExpertFormat(
    "mxfp4",
    (
        ExpertArray("", "weight_packed", "uint8", "fp4 pairs", 2),
        ExpertArray("_scales", "weight_scale", "uint8", "mxfp4 exponents", MXFP4_GROUP),
    ),
)
MODELOPT_NVFP4 = ExpertFormat(
    "nvfp4",
    (
        ExpertArray("", "weight", "uint8", "fp4 pairs", 2),
        ExpertArray("_scales", "weight_scale", "float8_e4m3fn", "nvfp4 scales", NVFP4_GROUP),
        ExpertArray("_global_scales", "weight_scale_2", "float32", "global scale", None),
    ),
)
COMPRESSED_NVFP4 = ExpertFormat(
    "nvfp4",
    (
        ExpertArray("", "weight_packed", "uint8", "fp4 pairs", 2),
        ExpertArray("_scales", "weight_scale", "float8_e4m3fn", "nvfp4 scales", NVFP4_GROUP),
        ExpertArray("_global_scales", "weight_global_scale", "float32", "global divisor", None),
    ),
)

BLOCK_FP8 = Fp8Format("FP8_PB_WO", (128, 128), "float32", "fp8 scales", fits_bfloat16=False, has_unit_axes=True)
MXFP8 = Fp8Format("MXFP8", (1, 32), "uint8", "mxfp8 exponents", fits_bfloat16=True)

# These give the format of each of a layer's quantised projections, by its module's name within the layer.
# They are sorted, since a self-check is remembered by the settings' `repr`.
LayerFormats = tuple[tuple[str, Fp8Format], ...]
