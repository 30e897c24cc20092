"""The last entry of a pool of more than 2^31 elements. On a CPU, the untouched rest takes no memory."""

import math

import torch

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.kernels.common.runs import Records, VerifyMetadata
from kimi_launch.kernels.common.spans import PrefillMetadata, StateSnapshot
from kimi_launch.kernels.dense.attn_res import Mix
from kimi_launch.kernels.dsa.store import KeyNorm
from kimi_launch.kernels.dsa.types import IndexKeys, IndexQueries
from kimi_launch.kernels.moe.fused_moe import ExpertMatrices
from tests.kernels import reference
from tests.kernels.tensors import DEVICE, assert_matches, assert_unchanged, ints, kda_inputs, kda_weights, randn

BF16 = torch.bfloat16


def pool_ending_in(entry):
    """The pool and the index of its last entry. The one before that also lies past 2^31."""
    last = math.ceil(2**31 / entry.numel()) + 1
    pool = entry.new_empty(last + 1, *entry.shape)
    pool[last] = entry
    return pool, last


def far_apart(rows):
    """The same rows, with a stride that fits 32 bits though the last row's offset does not."""
    stride = 2**31 // (len(rows) - 1) + 16
    return rows.new_empty(len(rows), stride)[:, : rows[0].numel()].view(rows.shape).copy_(rows)


def test_short_conv(kernels):
    x, weight, before = far_apart(randn(5, 48, dtype=BF16)), randn(48, 4), randn(3, 48, dtype=BF16)
    window, slot = pool_ending_in(before)
    spans = PrefillMetadata((5,), (8,), DEVICE, (StateSnapshot(0, 2, slot - 1),))
    expected, windows = reference.short_conv(x, weight, before)
    assert_matches(kernels.short_conv(x, weight, window, ints([slot]), spans), expected, BF16)
    assert_unchanged(window[-2:], torch.stack([windows[1], windows[-1]]))


def test_kda_prefill(kernels):
    inputs, weights, before = kda_inputs(5, 2, 16, BF16), kda_weights(2, 16, -5.0), randn(2, 16, 16)
    inputs = inputs._replace(qkv=far_apart(inputs.qkv))
    state, slot = pool_ending_in(before)
    spans = PrefillMetadata((5,), (8,), DEVICE, (StateSnapshot(0, 2, slot - 1),))
    expected, states = reference.kda(inputs, weights, before)
    assert_matches(kernels.kda_prefill(inputs, weights, state, ints([slot]), spans), expected, BF16)
    assert_matches(state[-2:], torch.stack([states[1], states[-1]]), BF16)


def test_kda_decode(kernels):
    inputs, weights = kda_inputs(1, 2, 16, BF16), kda_weights(2, 16, -5.0)
    window, slot = pool_ending_in(randn(3, 96, dtype=BF16))
    # Slots overlap here, to keep the address space small; only one of them is used.
    state = window.new_empty(2**31 + 2048, dtype=torch.float32).as_strided((slot + 1, 2, 16, 16), (288, 256, 16, 1))
    state[slot] = randn(2, 16, 16)
    convolved, windows = reference.short_conv(inputs.qkv, weights.conv, window[slot])
    expected, states = reference.kda(inputs._replace(qkv=convolved), weights, state[slot])
    assert_matches(kernels.kda_decode(inputs, weights, window, state, ints([slot])), expected, BF16)
    assert_matches(state[slot], states[0], BF16)
    assert_unchanged(window[slot], windows[0])


def test_kda_verify_and_replay(kernels):
    inputs, weights = kda_inputs(5, 2, 16, BF16), kda_weights(2, 16, -5.0)
    inputs = inputs._replace(qkv=far_apart(inputs.qkv))
    state, slot = pool_ending_in(randn(2, 16, 16))
    window = inputs.qkv.new_empty(slot + 1, 3, 96)
    window[slot] = randn(3, 96, dtype=BF16)
    records = Records(window.new_empty(slot + 1, 5, 96), state.new_empty(slot + 1, 5, 3, 2, 16))
    convolved, windows = reference.short_conv(inputs.qkv, weights.conv, window[slot].clone())
    expected, states = reference.kda(inputs._replace(qkv=convolved), weights, state[slot])
    out = kernels.kda_verify(inputs, weights, window, state, VerifyMetadata.of((slot,), (5,), DEVICE), records)
    assert_matches(out, expected, BF16)
    layer = Records(*(each[None] for each in records))
    kernels.kda_replay(window[None], state[None], layer, ints([[2], [slot], [slot - 1]]))
    assert_matches(state[slot - 1], states[1], BF16)
    assert_unchanged(window[slot - 1], windows[1])


def test_mla(kernels):
    rows, kv_up = randn(16, 48, dtype=BF16), randn(2, 32, 32, dtype=BF16, scale=0.2)
    pages, page = pool_ending_in(rows)
    query = randn(4, 2, 32, dtype=BF16)
    out = kernels.mla_prefill(query, kv_up, pages, ints([[page]]), PrefillMetadata((4,), (12,), DEVICE), 0.2)
    assert_matches(out, reference.mla_prefill(query, kv_up, rows, 0.2), BF16)

    query = randn(1, 2, 48, dtype=BF16)
    out, _ = kernels.mla_decode(query, pages, ints([[page]]), ints([16]), 32, 0.2)
    assert_matches(out[0], reference.mla_decode(query[0], rows, 32, 0.2)[0], BF16)


def test_experts(kernels, monkeypatch):
    monkeypatch.setattr("kimi_launch.kernels.moe.fused_moe.triton_gemm.MAX_PROGRAMS", 4)
    hidden, width = 4096, 1024
    gate_up, expert = pool_ending_in(randn(2 * width, hidden, dtype=BF16, scale=hidden**-0.5))
    down = gate_up.new_empty(expert + 1, hidden, width)
    down[expert] = randn(hidden, width, dtype=BF16)
    routing = ints([[expert]]), randn(1, 1)
    arguments = (randn(1, hidden, dtype=BF16), *routing, ExpertMatrices(gate_up), ExpertMatrices(down))
    out = kernels.experts(*arguments, Activation())
    assert_matches(out, reference.experts(*arguments, Activation()), BF16)


def test_residual_mix(kernels):
    running, (norm, proj) = randn(2, 64, dtype=BF16), randn(2, 64, dtype=BF16, scale=0.3)
    mix = Mix(far_apart(randn(3, 2, 64, dtype=BF16)), norm, proj)
    out = kernels.residual_mix(running, None, mix, norm, 1e-5)
    assert_matches(out, reference.residual_mix(running, mix, norm, 1e-5), BF16)


def test_sparse_attention(kernels):
    keys, (pages, page) = far_apart(randn(5, 32, dtype=BF16)), pool_ending_in(randn(16, 32, dtype=BF16))
    cache, table, norm = IndexKeys(pages), ints([[page]]), KeyNorm(randn(32), randn(32), 1e-5)
    kernels.indexer_store(keys, norm, cache, page * 16 + torch.arange(11, 16, device=DEVICE))
    assert_matches(pages[page, 11:], torch.layer_norm(keys.float(), (32,), *norm), BF16)

    queries = IndexQueries(randn(5, 8, 32, dtype=BF16), far_apart(randn(5, 8, dtype=BF16)))
    scores = queries.weights[-1].double() @ (queries.query[-1].double() @ pages[page].double().T).relu()
    best = scores.topk(3).indices.sort().values
    prefilled = kernels.indexer_prefill(queries, cache, table, PrefillMetadata((5,), (11,), DEVICE), 3)
    runs = VerifyMetadata.of((1,), (5,), DEVICE)
    verified, _ = kernels.indexer_decode(queries, cache, table.repeat(5, 1), ints(range(12, 17)), 3, None, runs)
    assert prefilled.rows[-1].tolist() == verified.rows[-1].tolist() == (page * 16 + best).tolist()

    query, chosen = far_apart(randn(5, 2, 32, dtype=BF16)), pages[page, best].double()
    out, _ = kernels.sparse_mla(query, pages, verified, 16, 0.2)
    assert_matches(out[-1], (query[-1].double() @ chosen.T * 0.2).softmax(1) @ chosen[:, :16], BF16)
