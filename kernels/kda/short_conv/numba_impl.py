"""In the Numba version of the short convolution, a task takes some channels through one span."""

from torch import Tensor

from kimi_launch.kernels.common.jit.language import Pointer, cdiv, clear, row, scratch, with_stride
from kimi_launch.kernels.common.jit.launch import Kernel
from kimi_launch.kernels.common.spans import KdaSpans, PaddedSpans
from kimi_launch.kernels.kda.numba_delta_rule import convolve, copy_rows, span_tables

_CHANNELS = 512  # of a task


def short_conv(x: Tensor, weight: Tensor, window: Tensor, slots: Tensor, spans: KdaSpans) -> Tensor:
    (table, chunks, bounds), (_, history, channels) = span_tables(spans), window.shape
    out = x.new_zeros(x.shape) if isinstance(spans, PaddedSpans) else x.new_empty(x.shape)
    tasks = table.shape[1] * cdiv(channels, _CHANNELS)
    _short_conv(tasks, x, weight, window, slots, table, chunks, bounds, out, history, channels)
    return out


@Kernel
def _short_conv(
    task: int,
    x: Pointer,
    weight: Pointer,
    windows: Pointer,
    slots: Pointer,
    table: Pointer,
    chunks: Pointer,
    bounds: Pointer,
    out: Pointer,
    history: int,
    channels: int,
) -> None:
    span, first = task // cdiv(channels, _CHANNELS), task % cdiv(channels, _CHANNELS) * _CHANNELS
    if row(table, 1)[span] == 0:
        return
    width, taps, recent = min(_CHANNELS, channels - first), scratch(history + 1, _CHANNELS), scratch(history, _CHANNELS)
    for tap in range(history + 1):
        for channel in range(width):
            row(taps, tap)[channel] = row(weight, first + channel)[tap]
    window = with_stride(row(windows, slots[span]) + first, channels)
    if row(table, 2)[span]:
        copy_rows(window, recent, history, width)
    else:
        clear(recent, history * _CHANNELS)
    for index in range(bounds[span], bounds[span + 1]):
        start, length, snapshot_slot = row(chunks, index)[1], row(chunks, index)[2], row(chunks, index)[3]
        for token in range(start, start + length):
            convolve(row(x, token) + first, recent, taps, row(out, token) + first, history, width)
        if snapshot_slot >= 0:
            copy_rows(recent, with_stride(row(windows, snapshot_slot) + first, channels), history, width)
    copy_rows(recent, window, history, width)
