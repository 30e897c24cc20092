"""In the Triton version of the mix, a token's row stays in registers and each block residual is read once.

Several block residuals are scored together, so that the warps meet less often.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.triton_common import await_inputs, cdiv, inverse_rms, padded, widened
from kimi_launch.kernels.dense.attn_res import Mix
from kimi_launch.kernels.registry.tuning import launch_config

MIN_TILE = 2048  # elements; narrow rows share a program
RESIDUALS_AT_ONCE = 4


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
        BLOCK_R=RESIDUALS_AT_ONCE,
        STAGES=config["stages"],
        num_warps=config["warps"],
        launch_pdl=True,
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
    BLOCK_R: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    column = tl.arange(0, BLOCK_D)[None, :]
    in_row = column < HIDDEN
    mask = (token < tokens) & in_row

    await_inputs()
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
        for first in tl.range(0, num_residuals, BLOCK_R, num_stages=STAGES):
            row = first + tl.arange(0, BLOCK_R)[:, None, None]
            ptrs = residuals_ptr + row.to(tl.int64) * residual_stride + (token * residual_token_stride + column)[None]
            residuals = tl.load(ptrs, (row < num_residuals) & mask[None], 0.0).to(tl.float32)
            scores = tl.where(row < num_residuals, _score(residuals, scorer[None], eps, HIDDEN), float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 0))
            shrink, weights = tl.exp(peak - new_peak), tl.exp(scores - new_peak[None])
            x = x * shrink + tl.sum(residuals * weights, 0)
            total = total * shrink + tl.sum(weights, 0)
            peak = new_peak
        x *= 1.0 / total

    norm = tl.load(norm_ptr + column, in_row, 0.0).to(tl.float32)
    tl.store(out_ptr + token * HIDDEN + column, x * inverse_rms(x, eps, HIDDEN) * norm, mask)
