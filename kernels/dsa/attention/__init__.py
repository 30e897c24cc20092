"""The `sparse_mla` operator is MLA in the latent space, over only the cached rows that each token has chosen."""

from typing import Protocol

from torch import Tensor

from kimi_launch.kernels.dsa.types import Selection


class SparseMla(Protocol):
    """This operator serves prefill, decode and verification alike, since every token has rows of its own."""

    def __call__(
        self,
        query: Tensor,
        pages: Tensor,
        selection: Selection,
        latent: int,
        scale: float,
        row_scale: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Takes and returns what `mla_decode` does, with the selection in place of a table and lengths.

        The result depends on no other row of `pages`, which are contiguous. A count of 0 gives zeros and -inf.
        """
