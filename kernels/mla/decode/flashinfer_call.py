"""FlashInfer's backends share the test of which calls they take, and what is done before and after their kernels."""

import logging
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from kimi_launch.kernels.common.runs import VerifyMetadata
from kimi_launch.kernels.mla.cache_rows import FP8, FP8_MAX
from kimi_launch.kernels.mla.decode import triton_impl
from kimi_launch.kernels.mla.decode.flashinfer_guards import clear_empty_sequences, hide_stale_rows
from kimi_launch.kernels.mla.decode.flashinfer_runs import fold_runs, unfold_runs
from kimi_launch.kernels.registry.attention_kernels import MLA_DECODE_KERNELS, SPLIT_BYTES, MlaDecodeShape
from kimi_launch.kernels.registry.flashinfer_install import flashinfer_module

logger = logging.getLogger(__name__)

NOPE_DIM = 128  # a key's width before folding, which FlashInfer asks for and no backend computes with

# A launch takes a contiguous query of the pages' dtype, and a guarded table and lengths. It returns as `mla_decode`.
Launch = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def decode(
    backend: str,
    launch: Launch,
    query: Tensor,
    pages: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    latent: int,
    scale: float,
    row_scale: Tensor | None,
    runs: VerifyMetadata | None,
) -> tuple[Tensor, Tensor]:
    """Makes an `mla_decode` of one of FlashInfer's kernels. Shapes that the kernel does not take go to Triton."""
    _, heads, row_width = query.shape
    dtype, fp8 = str(query.dtype).removeprefix("torch."), pages.dtype == FP8
    if not _takes(backend, MlaDecodeShape(heads, latent, row_width - latent, pages.shape[1], dtype, fp8)):
        return triton_impl.mla_decode(query, pages, page_table, seq_lens, latent, scale, row_scale, runs)
    # The query must be FP8 too. A call has one scale, so a fitted one would tie an answer to the rest of its batch.
    rounded = query.clamp(-FP8_MAX, FP8_MAX).to(FP8) if fp8 else query
    if runs and (folded_heads := MLA_DECODE_KERNELS[backend].folded_heads(heads, runs.longest)):
        folded = launch(*fold_runs(rounded, pages, page_table, seq_lens, runs, folded_heads))
        return unfold_runs(*folded, query, pages, page_table, seq_lens, scale, row_scale, runs)
    out, lse = launch(rounded.contiguous(), *hide_stale_rows(pages, page_table, seq_lens))
    clear_empty_sequences(out, lse, seq_lens)
    return out, lse


@cache
def _takes(backend: str, shape: MlaDecodeShape) -> bool:
    if misfit := MLA_DECODE_KERNELS[backend].misfit(shape):
        logger.warning("MLA decode of %d heads runs on Triton: %s", shape.heads, misfit)
    return misfit is None


def attend(
    backend: str,
    query: Tensor,
    pages: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    latent: int,
    *,
    score_scale: float | Tensor,
    out_scale: float | Tensor = 1.0,
    longest: int,
    workspace_bytes: int = SPLIT_BYTES,
    sparse: bool = False,
) -> tuple[Tensor, Tensor]:
    """Calls trtllm-gen or cute-dsl, as a `Launch`. `longest` bounds `seq_lens`, and decides the splits.

    If `sparse`, the table has the numbers of single rows.
    """
    out, lse = flashinfer_module("mla").trtllm_batch_decode_with_kv_cache_mla(
        query=query[:, None],
        kv_cache=pages,
        # It is only scratch: trtllm-gen's semaphores lie in another buffer, which FlashInfer zeroes for each call.
        workspace_buffer=pages.new_empty(workspace_bytes, dtype=torch.uint8),
        qk_nope_head_dim=NOPE_DIM,
        kv_lora_rank=latent,
        qk_rope_head_dim=query.shape[2] - latent,
        block_tables=page_table[:, None] if sparse else page_table,
        seq_lens=seq_lens,
        max_seq_len=longest,
        sparse_mla_top_k=page_table.shape[1] if sparse else 0,
        bmm1_scale=score_scale,
        bmm2_scale=out_scale,
        backend=backend,
        return_lse=True,
        return_lse_base="basee",
    )
    return out[:, 0], lse
