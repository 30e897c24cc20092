"""The holder's calls into CUDA's driver run against a stand-in that is compiled with the driver's own header."""

import ctypes
import gc
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from kimi_launch.workers.holder import cuda_memory
from kimi_launch.workers.holder.memory import HeldMemory
from kimi_launch.workers.holder.server import WEIGHTS, Holder
from tests.support.needs import skip_or_fail

SOURCE = Path(__file__).parents[2] / "support" / "gpu" / "driver_memory.c"
GPU = torch.device("cuda", 3)
NBYTES = 2**32 + 12345  # It needs 64 bits and some rounding. Only the pages that are touched take memory.


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    triton, compiler = find_spec("triton"), shutil.which("cc")
    if not (triton and compiler):
        skip_or_fail("the driver's stand-in needs a C compiler, and Triton's cuda.h")
    headers = Path(triton.origin).parent / "backends" / "nvidia" / "include"
    path = tmp_path_factory.mktemp("driver") / "driver.so"
    subprocess.run([compiler, "-shared", "-fPIC", "-I", headers, SOURCE, "-o", path], check=True)
    return ctypes.CDLL(str(path))


def view_of(run, device):
    """As torch does on a GPU, this reads the interface and keeps its owner alive."""
    interface = run.__cuda_array_interface__
    (pointer, is_read_only), (nbytes,) = interface["data"], interface["shape"]
    assert (device, interface["typestr"], is_read_only) == (GPU, "|u1", False)
    memory = (ctypes.c_uint8 * nbytes).from_address(pointer)
    memory.owner = run
    return torch.frombuffer(memory, dtype=torch.uint8)


def outstanding(driver):
    gc.collect()
    return [ctypes.c_int.in_dll(driver, name).value for name in ("handles", "mappings", "reservations")]


@pytest.fixture
def driver(library, monkeypatch):
    monkeypatch.setattr(cuda_memory, "_driver", lambda: library)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    monkeypatch.setattr(torch, "as_tensor", view_of)
    yield library
    assert outstanding(library) == [0, 0, 0]


def test_a_second_rank_maps_what_the_first_has_left(driver):
    client = Holder().client
    first = HeldMemory(client)
    memory = first.create(WEIGHTS, NBYTES, GPU)
    memory.bytes_at(NBYTES - 3, 3).copy_(torch.tensor([7, 8, 9]))
    first.keep(WEIGHTS, memory)
    del memory
    assert outstanding(driver) == [0, 0, 0]

    last_bytes = HeldMemory(client).map(WEIGHTS, GPU).bytes_at(NBYTES - 4, 4)
    assert outstanding(driver) == [0, 1, 1]  # The tensor alone keeps its mapping.
    assert last_bytes.tolist() == [0, 7, 8, 9]


def test_the_drivers_refusal_is_named(driver):
    held = HeldMemory(Holder().client)
    assert held.create(WEIGHTS, 2**41, GPU) is None
    assert held.fault == "could not share its weights: cuMemCreate failed with CUDA_ERROR_OUT_OF_MEMORY"


def copy_of(run, device):
    return view_of(run, device).clone()


def refusal_of(run, device):
    raise RuntimeError("it is on no device")


@pytest.mark.parametrize(("as_tensor", "cause"), [(copy_of, "it makes a copy"), (refusal_of, "it is on no device")])
def test_memory_that_torch_cannot_use_in_place_is_not_shared(driver, monkeypatch, caplog, as_tensor, cause):
    monkeypatch.setattr(torch, "as_tensor", as_tensor)
    held = HeldMemory(Holder().client)
    assert held.create(WEIGHTS, NBYTES, GPU) is None
    assert held.fault == f"could not share its weights: torch cannot use the mapped memory: {cause}"
    assert caplog.messages == [f"this rank {held.fault}"]
    assert outstanding(driver) == [0, 0, 0]  # or the rank's own weights would find no room
