"""The Triton version of the block's attention is one step of an online softmax, which starts from the cached rows'."""

import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.triton_common import MIN_DOT, await_inputs, cdiv, dot, operand_type, padded, widened


def block_attention(
    query: Tensor, block: Tensor, cached: Tensor, cached_lse: Tensor, scale: float, causal: bool = False
) -> Tensor:
    (sequences, queries, latent), (_, tokens, width) = cached.shape, block.shape
    out, block_q = cached.new_empty(cached.shape), min(padded(queries), widened(MIN_DOT))
    _block_kernel[sequences, cdiv(queries, block_q)](
        *(each.contiguous() for each in (query, block, cached, cached_lse)),
        out,
        scale,
        OWNERS=len(cached_lse),
        QUERIES=queries,
        TOKENS=tokens,
        CAUSAL=causal,
        LATENT=latent,
        WIDTH=width,
        BLOCK_Q=block_q,
        BLOCK_T=padded(tokens),
        BLOCK_L=padded(latent),
        BLOCK_R=padded(width - latent),
        OPERAND=operand_type(query.dtype),
        num_warps=8,
        launch_pdl=True,
    )
    return out


@triton.jit
def _block_kernel(
    query_ptr: tl.tensor,
    block_ptr: tl.tensor,
    cached_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale: float,
    OWNERS: tl.constexpr,
    QUERIES: tl.constexpr,
    TOKENS: tl.constexpr,
    CAUSAL: tl.constexpr,
    LATENT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_R: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    sequence, token = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_T)
    own = tl.program_id(1) * BLOCK_Q + tl.arange(0, BLOCK_Q)[:, None]
    # Queries and tokens past the end repeat the last.
    query = sequence * QUERIES + tl.minimum(own, QUERIES - 1)
    query_ptrs = query_ptr + query * WIDTH
    row_ptrs = block_ptr + (sequence * TOKENS + tl.minimum(token, TOKENS - 1)[:, None]) * WIDTH
    latent, rope = tl.arange(0, BLOCK_L)[None, :], LATENT + tl.arange(0, BLOCK_R)[None, :]
    await_inputs()

    values = tl.load(row_ptrs + latent, latent < LATENT, 0.0)
    scores = dot(tl.load(query_ptrs + latent, latent < LATENT, 0.0), tl.trans(values), None, OPERAND)
    keys = tl.load(row_ptrs + rope, rope < WIDTH, 0.0)
    scores = dot(tl.load(query_ptrs + rope, rope < WIDTH, 0.0), tl.trans(keys), scores, OPERAND)
    is_seen = token[None, :] < TOKENS
    if CAUSAL:
        is_seen &= token[None, :] <= own // (QUERIES // TOKENS)
    scores = tl.where(is_seen, scores * scale, float("-inf"))

    peak = tl.max(scores, 1, keep_dims=True)
    of_cached = tl.full((BLOCK_Q, 1), 0.0, tl.float32)
    for owner in tl.static_range(OWNERS):
        lse = tl.load(lse_ptr + owner * tl.num_programs(0) * QUERIES + query)
        new_peak = tl.maximum(peak, lse)
        of_cached, peak = of_cached * tl.exp(peak - new_peak) + tl.exp(lse - new_peak), new_peak
    of_block = tl.exp(scores - peak)

    cached = tl.load(cached_ptr + query * LATENT + latent, latent < LATENT, 0.0).to(tl.float32)
    out = dot(of_block, values, cached * of_cached, OPERAND) / (of_cached + tl.sum(of_block, 1, keep_dims=True))
    tl.store(out_ptr + query * LATENT + latent, out, (own < QUERIES) & (latent < LATENT))
