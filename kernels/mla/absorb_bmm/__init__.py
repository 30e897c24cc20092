"""The `head_product` operator is the batched matrix product of MLA's weight absorption (`W_UK` and `W_UV`)."""

from typing import Protocol

from torch import Tensor


class HeadProduct(Protocol):
    """This operator takes MLA's decode queries into the latent space, and its outputs back, by a matrix a head."""

    def __call__(
        self, x: Tensor, matrices: Tensor, gate: Tensor | None = None, rotations: Tensor | None = None
    ) -> Tensor:
        """Multiplies each head's first `in` columns by its matrix. The others follow the product.

        x:         [rows, heads, in + kept]; only columns need be contiguous
        matrices:  [heads, in, out], with any strides
        gate:      [rows, heads * out], whose sigmoid multiplies the product; rows may be strided
        rotations: FP32 [rows, kept], contiguous, by which `rotary.rotate` turns the kept columns

        Returns [rows, heads, out + kept] in the dtype of `x`. Its columns are contiguous.
        """
