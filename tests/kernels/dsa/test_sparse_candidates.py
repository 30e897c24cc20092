"""Which of FlashInfer's attention kernels a B200 may try for K3 and for K3.1."""

import pytest

from kimi_launch.kernels.registry.support import KernelPolicy
from kimi_launch.workers.spec.kernel_candidates import fitting_flashinfer, flashinfer_sparse_mla_bytes
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from tests.support.golden import K3_SHAPES
from tests.support.workers.engines import settings_for


@pytest.mark.parametrize(
    ("shapes", "tokens_per_block", "offered"),
    [
        ("kimi-k3-shapes", 64, ["mla_decode", "mla_prefill"]),
        ("kimi-k3.1-shapes", 64, ["sparse_mla"]),
        ("kimi-k3.1-shapes", 16, []),
    ],
)
def test_only_what_is_called_and_fits_is_offered(shapes, tokens_per_block, offered):
    settings = settings_for(
        K3_SHAPES.with_name(shapes),
        parallel_config=ParallelConfig(16, 16, dp_size=16),
        dtype="bfloat16",
        tokens_per_block=tokens_per_block,
        kernels=KernelPolicy(capability=(10, 0)),
        self_check=True,
    )
    operators = ("mla_decode", "mla_prefill", "sparse_mla")
    assert [operator for operator in operators if fitting_flashinfer(settings, operator)] == offered
    assert bool(flashinfer_sparse_mla_bytes(settings, 1, 96)) == ("sparse_mla" in offered)
