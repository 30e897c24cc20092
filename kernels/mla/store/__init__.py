"""What follows MLA's first projection: its two inner norms, and the new rows' way into their pages."""

from typing import NamedTuple, Protocol

from torch import Tensor


class InnerNorms(NamedTuple):
    query: Tensor | None  # [query rank]; None where queries are not of low rank
    latent: Tensor  # [latent]
    eps: float


class MlaStore(Protocol):
    def __call__(
        self,
        query: Tensor,
        rows: Tensor,
        norms: InnerNorms,
        pages: Tensor,
        slot_mapping: Tensor,
        row_scale: Tensor | None = None,
    ) -> Tensor:
        """Normalise each row's latent part, and store the row as `cache_rows.store_rows` does.

        query:   [tokens, any width]; rows may be strided
        rows:    [tokens, latent + rope]; likewise
        indices: int64 [tokens], each `page * page size + offset`; only rows that are never read share one

        Returns the normalised query, or `query` itself if it has no norm.
        """
