"""The `residual_mix` operator computes attention residuals (AttnRes), fused with the residual add and the RMSNorm.

Without block residuals it is vLLM's `fused_add_rms_norm`.
"""

from typing import NamedTuple, Protocol

from torch import Tensor


class Mix(NamedTuple):
    """A mix holds the block residuals, which are earlier running sums, and the weights that score them."""

    block_residuals: Tensor  # [rows, tokens, hidden], at least one row; a strided view of the model's buffer
    norm: Tensor  # [hidden]
    proj: Tensor  # [hidden]


class ResidualMix(Protocol):
    """This operator makes a block's input from the residual stream, in one pass."""

    def __call__(self, running: Tensor, update: Tensor | None, mix: Mix | None, norm: Tensor, eps: float) -> Tensor:
        """Adds `update` to `running` in place, mixes that with the block residuals, and applies an RMSNorm.

        The mix is the sum of the block residuals and the running sum, weighted by a softmax of
        `proj . RMSNorm(v)`, in FP32. Without `mix` this is the usual add and norm.

        running: [tokens, hidden], contiguous
        update:  [tokens, hidden]; rows may be strided

        Returns a new [tokens, hidden] tensor in the dtype of `running`.
        """
