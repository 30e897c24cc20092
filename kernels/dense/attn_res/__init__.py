"""A block's input: the residual add, the attention-residual mix and the norm after it, in one pass."""

from typing import NamedTuple, Protocol

from torch import Tensor


class Mix(NamedTuple):
    """Earlier snapshots of the running sum, and the weights that score them."""

    block_residuals: Tensor  # [rows, tokens, hidden], at least one row; a strided view of the bank
    norm: Tensor  # [hidden]
    proj: Tensor  # [hidden]


class ResidualMix(Protocol):
    def __call__(self, running: Tensor, update: Tensor | None, mix: Mix | None, norm: Tensor, eps: float) -> Tensor:
        """Add `update` to `running` in place, mix that with the snapshots, and apply an RMSNorm.

        The mix is the sum of the snapshots and the running sum, weighted by a softmax of
        `proj . RMSNorm(v)`, in FP32. Without `mix` this is the usual add and norm.

        running: [tokens, hidden], contiguous
        update:  [tokens, hidden]; rows may be strided

        Returns a new [tokens, hidden] tensor in the dtype of `running`.
        """
