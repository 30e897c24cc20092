"""This version of MLA decode runs FlashInfer's trtllm-gen kernels, which come compiled."""

from torch import Tensor

from kimi_launch.kernels.common.runs import VerifyMetadata
from kimi_launch.kernels.mla.decode.flashinfer_call import attend, decode
from kimi_launch.kernels.registry.attention_kernels import LSE_BYTES, SPLIT_BYTES

BACKEND = "trtllm-gen"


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
    def launch(queries: Tensor, table: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        sequences, heads, _ = queries.shape
        return attend(
            BACKEND,
            queries,
            pages,
            table,
            lengths,
            latent,
            score_scale=scale if row_scale is None else scale * row_scale,
            out_scale=1.0 if row_scale is None else row_scale,
            longest=page_table.shape[1] * pages.shape[1],
            workspace_bytes=SPLIT_BYTES + sequences * heads * LSE_BYTES,
        )

    return decode(BACKEND, launch, query, pages, page_table, seq_lens, latent, scale, row_scale, runs)
