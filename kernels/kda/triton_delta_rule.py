"""KDA's Triton kernels share these device functions: the convolution's inputs, the unit keys and the decay gate."""

import triton
import triton.language as tl

from kimi_launch.kernels.kda import types

QK_NORM_EPS = tl.constexpr(types.QK_NORM_EPS)


@triton.jit
def inverse_length(x: tl.tensor) -> tl.tensor:
    """Returns the factor that takes KDA's queries and keys to unit length."""
    return tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + QK_NORM_EPS)


@triton.jit
def kda_log_decay(z: tl.tensor, a_log: tl.tensor, LOWER_BOUND: tl.constexpr) -> tl.tensor:
    rate = tl.exp(a_log)
    if LOWER_BOUND is None:
        log_decay = -rate * (tl.maximum(z, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(z))))
    else:
        log_decay = LOWER_BOUND * tl.sigmoid(rate * z)
    return log_decay


@triton.jit
def kda_decay(z: tl.tensor, a_log: tl.tensor, LOWER_BOUND: tl.constexpr) -> tl.tensor:
    """Returns the factor, from 0 to 1, by which one token shrinks each row of the state."""
    return tl.exp(kda_log_decay(z, a_log, LOWER_BOUND))


@triton.jit
def conv_inputs(
    window_ptrs: tl.tensor,
    x_ptrs: tl.tensor,
    x_stride: int,
    row: tl.tensor,
    mask: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """Loads these rows of a convolution's window followed by the inputs `x`. The pointers are to their first rows."""
    old = tl.load(window_ptrs + row * CHANNELS, mask & (row < TAPS - 1), 0.0)
    new = tl.load(x_ptrs + (row - (TAPS - 1)).to(tl.int64) * x_stride, mask & (row >= TAPS - 1), 0.0)
    return tl.where(row < TAPS - 1, old.to(tl.float32), new.to(tl.float32))
