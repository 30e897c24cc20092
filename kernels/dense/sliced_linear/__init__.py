"""The `sliced_linear` operator is a row-parallel product with matrices that every rank holds whole."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor


class Matrix(NamedTuple):
    """A matrix is contiguous [out, in], in the activations' dtype or in e4m3 with a scale for each row."""

    values: Tensor
    scales: Tensor | None = None  # FP32 [out]

    def rows(self, rows: slice) -> "Matrix":
        return Matrix(self.values[rows], None if self.scales is None else self.scales[rows])


class InputNorm(NamedTuple):
    """This RMSNorm applies to whole rows, before they are sliced."""

    weight: Tensor
    eps: float


class SlicedLinear(Protocol):
    """This operator gives a rank's term of a product of a few rows, and reads only that slice of the matrices."""

    def __call__(
        self,
        x: Tensor,
        matrices: Sequence[Matrix],
        inputs: range,
        out: Tensor,
        norm: InputNorm | None = None,
        add: Tensor | None = None,
    ) -> Tensor:
        """Multiplies these `inputs` of `x` by the same columns of each matrix, and returns `out`.

        x:        [rows, in]; rows may be strided
        matrices: one or two. Their products lie side by side
        inputs:   may be empty, which gives zeros
        out, add: [rows, all matrices' outputs], contiguous, and may be one tensor. `out` may be FP32
        """
