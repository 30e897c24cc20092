import pytest
import torch

from kimi_launch.kernels.dense.sliced_linear import InputNorm, Matrix
from kimi_launch.kernels.registry.fusion import own_inputs
from tests.kernels import reference
from tests.kernels.tensors import assert_matches, randn, stale, strided


def test_the_ranks_terms_add_up_to_two_products_in_fp32(kernels, dtype):
    x, router = strided(randn(3, 40, dtype=dtype)), randn(21, 40, dtype=dtype)
    latent = Matrix(randn(70, 40).to(torch.float8_e4m3fn), randn(70))
    slices = [own_inputs(40, 4, rank) for rank in range(4)]
    assert list(map(len, slices)) == [16, 16, 8, 0]

    terms = [kernels.sliced_linear(x, (Matrix(router), latent), inputs, stale(3, 91)) for inputs in slices]

    both = torch.cat([router.double(), latent.values.double() * latent.scales[:, None]])
    assert_matches(sum(terms), x.double() @ both.T, torch.float32)


@pytest.mark.parametrize("rows", [2, 17], ids=["norm fused", "norm apart"])
def test_whole_rows_are_normalised_and_only_the_slice_is_read(kernels, dtype, rows):
    x, weight, add = strided(randn(rows, 1100, dtype=dtype)), randn(1100, dtype=dtype), randn(rows, 9, dtype=dtype)
    matrix = stale(9, 1100, dtype=dtype)
    matrix[:, 16:550] = randn(9, 534, dtype=dtype, scale=0.05)
    expected = reference.rms_norm(x.double(), weight, 0.01)[:, 16:550] @ matrix[:, 16:550].double().T + add

    out = kernels.sliced_linear(x, [Matrix(matrix)], range(16, 550), add, InputNorm(weight, 0.01), add)

    assert out is add
    assert_matches(out, expected, dtype)
