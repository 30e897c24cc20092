"""The `indexer_merge` operator makes one exact top-k of the candidates of the ranks that share out a context."""

from typing import Protocol

from torch import Tensor

from kimi_launch.kernels.dsa.types import Selection


class IndexerMerge(Protocol):
    """This operator follows `indexer_decode` under DCP."""

    def __call__(self, packed: Tensor, owner: int, rows: Tensor) -> Selection:
        """Returns those of this rank's rows that are among the best `top_k` of all. A token may have none.

        packed: int64 [owners, tokens, top_k], contiguous: every owner's `Candidates.packed`
        rows:   int32 [tokens, top_k]: the rows of the candidates in `packed[owner]`
        """
