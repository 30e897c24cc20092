"""FlashInfer's KDA prefill. `pretended` runs its Python code alone; `real` needs it installed, on Blackwell."""

from types import SimpleNamespace

import pytest
import torch

from kimi_launch.kernels.common.spans import PaddedSpans, PrefillMetadata, StateSnapshot
from kimi_launch.kernels.registry.attention_kernels import ATTENTION_KERNELS, KdaPrefillShape
from kimi_launch.kernels.registry.candidate import BLACKWELL
from kimi_launch.kernels.registry.flashinfer_install import missing_for
from kimi_launch.kernels.suite import load_kernel
from tests.kernels.kda.test_kda import check_prefill
from tests.kernels.tensors import DEVICE, assert_unchanged, ints, kda_inputs, kda_weights, randn
from tests.support.gpu.flashinfer import pretended_flashinfer
from tests.support.gpu.flashinfer_kda import EMPTY_PACKAGES, kda_prefill_kernel

pytestmark = [pytest.mark.slow, pytest.mark.triton]

(KERNEL,) = ATTENTION_KERNELS["kda_prefill"]
# Its segments: 5 tokens; 34; the first span's last token, alone with the next span's; and the rest.
SNAPSHOTS = tuple(StateSnapshot(*each) for each in [(0, 5, 5), (0, 39, 6), (1, 1, 7), (2, 17, 8)])
RAGGED = PrefillMetadata((40, 3, 17, 1), (12, 0, 0, 9), DEVICE, SNAPSHOTS)


def check(spans, heads=3, dim=128, lower_bound=-3.0):
    load_kernel("kda_prefill", "triton", DEVICE)  # which turns the interpreter on
    kernels = SimpleNamespace(kda_prefill=load_kernel("kda_prefill", "cute-dsl", DEVICE))
    inputs = kda_inputs(sum(spans.lengths), heads, dim, torch.bfloat16)
    check_prefill(kernels, inputs, kda_weights(heads, dim, lower_bound), spans)


@pytest.fixture(scope="class")
def package(tmp_path_factory):
    cache = tmp_path_factory.mktemp("flashinfer")
    with pretended_flashinfer(cache, kda_prefill_kernel, empty_packages=EMPTY_PACKAGES) as record:
        yield record


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the stand-in is for a CPU")
class TestPretended:
    def test_ragged_spans_with_snapshots_take_one_compiled_kernel(self, package):
        check(RAGGED)
        assert (package.launches, package.variants) == (["cute-dsl"] * 3, ["engine"])

    @pytest.mark.parametrize(
        "change", [*({"heads": heads} for heads in range(10, 17)), {"dim": 64}, {"lower_bound": None}], ids=str
    )
    def test_the_table_sends_nothing_that_flashinfer_rejects(self, package, change):
        sizes = {"heads": 3, "dim": 128, "lower_bound": -3.0} | change
        try:
            check(PrefillMetadata((2,), (0,), DEVICE), **sizes)
            rejected = False
        except ValueError:
            rejected = True
        shape = KdaPrefillShape(sizes["heads"], sizes["dim"], "bfloat16", sizes["lower_bound"])
        assert rejected == bool(KERNEL.misfit(shape))


def test_a_graphs_spans_go_to_triton():
    arrays = PaddedSpans.arrays(PrefillMetadata((3,), (0,), DEVICE), first_row=1, size=64, shape=(1, 1))
    spans = PaddedSpans(*map(ints, arrays), chunk_size=64)
    arguments = kda_inputs(4, 1, 16, torch.bfloat16), kda_weights(1, 16, -5.0), randn(2, 1, 16, 16), ints([1]), spans
    assert_unchanged(*(load_kernel("kda_prefill", backend, DEVICE)(*arguments) for backend in ("triton", "cute-dsl")))


@pytest.mark.skipif(
    DEVICE.type != "cuda" or torch.cuda.get_device_capability() not in BLACKWELL, reason="needs a Blackwell GPU"
)
def test_the_real_kernel_equals_the_reference():
    if missing := missing_for(KERNEL, torch.cuda.get_device_capability()):
        pytest.skip(missing)
    check(RAGGED, heads=6)
