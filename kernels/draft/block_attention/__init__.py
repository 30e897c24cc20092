"""The `block_attention` operator attends within a drafter's block, and merges that with its attention to the cache."""

from typing import Protocol

from torch import Tensor


class BlockAttention(Protocol):
    """This operator completes MLA decode for tokens that also see each other, and whose rows are in no page."""

    def __call__(
        self, query: Tensor, block: Tensor, cached: Tensor, cached_lse: Tensor, scale: float, causal: bool = False
    ) -> Tensor:
        """Returns the attention over both the cached rows and the block's, in the shape and dtype of `cached`.

        query:      [sequences, queries, latent + rope]; each token's heads in turn
        block:      [sequences, tokens, latent + rope]; a whole row is the key, and its latent part the value
        cached:     [sequences, queries, latent], the attention over the cached rows alone
        cached_lse: FP32 [owners, sequences, queries], the log-sum-exp over each owner's share of those
        causal:     a token does not see the block's later rows
        """
