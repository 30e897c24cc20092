"""FlashInfer's two backends share the test of which calls they take, and the call itself."""

import logging
from functools import cache

import torch
from torch import Tensor

from kimi_launch.kernels.mla.cache_rows import FP8
from kimi_launch.kernels.mla.decode.flashinfer_guards import clear_empty_sequences, hide_stale_rows
from kimi_launch.kernels.registry.attention_kernels import MLA_DECODE_KERNELS, MlaDecodeShape
from kimi_launch.kernels.registry.flashinfer_install import flashinfer_module

logger = logging.getLogger(__name__)

SPLIT_BYTES = 32 << 20  # for the parts of split contexts, of which either backend makes at most one wave
NOPE_DIM = 128  # a key's width before folding, which FlashInfer asks for and neither backend computes with


def takes(backend: str, query: Tensor, pages: Tensor, latent: int) -> bool:
    _, heads, row_width = query.shape
    dtype = str(query.dtype).removeprefix("torch.")
    return _takes(backend, MlaDecodeShape(heads, latent, row_width - latent, pages.shape[1], dtype, pages.dtype == FP8))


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
) -> tuple[Tensor, Tensor]:
    """Calls FlashInfer. `query` has the dtype of `pages`, and `longest` bounds `seq_lens` and decides the splits."""
    safe_table, safe_seq_lens = hide_stale_rows(pages, page_table, seq_lens)
    out, lse = flashinfer_module("mla").trtllm_batch_decode_with_kv_cache_mla(
        query=query.contiguous()[:, None],
        kv_cache=pages,
        # It is only scratch: trtllm-gen's semaphores lie in another buffer, which FlashInfer zeroes for each call.
        workspace_buffer=pages.new_empty(workspace_bytes, dtype=torch.uint8),
        qk_nope_head_dim=NOPE_DIM,
        kv_lora_rank=latent,
        qk_rope_head_dim=query.shape[2] - latent,
        block_tables=safe_table,
        seq_lens=safe_seq_lens,
        max_seq_len=longest,
        bmm1_scale=score_scale,
        bmm2_scale=out_scale,
        backend=backend,
        return_lse=True,
        return_lse_base="basee",
    )
    out = out[:, 0]
    clear_empty_sequences(out, lse, seq_lens)
    return out, lse
