import pytest
import torch

from kimi_launch.kernels.dense.fp8_linear import torch_impl
from kimi_launch.kernels.registry.operators import OPERATORS
from kimi_launch.kernels.registry.tuning import trying
from kimi_launch.kernels.registry.tuning_file import CHOICES
from kimi_launch.kernels.suite import load_kernels
from kimi_launch.workers.spec.model_config import read_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.weights.inventory import distinct_weights
from tests.kernels.tensors import DEVICE, assert_matches, assert_unchanged, randn, stale, strided
from tests.kernels.test_large_offsets import far_apart
from tests.support.golden import K3_SHAPES
from tests.support.gpu.triton_trace import recorded_launches

pytestmark = [pytest.mark.triton, pytest.mark.slow]

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


@pytest.fixture(params=["torch", "triton"])
def fp8_linear(request, monkeypatch):
    monkeypatch.setattr(torch_impl, "SLAB_VALUES", 5000)
    return load_kernels(dict.fromkeys(OPERATORS, request.param), DEVICE).fp8_linear


def matrix(outputs, inputs):
    values = randn(outputs, inputs, scale=100).clamp(-448, 448).to(FP8)
    scales = (0.5 + randn(outputs).abs()) / 100 / inputs**0.5
    return values, scales, values.double() * scales[:, None]


# Each tiling, with the inputs whole and in parts; the last has a second, shorter band of rows.
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [(1, 1, 7), (3, 70, 3100), (17, 131, 45), (33, 9, 2100), (130, 5, 70), (2400, 130, 20)],
)
def test_the_product(fp8_linear, dtype, rows, outputs, inputs):
    rows = rows if dtype == BF16 else min(rows, 150)
    x, (values, scales, weight) = strided(randn(rows, inputs, dtype=dtype)), matrix(outputs, inputs)
    out = fp8_linear(x, values, scales)
    assert (out.dtype, out.is_contiguous()) == (dtype, True)
    assert_matches(out, x.double() @ weight.T, dtype)


@pytest.mark.parametrize("inputs", [40, 2050])
@pytest.mark.parametrize("in_place", [True, False])
def test_add_and_out_may_be_strided_and_one_tensor(fp8_linear, dtype, inputs, in_place):
    x, (values, scales, weight) = randn(3, inputs, dtype=dtype), matrix(13, inputs)
    wider, addend = stale(4, 30, dtype=dtype), randn(3, 13, dtype=dtype)
    out = wider[:3, 5:18]
    add = out.copy_(addend) if in_place else strided(addend)
    assert fp8_linear(x, values, scales, add, out) is out
    assert_matches(out, x.double() @ weight.T + addend, dtype)
    assert wider.isnan().sum() == wider.numel() - out.numel()


def test_each_setting_reaches_the_kernel_and_keeps_the_product():
    fp8_linear = load_kernels(dict.fromkeys(OPERATORS, "triton"), DEVICE).fp8_linear
    x, (values, scales, weight) = randn(40, 2100, dtype=BF16), matrix(70, 2100)
    with trying({}) as defaults, recorded_launches():
        fp8_linear(x, values, scales)
    ((key, default),) = defaults.items()
    other = {"rows": 32, "outputs": 64, "inputs": 256, "warps": 4, "stages": 2, "overlap": 0}
    assert default.keys() == other.keys() == CHOICES["fp8_linear"].keys()
    with trying({key: other}):
        assert_matches(fp8_linear(x, values, scales), x.double() @ weight.T, BF16)
        with recorded_launches() as launches:
            fp8_linear(x, values, scales)
    constants = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps", "num_stages")
    assert [launches[0].kwargs[name] for name in constants] == [32, 64, 256, 4, 2]


def test_every_code_is_read_exactly(fp8_linear, dtype):
    codes = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8, device=DEVICE)
    values = codes.view(FP8)[:, None]
    out = fp8_linear(torch.ones(1, 1, dtype=dtype, device=DEVICE), values, torch.ones(254, device=DEVICE))
    assert_unchanged(out, values.T.to(dtype))


@pytest.mark.parametrize("inputs", [16, 2048])
def test_rows_past_32_bit_offsets(fp8_linear, inputs):
    x, (values, scales, weight) = randn(3, inputs, dtype=BF16), matrix(16, inputs)
    add = randn(3, 16, dtype=BF16)
    out = far_apart(add)
    assert_matches(fp8_linear(far_apart(x), values, scales, out, out), x.double() @ weight.T + add, BF16)


@pytest.mark.parametrize("layout", [ParallelConfig(16, 16), ParallelConfig(16, 16, dp_size=16)], ids=["TEP16", "DEP16"])
def test_k3s_launches_fill_a_gpu_and_doubling_row_counts_meet_them_all(layout):
    fp8_linear = load_kernels(dict.fromkeys(OPERATORS, "triton"), DEVICE).fp8_linear

    def launches(shape, rows):
        values, scales = torch.empty(shape, dtype=FP8, device="meta"), torch.empty(shape[0], device="meta")
        with recorded_launches() as recorded:
            fp8_linear(torch.empty(rows, shape[1], dtype=BF16, device="meta"), values, scales)
        return recorded

    def variants(shape, row_counts):
        return {(each.name, str(each.kwargs)) for rows in row_counts for each in launches(shape, rows)}

    weights = [weight for weight, _ in distinct_weights(read_config(K3_SHAPES)) if weight.fp8_capable]
    for shape in {weight.held_shape(layout) for weight in weights}:
        assert variants(shape, range(1, 8192, 31)) <= variants(shape, [2**power for power in range(14)])
        for rows in (1, 64):
            tiles, parts = launches(shape, rows)[0].grid
            small = shape[0] * shape[1] < 2**24  # about 2 us of reading, which a second launch would double
            assert small or tiles * parts >= 0.95 * 148, (shape, rows)
