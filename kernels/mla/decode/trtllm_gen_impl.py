"""This version of MLA decode runs FlashInfer's trtllm-gen kernels, which come compiled."""

from torch import Tensor

from kimi_launch.kernels.common.runs import VerifyMetadata
from kimi_launch.kernels.mla.cache_rows import FP8, FP8_MAX
from kimi_launch.kernels.mla.decode import triton_impl
from kimi_launch.kernels.mla.decode.flashinfer_call import SPLIT_BYTES, attend, takes

BACKEND = "trtllm-gen"
LSE_BYTES = 256 * 8  # of workspace for each head of each sequence: a peak and a sum, for a query padded to 256 tokens


def mla_decode(
    query: Tensor,
    pages: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    latent: int,
    scale: float,
    row_scale: Tensor | None = None,
    runs: VerifyMetadata | None = None,
) -> tuple[Tensor, Tensor]:
    if not takes(BACKEND, query, pages, latent):
        return triton_impl.mla_decode(query, pages, page_table, seq_lens, latent, scale, row_scale, runs)
    if pages.dtype == FP8:
        # The query must be FP8 too. A call has one scale, so a fitted one would tie an answer to the rest of its batch.
        query = query.clamp(-FP8_MAX, FP8_MAX).to(FP8)
    sequences, heads, _ = query.shape
    return attend(
        BACKEND,
        query,
        pages,
        page_table,
        seq_lens,
        latent,
        score_scale=scale if row_scale is None else scale * row_scale,
        out_scale=1.0 if row_scale is None else row_scale,
        longest=page_table.shape[1] * pages.shape[1],
        workspace_bytes=SPLIT_BYTES + sequences * heads * LSE_BYTES,
    )
