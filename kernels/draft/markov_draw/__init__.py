"""The `markov_draw` operator draws one position's drafts, with the bias that DSpark's Markov head gives them.

Tokens pass from one position to the next as the packed argmaxes of `draw`, so nothing runs between two
calls but the ranks' exchange.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from kimi_launch.kernels.sampling import Noise


class MarkovHead(NamedTuple):
    """The Markov head is a low-rank table of the bias that each token gives to the next one's scores."""

    embeddings: Tensor  # [vocabulary, rank]
    unembeddings: Tensor  # [this rank's tokens, rank]
    first_id: int  # of this rank's tokens


class MarkovDraw(Protocol):
    """This operator is `draw`, on scores to which it first adds the bias of each sequence's previous token."""

    def __call__(self, scores: Tensor, previous: Tensor, head: MarkovHead, noise: Noise | None, best: Tensor) -> None:
        """Raises each of `best` to the packed argmax over this rank's tokens, if it has any.

        scores:   FP32 [sequences, this rank's tokens]; rows may be strided
        previous: int64 [ranks, sequences], contiguous; `draft_tokens` gives the tokens that these stand for
        best:     int64 [sequences], contiguous
        """


def draft_tokens(packed: Tensor) -> Tensor:
    """Returns the int32 token ids of the best of [..., ranks, sequences]. A failed draw drafts token 0."""
    return packed.amax(dim=-2).bitwise_not_().to(torch.int32)


def as_packed(token_ids: Tensor) -> Tensor:
    """Returns int64 values whose `draft_tokens` are these int64 ids."""
    return ~token_ids
