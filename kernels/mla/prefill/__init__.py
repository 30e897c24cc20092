"""The `mla_prefill` operator is causal flash attention, on keys and values that it expands from the cache."""

from typing import Protocol

from torch import Tensor

from kimi_launch.kernels.common.spans import PrefillMetadata


class MlaPrefill(Protocol):
    """This operator attends from a step's prefill spans to their paged KV cache."""

    def __call__(
        self,
        query: Tensor,
        kv_up: Tensor,
        pages: Tensor,
        page_table: Tensor,
        spans: PrefillMetadata,
        scale: float,
        row_scale: Tensor | None = None,
    ) -> Tensor:
        """Attends from each token to its sequence's rows up to its own, which the pages already hold.

        At most `support.MLA_PREFILL_ROWS` rows are expanded to keys and values at a time, so the
        workspace does not grow with the context.

        query:      [tokens, heads, nope + rope]; tokens may be strided
        kv_up:      [heads, nope + value, latent]: `kv_b_proj`
        pages:      [pages, page size, latent + rope]; rows past a sequence's end may hold anything, NaN too
        page_table: int32 [spans, width], the block table
        row_scale:  FP32 [1] on the device, where the pages hold `x / row_scale`, as FP8 ones do; None for 1

        Returns [tokens, heads, value] in the dtype of `query`.
        """
