"""The `dense_linear` operator is the product with a plain matrix. A GPU has no use for it, and calls cuBLAS."""

from typing import Protocol

from torch import Tensor


class DenseLinear(Protocol):
    """This operator multiplies activations by a weight of their own dtype."""

    def __call__(
        self, x: Tensor, weight: Tensor, add: Tensor | None = None, out: Tensor | None = None, fp32: bool = False
    ) -> Tensor:
        """Returns `x @ weight.T + add`, in the dtype of `x`. With `fp32` it is not rounded, and has no `add` or `out`.

        x:        [rows, in]
        weight:   [out, in], contiguous
        add, out: [rows, out], and may be one tensor. The rows of these and of `x` may be strided
        """
