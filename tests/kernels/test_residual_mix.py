import pytest

from kimi_launch.kernels.dense.attn_res import Mix
from tests.kernels import reference
from tests.kernels.tensors import assert_matches, randn, stale, strided


@pytest.mark.parametrize("adds", [True, False])
@pytest.mark.parametrize(("tokens", "hidden", "rows"), [(37, 72, 0), (37, 72, 3), (1, 33, 5), (3, 7168, 8)])
def test_add_mix_and_norm(kernels, dtype, tokens, hidden, rows, adds):
    running = randn(tokens, hidden, dtype=dtype)
    update = strided(randn(tokens, hidden, dtype=dtype)) if adds else None
    norm, score_norm = 1 + randn(2, hidden, dtype=dtype, scale=0.2)
    block_residuals = stale(rows + 1, tokens + 5, hidden, dtype=dtype)
    block_residuals[:rows, :tokens] = randn(rows, tokens, hidden, dtype=dtype, scale=3)
    proj = randn(hidden, dtype=dtype, scale=2 * hidden**-0.5)
    mix = Mix(block_residuals[:rows, :tokens], score_norm, proj) if rows else None
    total = running.double() + (update if adds else 0)

    out = kernels.residual_mix(running, update, mix, norm, 1e-5)

    assert out.dtype == dtype
    assert_matches(running, total, dtype)
    assert_matches(out, reference.residual_mix(running, mix, norm, 1e-5), dtype)


def test_scores_too_large_for_exp(kernels, dtype):
    running, norm = randn(5, 72, dtype=dtype), randn(72, dtype=dtype)
    mix = Mix(randn(4, 5, 72, dtype=dtype), norm, randn(72, dtype=dtype, scale=100))
    out = kernels.residual_mix(running, None, mix, norm, 1e-5)
    assert_matches(out, reference.residual_mix(running, mix, norm, 1e-5), dtype)
