"""These functions widen NVFP4 weights in registers, two values to an instruction.

A code has 2 significant bits and an e4m3 scale has 4, so BF16 holds their product exactly.
"""

import triton
import triton.language as tl

from kimi_launch.kernels.registry.expert_kernels import NVFP4_GROUP

NV_GROUP = tl.constexpr(NVFP4_GROUP)
# Placed in a BF16, a code's bits give its value divided by 2^126. A scale of up to 448 has room for only part of that.
SHORTFALL = tl.constexpr(2.0**8)
_SCALE_GAIN = tl.constexpr(2.0**118)


@triton.jit
def unpack_nvfp4(words: tl.tensor, scales: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    """Unpacks uint32 [rows, inputs / 8] and e4m3 [rows, inputs / 16] to [rows, inputs], divided by `SHORTFALL`."""
    ROWS: tl.constexpr = words.shape[0]
    # The axis that is joined last varies fastest, so this puts a word's codes in their order.
    even = tl.join(_widen_two(words, 0, OPERAND), _widen_two(words, 2, OPERAND))
    odd = tl.join(_widen_two(words, 1, OPERAND), _widen_two(words, 3, OPERAND))
    values = tl.reshape(tl.join(even, odd), (ROWS, scales.shape[1], NV_GROUP))
    factors = (scales.to(tl.float32) * _SCALE_GAIN).to(OPERAND)
    return tl.reshape(values * factors[:, :, None], (ROWS, 8 * words.shape[1]))


@triton.jit
def _widen_two(words: tl.tensor, CODE: tl.constexpr, OPERAND: tl.constexpr) -> tl.tensor:
    """Returns each word's codes number `CODE` and `CODE + 4` on a new last axis, divided by 2^126."""
    on_top = words << (12 - 4 * CODE)
    both = on_top & 0x80008000 | on_top >> 6 & 0x01C001C0
    if tl.bfloat16 == OPERAND:
        bits = tl.join(both.to(tl.uint16), (both >> 16).to(tl.uint16))
    else:
        bits = tl.join(both << 16, both & 0xFFFF0000)
    return bits.to(OPERAND, bitcast=True)
