"""The Triton version of KDA replay is one launch for all layers, which reads and writes each head's state once."""

import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.runs import Records
from kimi_launch.kernels.common.triton_common import heads_per_program, padded, program_heads
from kimi_launch.kernels.kda.triton_delta_rule import conv_inputs
from kimi_launch.kernels.registry.tuning import launch_config


def kda_replay(window: Tensor, state: Tensor, records: Records, orders: Tensor) -> None:
    layers, slots, heads, dim, _ = state.shape
    taps = window.shape[2] + 1
    block_h = heads_per_program(heads)
    config = launch_config("kda_replay", (heads, dim, window.element_size()), 1, warps=8 if dim > 64 else 4)
    _replay_kernel[orders.shape[1], heads // block_h, layers](
        window,
        state,
        *records,
        orders,
        *orders.stride(),
        slots,
        *records.qkv.shape[1:3],
        HEADS=heads,
        DIM=dim,
        TAPS=taps,
        BLOCK_H=block_h,
        BLOCK_D=padded(dim),
        BLOCK_TAPS=padded(taps, 1),
        num_warps=config["warps"],
    )


@triton.jit(do_not_specialize=["orders_ptr", "field_stride", "order_stride", "slots", "recorded_slots", "longest"])
def _replay_kernel(
    window_ptr: tl.tensor,
    state_ptr: tl.tensor,
    raw_ptr: tl.tensor,
    steps_ptr: tl.tensor,
    orders_ptr: tl.tensor,
    field_stride: int,
    order_stride: int,
    slots: int,
    recorded_slots: int,
    longest: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = HEADS * DIM
    head, layer = program_heads(1, BLOCK_H), tl.program_id(2).to(tl.int64)
    orders_ptr += tl.program_id(0) * order_stride
    tokens, slot = tl.load(orders_ptr), tl.load(orders_ptr + field_stride)
    record = (layer * recorded_slots + slot) * longest * 3 * WIDTH
    source = layer * slots + slot
    target = layer * slots + tl.load(orders_ptr + 2 * field_stride)
    row, column = tl.arange(0, BLOCK_D)[:, None], tl.arange(0, BLOCK_D)[None, :]
    in_head = column < DIM

    tap = tl.arange(0, BLOCK_TAPS)[:, None]
    in_window = in_head & (tap < TAPS - 1)
    for part in tl.static_range(3):
        channel = part * WIDTH + head * DIM + column
        before_ptrs = window_ptr + source * (TAPS - 1) * 3 * WIDTH + channel
        moved = conv_inputs(
            before_ptrs, raw_ptr + record + channel, 3 * WIDTH, tokens + tap, in_window, 3 * WIDTH, TAPS
        )
        tl.debug_barrier()  # a row may be about to be overwritten by the warp that read a later one
        tl.store(window_ptr + (target * (TAPS - 1) + tap) * 3 * WIDTH + channel, moved, in_window)

    element, in_state = (head * DIM + row) * DIM + column, (row < DIM) & in_head
    state = tl.load(state_ptr + source * WIDTH * DIM + element, in_state, 0.0)
    for place in range(tokens):
        step_ptr = steps_ptr + record + place * 3 * WIDTH + head * DIM
        key = tl.load(step_ptr + row, row < DIM, 0.0)
        decay = tl.exp(tl.load(step_ptr + WIDTH + row, row < DIM, 0.0))
        state = state * decay + key * tl.load(step_ptr + 2 * WIDTH + column, in_head, 0.0)
    tl.store(state_ptr + target * WIDTH * DIM + element, state, in_state)
