"""The operators that each stand for a few of torch's: the activation, the norm, and MLA's store and products."""

import pytest
import torch

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.kernels.mla.cache_rows import FP8
from kimi_launch.kernels.mla.store import InnerNorms
from tests.kernels import reference
from tests.kernels.tensors import DEVICE, assert_matches, assert_unchanged, ints, randn, stale, strided
from tests.kernels.test_large_offsets import far_apart, pool_ending_in
from tests.support.reference import nearest_fp8

BF16 = torch.bfloat16


@pytest.mark.parametrize(("tokens", "width", "caps"), [(19, 37, None), (2, 1100, (4.0, 25.0))])
def test_gated_activation(kernels, dtype, tokens, width, caps):
    gate_up = strided(randn(tokens, 2 * width, dtype=dtype, scale=10.0))
    expected = reference.activate(*gate_up.double().chunk(2, dim=1), caps)
    out = kernels.gated_activation(gate_up, Activation(caps))
    assert out.dtype == dtype
    assert_matches(out, expected, dtype)


@pytest.mark.parametrize(("tokens", "width"), [(35, 37), (2, 3584)])
def test_row_norm(kernels, dtype, tokens, width):
    x, weight = strided(randn(tokens, width, dtype=dtype, scale=0.1)), randn(width, dtype=dtype)
    out = kernels.row_norm(x, weight, 0.01)
    assert out.dtype == dtype
    assert_matches(out, reference.rms_norm(x.double(), weight, 0.01), dtype)


@pytest.mark.parametrize("low_rank", [True, False])
def test_mla_store_normalises_the_query_and_the_latent_part(kernels, dtype, low_rank):
    query, rows = strided(randn(5, 21, dtype=dtype, scale=0.1)), strided(randn(5, 207, dtype=dtype, scale=0.1))
    norms = InnerNorms(randn(21, dtype=dtype) if low_rank else None, randn(200, dtype=dtype), 0.01)
    pages, indices = stale(4, 3, 207, dtype=dtype), ints([11, 0, 4, 5, 6]).long()

    out = kernels.mla_store(query, rows, norms, pages, indices)

    assert_matches(out, reference.rms_norm(query.double(), norms.query, 0.01) if low_rank else query, dtype)
    stored = pages.flatten(0, 1)
    assert_matches(stored[indices, :200], reference.rms_norm(rows[:, :200].double(), norms.latent, 0.01), dtype)
    assert_unchanged(stored[indices, 200:], rows[:, 200:])
    assert stored[[1, 2, 3, 7, 8, 9, 10]].isnan().all()


@pytest.mark.parametrize("row_scale", [0.5, 0.003])
def test_mla_store_rounds_to_the_nearest_fp8(kernels, row_scale):
    exact = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (exact[1:] + exact[:-1]) / 2
    values = torch.cat([exact, ties, ties * 1.001, ties * 0.999, torch.tensor([465, 1e30, torch.inf, torch.nan])])
    keys, scale = (torch.stack([values, -values]) * row_scale).to(DEVICE), torch.tensor([row_scale], device=DEVICE)
    latent, norms = randn(2, 16), InnerNorms(None, randn(16, scale=0.1), 1e-6)
    pages = stale(1, 2, 16 + len(values)).to(FP8)

    kernels.mla_store(latent, torch.cat([latent, keys], dim=1), norms, pages, ints([0, 1]).long(), scale)

    expected = torch.cat([reference.rms_norm(latent.double(), norms.latent, 1e-6).float(), keys], dim=1) / scale
    assert_unchanged(pages[0, :, :-1].float(), nearest_fp8(expected[:, :-1].clamp(-448, 448)).float())
    assert pages[0, :, -1].float().isnan().all()


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 150, 9), (35, 20, 70)])
def test_head_product_keeps_the_last_columns_or_applies_a_gate(kernels, dtype, rows, inputs, outputs):
    x, gate = strided(randn(rows, 2, inputs + 5, dtype=dtype)), strided(randn(rows, 2 * outputs, dtype=dtype))
    matrices = randn(2, inputs + 3, outputs, dtype=dtype, scale=inputs**-0.5)[:, :inputs]
    own, kept = x.split([inputs, 5], dim=2)
    product = torch.einsum("rhi,hio->rho", own.double(), matrices.double())

    folded = kernels.head_product(x, matrices)
    gated = kernels.head_product(own, matrices.mT.contiguous().mT, gate)

    assert folded.dtype == gated.dtype == dtype
    assert_matches(folded[..., :outputs], product, dtype)
    assert_unchanged(folded[..., outputs:], kept)
    assert_matches(gated.flatten(1), product.flatten(1) * gate.double().sigmoid(), dtype)


def test_offsets_past_32_bits(kernels):
    x, weight = far_apart(randn(3, 1, 32, dtype=BF16))[:, 0], randn(32, dtype=BF16)
    exact, matrices = x.double(), randn(1, 32, 32, dtype=BF16)
    assert_matches(kernels.row_norm(x, weight, 1e-6), reference.rms_norm(exact, weight, 1e-6), BF16)
    assert_matches(kernels.gated_activation(x, Activation()), reference.activate(*exact.chunk(2, dim=1), None), BF16)

    pages, page = pool_ending_in(stale(4, 32, dtype=BF16))
    kernels.mla_store(x, x, InnerNorms(None, weight[:16], 1e-6), pages, 4 * page + torch.arange(3, device=DEVICE))
    assert_unchanged(pages[page, :3, 16:], x[:, 16:])

    gated = kernels.head_product(x.contiguous()[:, None], matrices, x)
    assert_matches(gated[:, 0], exact @ matrices[0].double() * exact.sigmoid(), BF16)
