"""This version of MLA decode runs FlashInfer's CuTe DSL kernel, which is compiled on the rank.

It has a variant for each range of split counts, and takes that count from the batch size and the longest length.
So it is always told the same length, and the first call tries every batch size that is small enough to be split.
"""

import logging
from functools import cache

import torch
from torch import Tensor

from kimi_launch.kernels.common.runs import VerifyMetadata
from kimi_launch.kernels.mla.cache_rows import FP8
from kimi_launch.kernels.mla.decode import triton_impl
from kimi_launch.kernels.mla.decode.flashinfer_call import attend, decode
from kimi_launch.kernels.mla.decode.flashinfer_guards import WIDTH_MULTIPLE
from kimi_launch.kernels.registry.attention_kernels import FLASHINFER_ROW
from kimi_launch.kernels.registry.flashinfer_install import flashinfer_module

logger = logging.getLogger(__name__)

BACKEND = "cute-dsl"
LONGEST = 1 << 20  # decides the number of splits alone: each sequence is divided among them on the device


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
        _compile_variants(queries.shape[1], pages.shape[1], queries.device)
        return attend(BACKEND, queries, pages, table, lengths, latent, score_scale=scale, longest=LONGEST)

    if row_scale is not None and pages.dtype != FP8:  # its scales are numbers on the host, so FP8 pages are a misfit
        return triton_impl.mla_decode(query, pages, page_table, seq_lens, latent, scale, row_scale, runs)
    return decode(BACKEND, launch, query, pages, page_table, seq_lens, latent, scale, row_scale, runs)


@cache
def _compile_variants(heads: int, tokens_per_block: int, device: torch.device) -> None:
    most = flashinfer_module("utils").get_device_sm_count(device) // 4 + 1  # two splits take four multiprocessors
    latent, rope = FLASHINFER_ROW
    query = torch.zeros(most, heads, latent + rope, dtype=torch.bfloat16, device=device)
    pages = query.new_zeros(1, tokens_per_block, latent + rope)
    table, seq_lens = query.new_zeros(most, WIDTH_MULTIPLE, dtype=torch.int32), query.new_ones(most, dtype=torch.int32)
    for size in range(1, most + 1):
        if size.bit_count() == 1:
            logger.info("Compiling %s for %d heads: batch size %d of %d", BACKEND, heads, size, most)
        attend(BACKEND, query[:size], pages, table[:size], seq_lens[:size], latent, score_scale=1.0, longest=LONGEST)
