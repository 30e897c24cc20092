"""The Triton version of the norm and the cache write of the indexer's keys is one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.triton_common import await_inputs, cdiv, inverse_rms, padded, widened
from kimi_launch.kernels.common.triton_fp8 import E4M3_MAX, e4m3_bytes
from kimi_launch.kernels.dsa.store import MIN_KEY_MAGNITUDE, KeyNorm
from kimi_launch.kernels.dsa.types import IndexKeys

MIN_TILE = 512  # values; narrow keys share a program


def indexer_store(keys: Tensor, norm: KeyNorm, cache: IndexKeys, slot_mapping: Tensor) -> None:
    tokens, dim = keys.shape
    block_t = max(1, widened(MIN_TILE) // padded(dim))
    _store_kernel[(cdiv(tokens, block_t),)](
        keys,
        norm.weight,
        norm.bias,
        cache.pages if cache.scales is None else cache.pages.view(torch.uint8),
        cache.scales,
        slot_mapping,
        tokens,
        keys.stride(0),
        norm.eps,
        DIM=dim,
        MIN_MAGNITUDE=MIN_KEY_MAGNITUDE,
        BLOCK_T=block_t,
        BLOCK_D=padded(dim),
        launch_pdl=True,
    )


@triton.jit(do_not_specialize=["slot_mapping_ptr", "tokens"])
def _store_kernel(
    keys_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    scales_ptr: tl.tensor | None,
    slot_mapping_ptr: tl.tensor,
    tokens: int,
    keys_stride: int,
    eps: float,
    DIM: tl.constexpr,
    MIN_MAGNITUDE: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    token, dim = (
        tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None],
        tl.arange(0, BLOCK_D)[None, :],
    )
    is_token, is_dim = token < tokens, dim < DIM
    weight, bias = tl.load(weight_ptr + dim, is_dim, 0.0), tl.load(bias_ptr + dim, is_dim, 0.0)
    await_inputs()
    row = tl.load(slot_mapping_ptr + token, is_token, 0)
    keys = tl.load(keys_ptr + token * keys_stride + dim, is_token & is_dim, 0.0).to(tl.float32)
    centred = tl.where(is_dim, keys - tl.sum(keys, 1, keep_dims=True) / DIM, 0.0)
    normed = centred * inverse_rms(centred, eps, DIM) * weight.to(tl.float32) + bias.to(tl.float32)
    if scales_ptr is None:
        tl.store(pages_ptr + row * DIM + dim, normed, is_token & is_dim)
    else:
        least = tl.div_rn(tl.maximum(tl.max(tl.abs(normed), 1, keep_dims=True), MIN_MAGNITUDE), E4M3_MAX)
        # Any bit of the mantissa carries into the exponent.
        scale = ((least.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
        tl.store(scales_ptr + row, scale, is_token)
        tl.store(pages_ptr + row * DIM + dim, e4m3_bytes(tl.div_rn(normed, scale)), is_token & is_dim)
