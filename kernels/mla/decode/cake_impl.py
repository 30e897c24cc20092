"""This version of MLA decode runs the FP8 kernels that FlashInfer has for Kimi K3, which it calls Cake's.

nvcc compiles each of them on the rank, and which ones a call runs follows from its batch size. So the first call tries
a batch size for each.
"""

import logging
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from kimi_launch.kernels.common.runs import VerifyMetadata
from kimi_launch.kernels.common.triton_common import multiprocessors
from kimi_launch.kernels.mla.cache_rows import FP8
from kimi_launch.kernels.mla.decode.flashinfer_call import decode
from kimi_launch.kernels.registry.attention_kernels import FLASHINFER_ROW
from kimi_launch.kernels.registry.flashinfer_install import flashinfer_module

logger = logging.getLogger(__name__)

BACKEND = "cake"
MODULE = "mla.cake_kimi_k3_mla"
# Given the number of splits, it chooses by this only between its two main kernels, which round differently.
LONGEST = 1 << 20
MOST_SEQUENCES = 2048  # beyond which no further kernel is chosen, for any head count

_row_scales = WeakTensorKeyDictionary()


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
        _compile_variants(queries.shape[1], queries.device)
        return _attend(queries, pages, table, lengths, scale, _on_host(row_scale))

    return decode(BACKEND, launch, query, pages, page_table, seq_lens, latent, scale, row_scale, runs)


def _on_host(row_scale: Tensor | None) -> float:
    """Its scales are numbers on the host. A layer's is a weight, so it is read once, in the warm-up."""
    if row_scale is None:
        return 1.0
    if row_scale not in _row_scales:
        _row_scales[row_scale] = row_scale.item()
    return float(_row_scales[row_scale])


def _plan(sequences: int, heads: int, device: torch.device) -> Any:
    """Splits the contexts into one wave at most. FlashInfer's own choice of splits has no bound on its workspace."""
    cake, sm_count = flashinfer_module(MODULE), multiprocessors(device)
    wave = sm_count // cake.WIDE_CLUSTER if cake.use_wide_route(heads, LONGEST) else sm_count
    splits = max(1, wave // sequences)
    return cake.plan_attention(
        batch=sequences, max_q_len=1, num_heads=heads, max_seq_len=LONGEST, sm_count=sm_count, num_split=splits
    )


def _attend(
    query: Tensor, pages: Tensor, page_table: Tensor, seq_lens: Tensor, scale: float, row_scale: float
) -> tuple[Tensor, Tensor]:
    (sequences, heads, _), (latent, _), cake = query.shape, FLASHINFER_ROW, flashinfer_module(MODULE)
    plan = _plan(sequences, heads, query.device)
    out = query.new_empty(sequences, heads, latent, dtype=torch.bfloat16)
    lse = query.new_empty(sequences, heads, dtype=torch.float32)
    cake.KimiK3MlaFp8PagedAttention(
        query=query[:, None],
        kv_cache=pages,
        block_tables=page_table,
        seq_lens=seq_lens,
        out=out[:, None],
        workspace_buffer=query.new_empty(cake.workspace_bytes(plan.rows_max, plan.num_split), dtype=torch.uint8),
        bmm1_scale=scale * row_scale,
        bmm2_scale=row_scale,
        max_seq_len=LONGEST,
        num_split=plan.num_split,
        lse=lse,
    ).launch()
    return out, lse


@cache
def _compile_variants(heads: int, device: torch.device) -> None:
    plans = {size: _plan(size, heads, device) for size in range(MOST_SEQUENCES, 0, -1)}
    sizes = {(plan.main_kind, plan.reduce_kind): size for size, plan in plans.items()}
    pages = torch.zeros(1, flashinfer_module(MODULE).PAGE_SIZE, sum(FLASHINFER_ROW), device=device).to(FP8)
    for kernels, size in sizes.items():
        logger.info("Compiling %s for %d heads: %s and %s", BACKEND, heads, *kernels)
        query = torch.zeros(size, heads, pages.shape[2], dtype=torch.uint8, device=device).view(FP8)
        table = torch.zeros(size, 2, dtype=torch.int32, device=device)  # a tile of rows is two pages
        _attend(query, pages, table, table.new_ones(size), 1.0, 1.0)
