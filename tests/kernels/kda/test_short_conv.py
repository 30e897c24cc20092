import pytest
import torch

from kimi_launch.kernels.common.spans import PrefillMetadata, StateSnapshot
from tests.kernels import reference
from tests.kernels.tensors import DEVICE, assert_matches, assert_unchanged, ints, randn, stale, strided


@pytest.mark.parametrize(("channels", "taps"), [(72, 2), (40, 3), (144, 4), (23, 5)])
def test_ragged_spans_with_checkpoints(kernels, dtype, channels, taps):
    # The first two checkpoints reach back into an old window, and the third into a stale one.
    checkpoints = (StateSnapshot(0, 1, 5), StateSnapshot(0, 2, 6), StateSnapshot(1, 1, 7), StateSnapshot(0, 70, 8))
    spans = PrefillMetadata((131, 2, 1, 64), (9, 0, 30, 0), DEVICE, (*checkpoints, StateSnapshot(3, 64, 9)))
    slots = [3, 0, 4, 1]
    x = strided(randn(sum(spans.lengths), channels, dtype=dtype))
    weight = randn(channels, taps)
    window = stale(11, taps - 1, channels, dtype=dtype)
    window[[3, 4]] = randn(2, taps - 1, channels, dtype=dtype)

    expected_window = window.clone()
    expected = []
    for span, (rows, slot) in enumerate(zip(x.split(spans.lengths), slots, strict=True)):
        start = window[slot] if spans.prefix_lens[span] else torch.zeros_like(window[slot])
        outputs, windows = reference.short_conv(rows, weight, start)
        expected.append(outputs)
        expected_window[slot] = windows[-1]
        for checkpoint in spans.snapshots:
            if checkpoint.span == span:
                expected_window[checkpoint.slot] = windows[checkpoint.tokens - 1]

    out = kernels.short_conv(x, weight, window, ints(slots), spans)

    assert out.dtype == dtype
    assert_matches(out, torch.cat(expected), dtype)
    assert_unchanged(window, expected_window)
