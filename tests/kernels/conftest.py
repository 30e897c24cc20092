import pytest
import torch

from kimi_launch.kernels.registry.operators import NUMBA_OPERATORS, OPERATORS
from kimi_launch.kernels.suite import load_kernels
from tests.kernels.tensors import DEVICE

_TRITON = [pytest.param(each, marks=[pytest.mark.triton, pytest.mark.slow]) for each in ("triton", "triton-gpu-tiles")]


@pytest.fixture(params=["torch", pytest.param("numba", marks=pytest.mark.numba), *_TRITON])
def kernels(request, monkeypatch):
    """Each backend. The interpreter runs Triton twice: with its own wide tiles, and with a GPU's."""
    backend = request.param
    if backend == "numba":
        return load_kernels(dict.fromkeys(OPERATORS, "torch") | dict.fromkeys(NUMBA_OPERATORS, "numba"), DEVICE)
    if backend == "triton-gpu-tiles":
        if DEVICE.type == "cuda":
            pytest.skip("a GPU has only its own tiles")
        monkeypatch.setattr("kimi_launch.kernels.common.triton_common.WIDENING", 1)
        backend = "triton"
    return load_kernels(dict.fromkeys(OPERATORS, backend), DEVICE)


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
