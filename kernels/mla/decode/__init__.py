"""The `mla_decode` operator is paged attention in MLA's latent space, split along the context (flash decoding)."""

from typing import Protocol

from torch import Tensor

from kimi_launch.kernels.common.runs import VerifyMetadata


class MlaDecode(Protocol):
    """This operator attends from one token of each sequence to its paged KV cache."""

    def __call__(
        self,
        query: Tensor,
        pages: Tensor,
        page_table: Tensor,
        seq_lens: Tensor,
        latent: int,
        scale: float,
        row_scale: Tensor | None = None,
        runs: VerifyMetadata | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Attends to cached rows only: a whole row is the key, and its first `latent` entries the value.

        query:      [sequences, heads, latent + rope], with `kv_b_proj`'s key half folded in
        pages:      [pages, page size, latent + rope]; rows past a sequence's end may hold anything, NaN too,
                    and the call may zero those of their values that are not finite
        page_table: int32 [sequences, width], the block table; entries past a sequence's end name some valid page
        seq_lens:   int32 [sequences]
        row_scale:  FP32 [1] on the device, where the pages hold `x / row_scale`, as FP8 ones do; None for 1
        runs:       says that the sequences of each run have one page table, and lengths that do not fall. It changes
                    no result, and lets a kernel read their rows once

        Returns [sequences, heads, latent] in the dtype of `query`, and the natural log-sum-exp of the
        scores, FP32 [sequences, heads]. A length of 0 gives zeros and -inf.
        """
