"""A projection is a linear layer without a bias, in whichever form the rank holds its matrix.

The inventory (`spec/weights/inventory.py`) decides whether it is column-parallel, row-parallel or replicated. A
projection never communicates: a row-parallel one gives a partial sum, which the `LayerCommunicator` completes.
"""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from kimi_launch.kernels.common.cpu.memory import use_huge_pages
from kimi_launch.kernels.dense.dense_linear import DenseLinear
from kimi_launch.kernels.dense.fp8_linear import Fp8Linear, InputBlocks
from kimi_launch.kernels.dense.linear import Dense
from kimi_launch.kernels.dense.sliced_linear import Matrix
from kimi_launch.kernels.suite import CpuKernels
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.weights import Weights


class Projection(Protocol):
    """A projection multiplies its input by this rank's shard of one matrix."""

    @property
    def matrix(self) -> Tensor | None:
        """Returns the shard if it is a plain [out, in] in the model's dtype, which other kernels can read."""

    def __call__(self, x: Tensor, add: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """Maps [rows, in] to [rows, out], plus `add`. The result is `out`, which may be `add`, or is contiguous.

        The rows of all three may be strided.
        """

    def part(self, x: Tensor, outputs: slice) -> Tensor:
        """Returns those columns of the product, perhaps strided, and reads only their part of the matrix."""


@dataclass(frozen=True)
class Fp8Projection:
    """This projection holds its matrix in FP8, with a scale for each output row, or for each of a row's `blocks`."""

    kernel: Fp8Linear
    values: Tensor
    scales: Tensor
    blocks: InputBlocks | None = None
    matrix: None = None

    def __call__(self, x: Tensor, add: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        return self.kernel(x, self.values, self.scales, add, out, self.blocks)

    def part(self, x: Tensor, outputs: slice) -> Tensor:
        return self.kernel(x, self.values[outputs], self.scales[outputs], None, None, self.blocks)


@dataclass(frozen=True)
class CpuProjection:
    """This projection hands its plain matrix to the `dense_linear` operator."""

    kernel: DenseLinear
    matrix: Tensor

    def __call__(self, x: Tensor, add: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        return self.kernel(x, self.matrix, add, out)

    def part(self, x: Tensor, outputs: slice) -> Tensor:
        return self.kernel(x, self.matrix[outputs])

    def fp32(self, x: Tensor) -> Tensor:
        return self.kernel(x, self.matrix, fp32=True)


def plain_projection(ctx: ModelContext, weight: Tensor, *, keep_plain: bool = False) -> Dense | CpuProjection:
    if isinstance(ctx.kernels, CpuKernels):
        use_huge_pages(weight)
        return CpuProjection(ctx.kernels.dense_linear, weight)
    return Dense(weight, keep_plain=keep_plain)


def projection(ctx: ModelContext, weights: Weights, name: str, *, keep_plain: bool = False) -> Projection:
    """With `keep_plain`, a CPU leaves the matrix as `stored_matrix` returns it."""
    if blocks := weights.input_blocks(name):
        return Fp8Projection(ctx.kernels.fp8_linear, weights[name], weights.block_scales(name), blocks)
    if (scales := weights.row_scales(name)) is not None:
        return Fp8Projection(ctx.kernels.fp8_linear, weights[name], scales)
    return plain_projection(ctx, weights[name], keep_plain=keep_plain)


def optional_projection(
    ctx: ModelContext, weights: Weights, name: str, *, keep_plain: bool = False
) -> Projection | None:
    return None if weights.get(name) is None else projection(ctx, weights, name, keep_plain=keep_plain)


def stored_matrix(weights: Weights, name: str) -> Matrix:
    return Matrix(weights[name], weights.row_scales(name))
