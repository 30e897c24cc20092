"""This is the Triton version of the short convolution.

Several chunks of a span may read its old window, so the new one is written by a second launch.
"""

import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.spans import KDA_CHUNK, KdaSpans
from kimi_launch.kernels.common.triton_common import await_inputs, cdiv, load_chunk, only_if, padded, widened
from kimi_launch.kernels.kda.prefill.triton_chunks import chunks_of, new_output
from kimi_launch.kernels.registry.tuning import launch_config


def short_conv(x: Tensor, weight: Tensor, window: Tensor, slots: Tensor, spans: KdaSpans) -> Tensor:
    channels, taps = weight.shape
    out = new_output(x, spans)
    chunks = chunks_of(spans, KDA_CHUNK).chunks
    starts, lengths, prefix_lens = spans.table
    config = launch_config("short_conv", (channels, taps, x.element_size()), len(x), channels=64, warps=8)
    block_c = min(padded(channels), widened(config["channels"]))
    channel_blocks = cdiv(channels, block_c)
    shared = (x, window, slots, starts, prefix_lens, x.stride(0), window.stride(0))
    sizes = {"CHANNELS": channels, "TAPS": taps, "BLOCK_W": padded(taps - 1, 1), "BLOCK_C": block_c}
    _conv_kernel[len(chunks), channel_blocks](
        *shared, weight, chunks, out, **sizes, CHUNK=KDA_CHUNK, num_warps=config["warps"], launch_pdl=True
    )
    _slide_window_kernel[len(lengths), channel_blocks](*shared, lengths, **sizes, launch_pdl=True)
    return out


@triton.jit
def _load_inputs(
    span_ptrs: tl.tensor,
    window_ptrs: tl.tensor,
    position: tl.tensor,
    mask: tl.tensor,
    has_prefix: tl.tensor,
    x_stride: int,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """Loads the inputs at positions counted from the span's start; those before it lie in the old window."""
    new = tl.load(span_ptrs + position * x_stride, mask & (position >= 0), 0.0)
    in_window = only_if(has_prefix, mask & (position < 0))
    old = tl.load(window_ptrs + (position + TAPS - 1) * CHANNELS, in_window, 0.0)
    return new.to(tl.float32) + old.to(tl.float32)


@triton.jit(do_not_specialize=["slots_ptr", "starts_ptr", "prefix_lens_ptr"])
def _conv_kernel(
    x_ptr: tl.tensor,
    window_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    prefix_lens_ptr: tl.tensor,
    x_stride: int,
    slot_stride: int,
    weight_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_W: tl.constexpr,
    BLOCK_C: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    await_inputs()
    span, start, length, snapshot_slot = load_chunk(chunks_ptr, tl.program_id(0))
    if length == 0:
        return
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    in_row = channel < CHANNELS
    span_start = tl.load(starts_ptr + span).to(tl.int64)
    has_prefix = tl.load(prefix_lens_ptr + span) > 0
    span_ptrs = x_ptr + span_start * x_stride + channel
    window_ptrs = window_ptr + tl.load(slots_ptr + span).to(tl.int64) * slot_stride + channel

    row = tl.arange(0, CHUNK)[:, None]
    mask = (row < length) & in_row
    oldest = start - span_start - (TAPS - 1)  # the first position that the chunk reads
    acc = tl.full((CHUNK, BLOCK_C), 0.0, tl.float32)
    for tap in tl.static_range(TAPS):
        x = _load_inputs(span_ptrs, window_ptrs, oldest + tap + row, mask, has_prefix, x_stride, CHANNELS, TAPS)
        acc += x * tl.load(weight_ptr + channel * TAPS + tap, in_row, 0.0)
    tl.store(out_ptr + (start + row) * CHANNELS + channel, acc * tl.sigmoid(acc), mask)

    if snapshot_slot >= 0:
        age = tl.arange(0, BLOCK_W)[:, None]
        kept = (age < TAPS - 1) & in_row
        position = oldest + length + age
        last = _load_inputs(span_ptrs, window_ptrs, position, kept, has_prefix, x_stride, CHANNELS, TAPS)
        tl.store(window_ptr + snapshot_slot * slot_stride + age * CHANNELS + channel, last, kept)


@triton.jit(do_not_specialize=["slots_ptr", "starts_ptr", "prefix_lens_ptr", "lengths_ptr"])
def _slide_window_kernel(
    x_ptr: tl.tensor,
    window_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    prefix_lens_ptr: tl.tensor,
    x_stride: int,
    slot_stride: int,
    lengths_ptr: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_W: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    span = tl.program_id(0)
    await_inputs()
    length = tl.load(lengths_ptr + span).to(tl.int64)
    if length == 0:
        return
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    age = tl.arange(0, BLOCK_W)[:, None]
    kept = (age < TAPS - 1) & (channel < CHANNELS)
    has_prefix = tl.load(prefix_lens_ptr + span) > 0
    span_ptrs = x_ptr + tl.load(starts_ptr + span).to(tl.int64) * x_stride + channel
    window_ptrs = window_ptr + tl.load(slots_ptr + span).to(tl.int64) * slot_stride + channel

    position = length - (TAPS - 1) + age
    last = _load_inputs(span_ptrs, window_ptrs, position, kept, has_prefix, x_stride, CHANNELS, TAPS)
    tl.debug_barrier()  # a short span moves rows of the window, which other warps may still be reading
    tl.store(window_ptrs + age * CHANNELS, last, kept)
