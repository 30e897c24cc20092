"""Tables that are padded for a graph give what the host's description of the same spans does."""

import pytest
import torch

from kimi_launch.kernels.common.spans import PaddedSpans, PrefillMetadata, StateSnapshot
from tests.kernels.tensors import DEVICE, assert_matches, ints, kda_inputs, kda_weights, randn

ROWS, FIRST_ROW, HEADS, DIM = 90, 7, 2, 16
SPANS = {
    "ragged": PrefillMetadata((70, 1, 9), (12, 0, 3), DEVICE, (StateSnapshot(0, 5, 4), StateSnapshot(2, 9, 5))),
    "none": PrefillMetadata((), (), DEVICE),
}


@pytest.mark.parametrize("name", SPANS)
def test_other_rows_are_zero_and_other_slots_are_left_alone(kernels, name):
    spans, weights, inputs = SPANS[name], kda_weights(HEADS, DIM, -5.0), kda_inputs(ROWS, HEADS, DIM, torch.float32)
    tables = PaddedSpans.arrays(spans, FIRST_ROW, 64, (4, 6))
    padded = PaddedSpans(*(torch.from_numpy(table).to(DEVICE) for table in tables), 64)
    count, rows = len(spans.lengths), slice(FIRST_ROW, FIRST_ROW + sum(spans.lengths))
    slots = ints([3, 1, 2][:count] + [0] * (4 - count))
    inputs.qkv[:FIRST_ROW] = torch.nan
    cases = [
        (kernels.short_conv, inputs.qkv, inputs.qkv[rows], weights.conv, randn(6, 3, 3 * HEADS * DIM)),
        (kernels.kda_prefill, inputs, inputs.rows(rows), weights, randn(6, HEADS, DIM, DIM)),
    ]
    for kernel, every_row, own_rows, parameters, cache in cases:
        expected_cache = cache.clone()
        out = kernel(every_row, parameters, cache, slots, padded)
        if count:
            assert_matches(out[rows], kernel(own_rows, parameters, expected_cache, slots[:count], spans), torch.float32)
        assert not out[: rows.start].any()
        assert not out[rows.stop :].any()
        assert_matches(cache, expected_cache, torch.float32)
