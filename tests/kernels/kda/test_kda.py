from dataclasses import replace

import pytest
import torch

from kimi_launch.kernels.common.spans import PrefillMetadata, StateSnapshot
from tests.kernels import reference
from tests.kernels.tensors import (
    DEVICE,
    assert_matches,
    assert_unchanged,
    ints,
    kda_inputs,
    kda_weights,
    randn,
    stale,
    strided,
)


def check_prefill(kernels, inputs, weights, spans):
    dtype, heads, dim = inputs.qkv.dtype, len(weights.a_log), len(weights.norm)
    slots = list(range(len(spans.lengths), 0, -1))  # slot 0 is nobody's
    state = stale(1 + len(slots) + len(spans.snapshots), heads, dim, dim)
    expected, expected_states = [], {}
    for span, (start, length, slot) in enumerate(zip(spans.starts, spans.lengths, slots, strict=True)):
        before = torch.zeros_like(state[slot])
        if spans.prefix_lens[span]:
            state[slot] = before = randn(heads, dim, dim)
        outputs, states = reference.kda(inputs.rows(slice(start, start + length)), weights, before)
        expected.append(outputs)
        expected_states[slot] = states[-1]
        expected_states |= {c.slot: states[c.tokens - 1] for c in spans.snapshots if c.span == span}

    out = kernels.kda_prefill(inputs, weights, state, ints(slots), spans)

    assert out.dtype == dtype
    assert_matches(out, torch.cat(expected), dtype)
    for slot, expected_state in expected_states.items():
        assert_matches(state[slot], expected_state, dtype)
    assert state[0].isnan().all()


@pytest.mark.parametrize(("dim", "lower_bound"), [(24, -5.0), (48, None)])
def test_prefill_of_ragged_spans_with_checkpoints(kernels, dtype, dim, lower_bound):
    checkpoints = (StateSnapshot(0, 5, 4), StateSnapshot(0, 80, 5), StateSnapshot(2, 17, 6))
    spans = PrefillMetadata((150, 1, 17), (12, 0, 0), DEVICE, checkpoints)
    check_prefill(kernels, kda_inputs(168, 2, dim, dtype), kda_weights(2, dim, lower_bound), spans)


@pytest.mark.parametrize(("heads", "dim"), [(1, 128), (3, 20), (6, 32), (12, 8), (96, 8)])
def test_prefill_takes_any_head_count(kernels, heads, dim):
    spans = PrefillMetadata((37,), (4,), DEVICE)
    check_prefill(kernels, kda_inputs(37, heads, dim, torch.float32), kda_weights(heads, dim, -5.0), spans)


@pytest.mark.parametrize(("lower_bound", "share"), [(-5.0, 1.0), (None, 1.0), (None, 0.05)])
def test_prefill_survives_extreme_decays(kernels, dtype, lower_bound, share):
    """A share of the gates is far enough shut to overflow, or to drown its neighbours in a running sum."""
    inputs = kda_inputs(100, 1, 24, dtype)
    shut = torch.rand(inputs.decay.shape, device=DEVICE) < share
    inputs.decay[shut] = 50 + randn(100, 24, dtype=dtype, scale=1000).abs()[shut]
    check_prefill(kernels, inputs, kda_weights(1, 24, lower_bound), PrefillMetadata((100,), (1,), DEVICE))


def test_prefill_survives_one_key_written_over_and_over(kernels, dtype):
    inputs = kda_inputs(100, 1, 24, dtype)
    inputs.qkv[1:, 24:48] = inputs.qkv[0, 24:48]
    inputs.beta.fill_(8)
    weights = replace(kda_weights(1, 24, -5.0), dt_bias=randn(24) - 20)
    check_prefill(kernels, inputs, weights, PrefillMetadata((100,), (1,), DEVICE))


@pytest.mark.parametrize(
    ("heads", "dim", "taps", "lower_bound"),
    [(6, 128, 4, -5.0), (12, 24, 2, None), (3, 48, 5, None), (96, 8, 3, -5.0)],
)
def test_decode(kernels, dtype, heads, dim, taps, lower_bound):
    slots = [3, 1] if heads < 96 else [3]
    inputs, weights = kda_inputs(len(slots), heads, dim, dtype), kda_weights(heads, dim, lower_bound, taps)
    inputs.decay[0, ::5] = 300
    given, decay_up = inputs, randn(heads * dim, dim, dtype=dtype, scale=dim**-0.5) if lower_bound else None
    if decay_up is not None:
        given = inputs._replace(decay=strided(randn(len(slots), dim, dtype=dtype)))
        inputs = inputs._replace(decay=given.decay.double() @ decay_up.double().T)
    window, state = stale(4, taps - 1, 3 * heads * dim, dtype=dtype), stale(4, heads, dim, dim)
    window[slots] = randn(len(slots), *window.shape[1:], dtype=dtype)
    state[slots] = randn(len(slots), heads, dim, dim)

    expected, expected_states, expected_window = [], [], window.clone()
    for row, slot in enumerate(slots):
        token = inputs.rows(slice(row, row + 1))
        convolved, (expected_window[slot],) = reference.short_conv(token.qkv, weights.conv, window[slot])
        outputs, states = reference.kda(token._replace(qkv=convolved), weights, state[slot])
        expected.append(outputs)
        expected_states += states

    out = kernels.kda_decode(given, weights, window, state, ints(slots), decay_up)

    assert out.dtype == dtype
    assert_matches(out, torch.cat(expected), dtype)
    assert_matches(state[slots], torch.stack(expected_states), dtype)
    assert_unchanged(window, expected_window)
    assert state[[0, 2]].isnan().all()
