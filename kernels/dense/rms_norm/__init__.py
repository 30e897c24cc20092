"""The `row_norm` operator is RMSNorm."""

from typing import Protocol

from torch import Tensor


class RowNorm(Protocol):
    """This operator normalises some columns of a wider matrix, which torch's own would first copy out on a GPU."""

    def __call__(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Maps [tokens, width], whose rows may be strided, to a new tensor of that shape and dtype."""
