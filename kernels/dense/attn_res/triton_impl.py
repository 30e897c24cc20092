"""In the Triton version of the mix, a token's row stays in registers and each block residual is read once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.triton_common import cdiv, inverse_rms, padded, widened
from kimi_launch.kernels.dense.attn_res import Mix
from kimi_launch.kernels.registry.tuning import launch_config

MIN_TILE = 2048  # elements; narrow rows share a program


def residual_mix(running: Tensor, update: Tensor | None, mix: Mix | None, norm: Tensor, eps: float) -> Tensor:
    tokens, hidden = running.shape
    out = torch.empty_like(running)
    block_d = padded(hidden)
    block_t = max(1, widened(MIN_TILE) // block_d)
    residuals, score_norm, score_proj = mix or (None, None, None)
    shape = hidden, running.element_size(), int(mix is not None)
    config = launch_config("residual_mix", shape, tokens, warps=min(16, max(4, block_d // 512)), stages=3)
    _mix_kernel[(cdiv(tokens, block_t),)](
        running,
        update,
        residuals,
        score_norm,
        score_proj,
        norm,
        out,
        tokens,
        0 if residuals is None else residuals.shape[0],
        0 if update is None else update.stride(0),
        *((0, 0) if residuals is None else residuals.stride()[:2]),
        eps,
        HIDDEN=hidden,
        BLOCK_T=block_t,
        BLOCK_D=block_d,
        STAGES=config["stages"],
        num_warps=config["warps"],
    )
    return out


@triton.jit
def _score(x: tl.tensor, scorer: tl.tensor, eps: float, HIDDEN: tl.constexpr) -> tl.tensor:
    return tl.sum(x * scorer, -1, keep_dims=True) * inverse_rms(x, eps, HIDDEN)


@triton.jit(do_not_specialize=["tokens", "num_residuals"])
def _mix_kernel(
    running_ptr: tl.tensor,
    update_ptr: tl.tensor,
    residuals_ptr: tl.tensor,
    score_norm_ptr: tl.tensor,
    score_proj_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: int,
    num_residuals: int,
    update_stride: int,
    residual_stride: int,
    residual_token_stride: int,
    eps: float,
    HIDDEN: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    column = tl.arange(0, BLOCK_D)[None, :]
    in_row = column < HIDDEN
    mask = (token < tokens) & in_row

    x = tl.load(running_ptr + token * HIDDEN + column, mask, 0.0)
    if update_ptr is not None:
        update = tl.load(update_ptr + token * update_stride + column, mask, 0.0)
        x = (x.to(tl.float32) + update.to(tl.float32)).to(x.dtype)
        tl.store(running_ptr + token * HIDDEN + column, x, mask)
    x = x.to(tl.float32)

    if residuals_ptr is not None:
        scorer = tl.load(score_norm_ptr + column, in_row, 0.0).to(tl.float32)
        scorer *= tl.load(score_proj_ptr + column, in_row, 0.0).to(tl.float32)
        peak = _score(x, scorer, eps, HIDDEN)
        total = tl.full((BLOCK_T, 1), 1.0, tl.float32)
        for row in tl.range(num_residuals, num_stages=STAGES):
            row_ptr = residuals_ptr + tl.cast(row, tl.int64) * residual_stride
            residual = tl.load(row_ptr + token * residual_token_stride + column, mask, 0.0).to(tl.float32)
            score = _score(residual, scorer, eps, HIDDEN)
            new_peak = tl.maximum(peak, score)
            shrink, weight = tl.exp(peak - new_peak), tl.exp(score - new_peak)
            x = x * shrink + residual * weight
            total = total * shrink + weight
            peak = new_peak
        x *= 1.0 / total

    norm = tl.load(norm_ptr + column, in_row, 0.0).to(tl.float32)
    tl.store(out_ptr + token * HIDDEN + column, x * inverse_rms(x, eps, HIDDEN) * norm, mask)
