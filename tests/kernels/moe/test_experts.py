import pytest
import torch

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.kernels.moe.fused_moe import ExpertMatrices
from kimi_launch.kernels.moe.fused_moe.mxfp8 import round_to_mxfp8
from kimi_launch.kernels.moe.fused_moe.torch_impl import _every_expert_on_every_token
from tests.kernels import reference
from tests.kernels.tensors import DEVICE, assert_matches, assert_unchanged, ints, randn, stale, strided

SILU, SITU = Activation(), Activation(soft_caps=(4.0, 25.0))


def plain(experts, outputs, inputs, dtype, matrices=1):
    return ExpertMatrices(randn(experts, outputs, inputs, dtype=dtype, scale=3 * inputs**-0.5))


def mxfp4(experts, outputs, inputs, dtype, matrices=1):
    values = torch.randint(256, (experts, outputs, inputs // 2), dtype=torch.uint8)
    scales = torch.randint(121, 126, (experts, outputs, inputs // 32), dtype=torch.uint8)
    return ExpertMatrices(values.to(DEVICE), scales.to(DEVICE), "mxfp4")


def nvfp4(experts, outputs, inputs, dtype, matrices):
    """The scales take every finite e4m3 value from 0 up, and gate and up differ in their global ones."""
    values = torch.randint(256, (experts, outputs, inputs // 2), dtype=torch.uint8)
    scales = torch.randint(127, (experts, outputs, inputs // 16), dtype=torch.uint8).view(torch.float8_e4m3fn)
    global_scales = (0.2 + torch.rand(experts, matrices)) * 0.01 * inputs**-0.5
    return ExpertMatrices(values.to(DEVICE), scales.to(DEVICE), "nvfp4", global_scales.to(DEVICE))


def route(tokens, chosen, held, elsewhere):
    """Distinct choices, among this rank's experts and `elsewhere` more on each side of them."""
    return ints(torch.rand(tokens, held + 2 * elsewhere).topk(chosen).indices - elsewhere)


def check(kernels, dtype, expert_ids, held, hidden=32, width=32, make=plain, activation=SITU, **options):
    x = strided(randn(len(expert_ids), hidden, dtype=dtype))
    weights = randn(*expert_ids.shape).sigmoid()
    matrices = make(held, 2 * width, hidden, dtype, 2), make(held, hidden, width, dtype, 1)
    arguments = (x, expert_ids, weights, *matrices, activation)
    out = kernels.experts(*arguments, **options)
    assert out.dtype == dtype
    assert_matches(out, reference.experts(*arguments, options.get("fp8_activations")), dtype)


@pytest.mark.parametrize(
    ("make", "hidden", "width", "activation"),
    [
        (plain, 72, 23, SILU),
        (plain, 150, 70, SITU),
        (mxfp4, 160, 96, SITU),
        (mxfp4, 32, 32, SILU),
        (mxfp4, 512, 256, SITU),
        (nvfp4, 144, 80, SITU),
    ],
)
def test_any_width(kernels, dtype, make, hidden, width, activation):
    check(kernels, dtype, route(21, 3, held=3, elsewhere=2), 3, hidden, width, make, activation)


@pytest.mark.parametrize(("tokens", "held"), [(1, 5), (9, 16), (9, 56)])
def test_few_rows_for_each_expert(kernels, tokens, held):
    check(kernels, torch.float32, route(tokens, 4, held, elsewhere=1), held, make=mxfp4)


def test_one_expert_takes_every_token(kernels, dtype):
    check(kernels, dtype, ints([[7, 1, -3, 9]] * 300), held=3)


def test_tiles_for_little_shared_memory(kernels, monkeypatch):
    monkeypatch.setattr("kimi_launch.kernels.common.triton_common.shared_bytes", lambda _: 99 * 1024)
    check(kernels, torch.bfloat16, route(40, 2, held=2, elsewhere=1), held=2, hidden=150, width=70)


@pytest.mark.parametrize("tokens", [2, 16], ids=["summed in the GEMM", "summed apart"])
def test_no_token_chooses_this_rank(kernels, tokens):
    ids = ints([[-1, 3], [4, -20]] * (tokens // 2))
    check(kernels, torch.float32, ids, held=3, hidden=150, out=stale(tokens, 150))


def test_a_small_step_has_the_bits_of_a_larger_one_that_begins_with_it(kernels, monkeypatch):
    """Triton sums the small one in its second GEMM, whose three programs here take several tiles each."""
    monkeypatch.setattr("kimi_launch.kernels.moe.fused_moe.triton_gemm.MAX_PROGRAMS", 3)
    x, ids, weights = randn(16, 150), route(16, 2, held=2, elsewhere=1), randn(16, 2)
    x[3], weights[3], ids[3] = torch.nan, torch.nan, -1  # a stale row, which must spoil no other
    matrices = plain(2, 32, 150, x.dtype), plain(2, 150, 16, x.dtype)
    small, large = (kernels.experts(x[:n], ids[:n], weights[:n], *matrices, SITU) for n in (11, 16))
    assert_matches(small, reference.experts(x[:11], ids[:11], weights[:11], *matrices, SITU), x.dtype)
    if kernels.experts.__module__.endswith("triton_impl"):
        assert_unchanged(small, large[:11])


@pytest.mark.parametrize(
    ("make", "hidden", "width", "elsewhere"), [(plain, 150, 70, 0), (mxfp4, 32, 96, 1), (nvfp4, 48, 16, 1)]
)
def test_more_rows_than_the_workspace_holds(kernels, dtype, make, hidden, width, elsewhere, monkeypatch):
    monkeypatch.setattr("kimi_launch.kernels.registry.support.MIN_EXPERT_ROWS", 130)
    monkeypatch.setattr("kimi_launch.kernels.moe.fused_moe.triton_gemm.MAX_PROGRAMS", 2)
    check(kernels, dtype, route(200, 3, 4, elsewhere), 4, hidden, width, make, num_experts=400)


def awkward_runs():
    """Runs of every size, with ties, subnormals, zeros, and peaks on either side of a change of scale."""
    x = randn(6, 96) * 2 ** (randn(6, 96) * 4).round() * 2 ** (randn(6, 3) * 20).round().repeat_interleave(32, 1)
    x[0] = 0
    x[0, :6] = x.new_tensor([448, 17, 19, -(2**-10), 3 * 2**-10, 2**-9])
    x[0, 32:36] = x.new_tensor([-449, 2**-9, 3 * 2**-9, 2**-8])
    return x


def test_rounding_to_mxfp8_follows_the_format():
    x = awkward_runs()
    rounded = round_to_mxfp8(x)
    assert_unchanged(rounded.double(), reference.mxfp8(x))
    assert rounded[0, :6].tolist() == [448, 16, 20, 0, 2**-8, 2**-9]
    assert rounded[0, 32:36].tolist() == [-448, 0, 2**-7, 2**-8]


@pytest.mark.triton
def test_triton_rounds_to_the_same_mxfp8():
    from kimi_launch.kernels.moe.fused_moe.triton_mxfp8 import quantise

    x = strided(awkward_runs())
    values, scales = quantise(x)
    held = values.view(torch.float8_e4m3fn).double() * 2 ** (scales.double() - 127).repeat_interleave(32, 1)
    assert_unchanged(held, reference.mxfp8(x))


@pytest.mark.parametrize(
    ("tokens", "hidden", "width", "dtype"), [(3, 512, 96, torch.float32), (17, 160, 32, torch.bfloat16)], ids=str
)
def test_fp8_activations(kernels, tokens, hidden, width, dtype):
    """In FP32 the tolerance is far below the effect of either rounding."""
    check(kernels, dtype, route(tokens, 2, held=2, elsewhere=1), 2, hidden, width, mxfp4, fp8_activations=True)


def test_fp8_activations_beyond_the_workspace(kernels, monkeypatch):
    monkeypatch.setattr("kimi_launch.kernels.registry.support.MIN_EXPERT_ROWS", 64)
    check(kernels, torch.float32, route(40, 2, 2, 0), 2, 64, 96, mxfp4, num_experts=400, fp8_activations=True)


def test_nvfp4_in_a_step_that_is_summed_in_the_gemm(kernels):
    check(kernels, torch.bfloat16, route(2, 2, held=3, elsewhere=0), 3, 144, 48, nvfp4)


def test_nvfp4_without_reading_the_routing_back():
    """This is the way of torch's version on a GPU, where the self-check trusts it."""
    x, ids, weights = randn(5, 48), route(5, 2, held=3, elsewhere=1), randn(5, 2)
    arguments = x, ids, weights, nvfp4(3, 64, 48, x.dtype, 2), nvfp4(3, 48, 32, x.dtype, 1), SITU
    assert_matches(_every_expert_on_every_token(*arguments), reference.experts(*arguments), x.dtype)
