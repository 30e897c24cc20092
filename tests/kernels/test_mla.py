import pytest
import torch

from kimi_launch.kernels.spans import Spans
from tests.kernels import reference
from tests.kernels.tensors import DEVICE, assert_matches, ints, paged, randn, strided


def check_prefill(kernels, dtype, spans, heads, page_size, nope=24, rope=12, value=20, latent=40):
    totals = [past + length for past, length in zip(spans.pasts, spans.lengths, strict=True)]
    sequences = [randn(total, latent + rope, dtype=dtype) for total in totals]
    query = strided(randn(sum(spans.lengths), heads, nope + rope, dtype=dtype))
    kv_up = randn(heads, nope + value, latent, dtype=dtype, scale=latent**-0.5)
    scale = (nope + rope) ** -0.5

    out = kernels.mla_prefill(query, kv_up, *paged(sequences, page_size), spans, scale)

    assert out.dtype == dtype
    for own, queries, rows in zip(out.split(spans.lengths), query.split(spans.lengths), sequences, strict=True):
        assert_matches(own, reference.mla_prefill(queries, kv_up, rows, scale), dtype)


@pytest.mark.parametrize(("heads", "page_size"), [(3, 1), (6, 48)])
def test_prefill_of_ragged_spans(kernels, dtype, heads, page_size):
    check_prefill(kernels, dtype, Spans((140, 1, 9), (0, 127, 70), DEVICE), heads, page_size)


@pytest.mark.parametrize("heads", [12, 96])
def test_prefill_takes_any_head_count(kernels, heads):
    check_prefill(kernels, torch.float32, Spans((7,), (11,), DEVICE), heads, page_size=5, rope=8)


def test_prefill_at_full_width(kernels, dtype):
    spans = Spans((40,), (70,), DEVICE)
    check_prefill(kernels, dtype, spans, heads=1, page_size=64, nope=128, rope=64, value=128, latent=512)


@pytest.mark.parametrize("capacity", [50, 128])
def test_prefill_over_several_rounds(kernels, dtype, capacity, monkeypatch):
    monkeypatch.setattr("kimi_launch.kernels.mla_prefill.triton_impl.MLA_PREFILL_ROWS", capacity)
    monkeypatch.setattr("kimi_launch.kernels.mla_prefill.torch_impl.TORCH_PREFILL_ROWS", capacity)
    check_prefill(kernels, dtype, Spans((3, 150, 2, 20), (0, 75, 0, 130), DEVICE), heads=2, page_size=16)


@pytest.mark.parametrize(
    ("heads", "latent", "rope", "page_size", "lengths"),
    [
        (6, 512, 64, 64, (300, 64)),
        (12, 40, 8, 5, (1, 0, 257, 33)),
        (96, 24, 12, 1, (70,)),
        (3, 40, 12, 48, (2400, 5)),
    ],
)
def test_decode(kernels, dtype, heads, latent, rope, page_size, lengths, monkeypatch):
    monkeypatch.setattr("kimi_launch.kernels.mla_decode.torch_impl.SPLIT_ROWS", 512)
    sequences = [randn(length, latent + rope, dtype=dtype) for length in lengths]
    query = randn(heads, len(lengths), latent + rope, dtype=dtype).transpose(0, 1)
    scale = 2 * (latent + rope) ** -0.5

    out, lse = kernels.mla_decode(query, *paged(sequences, page_size), ints(lengths), latent, scale)

    assert (out.dtype, lse.dtype) == (dtype, torch.float32)
    for index, rows in enumerate(sequences):
        if len(rows):
            expected, expected_lse = reference.mla_decode(query[index], rows, latent, scale)
            assert_matches(out[index], expected, dtype)
            assert_matches(lse[index], expected_lse, dtype)
        else:
            assert (out[index] == 0).all()
            assert (lse[index] == -torch.inf).all()
