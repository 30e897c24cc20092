"""The `indexer_decode` operator scores a paged context for one token of each sequence, and takes the exact top-k."""

from typing import NamedTuple, Protocol

from torch import Tensor

from kimi_launch.kernels.common.runs import VerifyMetadata
from kimi_launch.kernels.dsa.types import IndexKeys, IndexQueries, Selection


class Candidates(NamedTuple):
    """Candidates are a selection with its scores, by which ranks that share out a context can compare theirs."""

    selection: Selection
    # int64 [tokens, top_k]: as `sampling.packed_argmax` packs a score and a position; `NO_CANDIDATE` past the count
    packed: Tensor


class IndexerDecode(Protocol):
    """This operator chooses the rows of decoded and verified tokens. No shape depends on a value."""

    def __call__(
        self,
        queries: IndexQueries,
        keys: IndexKeys,
        page_table: Tensor,
        seq_lens: Tensor,
        top_k: int,
        entries: Tensor | None = None,
        runs: VerifyMetadata | None = None,
    ) -> Candidates:
        """Chooses among each token's first `seq_lens` rows, and holds at most `MAX_INDEX_SCORES` scores at a time.

        page_table: int32 [tokens, width]; entries past a sequence's end name some valid page
        seq_lens:   int32 [tokens]; one may be 0
        entries:    under DCP, int32 [tokens, width], ascending as far as they are used: the place of each of this
                    rank's pages in the sequence's whole table. Only the packed positions depend on it
        runs:       as for `mla_decode`. It changes no result
        """
