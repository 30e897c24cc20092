"""A matrix for each head: what takes MLA's decode queries into the latent space, and its outputs back."""

from typing import Protocol

from torch import Tensor


class HeadProduct(Protocol):
    def __call__(self, x: Tensor, matrices: Tensor, gate: Tensor | None = None) -> Tensor:
        """Multiply each head's first `in` columns by its matrix. The others follow the product, unchanged.

        x:        [rows, heads, in + kept]; only columns need be contiguous
        matrices: [heads, in, out], with any strides
        gate:     [rows, heads * out], whose sigmoid multiplies the product; rows may be strided

        Returns [rows, heads, out + kept] in the dtype of `x`. Its columns are contiguous.
        """
