"""The torch version of the short convolution sums shifted copies of the batch."""

from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_launch.kernels.common.spans import KdaSpans, PaddedSpans, PrefillMetadata

CPU_BLOCK_VALUES = 2**17  # at a time, so that all the passes find them in the cache


class _Rows(NamedTuple):
    """These are places in a padded batch, where each span has its window in front of it."""

    tokens: Tensor  # [tokens]
    old_windows: Tensor  # [spans, history]
    new_windows: Tensor  # [spans + snapshots, history]
    snapshot_slots: Tensor


@lru_cache(maxsize=1)
def _padded_rows(spans: PrefillMetadata, history: int) -> _Rows:
    def tensor(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=spans.device)

    fronts = [start + index * history for index, start in enumerate(spans.starts)]
    ends = [front + length for front, length in zip(fronts, spans.lengths, strict=True)]
    ends += [fronts[snapshot.span] + snapshot.tokens for snapshot in spans.snapshots]
    tokens = torch.cat([torch.arange(f, f + n) for f, n in zip(fronts, spans.lengths, strict=True)]) + history
    window = torch.arange(history, device=spans.device)
    return _Rows(
        tokens.to(spans.device),
        tensor(fronts)[:, None] + window,
        tensor(ends)[:, None] + window,
        tensor([snapshot.slot for snapshot in spans.snapshots]),
    )


def short_conv(x: Tensor, weight: Tensor, window: Tensor, slots: Tensor, spans: KdaSpans) -> Tensor:
    if not isinstance(spans, PaddedSpans):
        return _convolve(x, weight, window, slots, spans)
    (rows, real), out = spans.read(), x.new_zeros(x.shape)
    if real.lengths:
        out[rows] = _convolve(x[rows], weight, window, slots[: len(real.lengths)], real)
    return out


def _convolve(x: Tensor, weight: Tensor, window: Tensor, slots: Tensor, spans: PrefillMetadata) -> Tensor:
    history = window.shape[1]
    rows = _padded_rows(spans, history)
    has_prefix = spans.table[2] > 0

    padded = x.new_empty(len(x) + len(slots) * history, x.shape[1])
    padded.index_copy_(0, rows.tokens, x)
    padded[rows.old_windows] = torch.where(has_prefix[:, None, None], window[slots], 0)
    window[torch.cat([slots.long(), rows.snapshot_slots])] = padded[rows.new_windows]

    out, taps = x.new_empty(len(padded) - history, x.shape[1]), weight.T.contiguous().unbind()
    step = max(16, CPU_BLOCK_VALUES // x.shape[1]) if x.is_cpu else len(out)
    for first in range(0, len(out), step):
        block = padded[first : first + step + history].float()
        shifted = block.unfold(0, block.shape[0] - history, 1).mT.unbind()
        total = shifted[0] * taps[0]
        for inputs, tap in zip(shifted[1:], taps[1:], strict=True):
            total.addcmul_(inputs, tap)
        out[first : first + step] = F.silu(total, inplace=True)
    return out.index_select(0, rows.tokens - history) if len(slots) > 1 else out
