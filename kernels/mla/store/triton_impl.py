"""The Triton version of MLA's inner norms and cache write is one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.triton_common import await_inputs, cdiv, load_rotated, padded, widened
from kimi_launch.kernels.common.triton_fp8 import e4m3_bytes
from kimi_launch.kernels.dense.rms_norm.triton_impl import normed_rows
from kimi_launch.kernels.mla import cache_rows
from kimi_launch.kernels.mla.store import InnerNorms

MIN_TILE = 512  # latent values; narrow rows share a program


def mla_store(
    query: Tensor,
    rows: Tensor,
    norms: InnerNorms,
    pages: Tensor,
    slot_mapping: Tensor,
    row_scale: Tensor | None = None,
    rotations: Tensor | None = None,
) -> Tensor:
    tokens, latent = len(rows), len(norms.latent)
    rope, rank = rows.shape[1] - latent, query.shape[1]
    out = query if norms.query is None else query.new_empty(tokens, rank)
    block_t = max(1, widened(MIN_TILE) // padded(latent))
    _store_kernel[(cdiv(tokens, block_t),)](
        query,
        rows,
        norms.query,
        norms.latent,
        pages.view(torch.uint8) if pages.dtype == cache_rows.FP8 else pages,
        slot_mapping,
        row_scale,
        rotations,
        out,
        tokens,
        query.stride(0),
        rows.stride(0),
        *pages.stride()[:2],
        norms.eps,
        RANK=rank,
        LATENT=latent,
        ROPE=rope,
        TOKENS_PER_BLOCK=pages.shape[1],
        BLOCK_T=block_t,
        BLOCK_Q=padded(rank),
        BLOCK_L=padded(latent),
        BLOCK_R=padded(rope),
        launch_pdl=True,
    )
    return out


@triton.jit
def _put(ptrs: tl.tensor, values: tl.tensor, mask: tl.tensor, row_scale_ptr: tl.tensor | None) -> None:
    values = values.to(tl.float32)
    if row_scale_ptr is not None:
        values = tl.div_rn(values, tl.load(row_scale_ptr))
    if ptrs.dtype.element_ty == tl.uint8:
        tl.store(ptrs, e4m3_bytes(values), mask)
    else:
        tl.store(ptrs, values, mask)


@triton.jit(do_not_specialize=["slot_mapping_ptr", "tokens"])
def _store_kernel(
    query_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    query_norm_ptr: tl.tensor | None,
    latent_norm_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    slot_mapping_ptr: tl.tensor,
    row_scale_ptr: tl.tensor | None,
    rotations_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    tokens: int,
    query_stride: int,
    rows_stride: int,
    page_stride: int,
    cached_row_stride: int,
    eps: float,
    RANK: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    is_token = token < tokens
    await_inputs()
    index = tl.load(slot_mapping_ptr + token, is_token, 0)
    row_ptrs = rows_ptr + token * rows_stride
    cached_ptrs = pages_ptr + index // TOKENS_PER_BLOCK * page_stride + index % TOKENS_PER_BLOCK * cached_row_stride

    latent, rope = tl.arange(0, BLOCK_L)[None, :], tl.arange(0, BLOCK_R)[None, :]
    if rotations_ptr is None:
        key = tl.load(row_ptrs + LATENT + rope, is_token & (rope < ROPE), 0.0)
    else:
        key = load_rotated(row_ptrs + LATENT, rotations_ptr + token * ROPE, rope, is_token & (rope < ROPE))
    normed = normed_rows(row_ptrs, latent_norm_ptr, is_token, eps, LATENT, BLOCK_L).to(key.dtype)
    if query_norm_ptr is not None:
        column = tl.arange(0, BLOCK_Q)[None, :]
        query = normed_rows(query_ptr + token * query_stride, query_norm_ptr, is_token, eps, RANK, BLOCK_Q)
        tl.store(out_ptr + token * RANK + column, query, is_token & (column < RANK))
    _put(cached_ptrs + latent, normed, is_token & (latent < LATENT), row_scale_ptr)
    _put(cached_ptrs + LATENT + rope, key, is_token & (rope < ROPE), row_scale_ptr)
