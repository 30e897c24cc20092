"""The `indexer_prefill` operator scores a paged context for the tokens of prefill spans, and takes the exact top-k."""

from typing import Protocol

from torch import Tensor

from kimi_launch.kernels.common.spans import PrefillMetadata
from kimi_launch.kernels.dsa.types import IndexKeys, IndexQueries, Selection


class IndexerPrefill(Protocol):
    """This operator chooses the rows of prefilled tokens, whose own keys the pages already hold."""

    def __call__(
        self, queries: IndexQueries, keys: IndexKeys, page_table: Tensor, spans: PrefillMetadata, top_k: int
    ) -> Selection:
        """Works in slices of at most `MAX_INDEX_SCORES` scores, or of one token, however long the context is.

        page_table: int32 [spans, width], the block table
        """
