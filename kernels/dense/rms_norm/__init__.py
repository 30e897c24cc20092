"""An RMSNorm of some columns of a wider matrix, which torch's own would first copy out on a GPU."""

from typing import Protocol

from torch import Tensor


class RowNorm(Protocol):
    def __call__(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """[tokens, width], whose rows may be strided, to a new tensor of that shape and dtype."""
