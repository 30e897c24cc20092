import gc
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from kimi_launch.kernels.common.cpu.memory import HUGE_PAGE_BYTES
from kimi_launch.workers.holder.memory import SharedMemory
from kimi_launch.workers.holder.server import WEIGHTS, Holder
from kimi_launch.workers.worker import Worker
from tests.support.golden import MODELS, text_cases
from tests.support.workers.engines import DEVICE, assert_golden, complete, greedy, settings_for

CASE = text_cases("mini-k3")["len63"]


def answer(settings, client):
    rank = Worker(settings, 0, DEVICE, holder=client)
    rank.load()
    rank.allocate()
    return complete(rank.engine(), [greedy(0, CASE["prompt"])])[0], rank.status()


@pytest.mark.parametrize(("dtype", "backend"), [("float32", "auto"), ("bfloat16", "auto"), ("bfloat16", "torch")])
def test_a_second_rank_needs_no_checkpoint_however_the_first_arranged_its_matrices(tmp_path, dtype, backend):
    folder, holder = shutil.copytree(MODELS["mini-k3"], tmp_path / "model"), Holder()
    settings = settings_for(folder, dtype=dtype, backend=backend)
    first, loaded = answer(settings, holder.client)
    shutil.rmtree(folder)
    second, mapped = answer(settings, holder.client)
    assert (loaded.mapped_weights, mapped.mapped_weights) == (False, True)
    assert (second.token_ids, second.logprobs) == (first.token_ids, first.logprobs)


def test_weights_that_were_arranged_for_other_kernels_are_loaded_again():
    holder, settings = Holder(), settings_for()
    answer(settings, holder.client)
    held = holder.contents[WEIGHTS]
    holder.contents[WEIGHTS] = held._replace(note=pickle.dumps(pickle.loads(held.note)._replace(arrangement="another")))
    output, status = answer(settings, holder.client)
    assert (status.mapped_weights, status.holder_fault) == (False, None)
    assert_golden(output, CASE)


def test_a_rank_that_cannot_map_its_weights_says_so_and_owns_them(monkeypatch):
    def refuse(*_):
        raise OSError("no room to map")

    holder, settings = Holder(), settings_for()
    answer(settings, holder.client)
    monkeypatch.setattr(SharedMemory, "__init__", refuse)
    output, status = answer(settings, holder.client)
    assert (status.holder_fault, holder.contents) == ("could not map its held weights: no room to map", {})
    assert_golden(output, CASE)


def test_a_rank_whose_holder_has_gone_owns_its_weights():
    gone = replace(Holder().client, address="\0kimi-launch-holder-gone")
    output, status = answer(settings_for(), gone)
    assert status.holder_fault.startswith("could not reach its holder")
    assert_golden(output, CASE)


def test_a_holder_outlives_a_client_that_leaves_part_way():
    client = Holder().client
    client._ask("keep", WEIGHTS, None).close()
    assert client.contents() == {}


def test_shared_memory_starts_at_a_huge_page_and_is_unmapped_with_its_last_tensor():
    def is_mapped():
        gc.collect()
        return "kimi-launch-aligned" in Path("/proc/self/maps").read_text()

    tensor = SharedMemory.create("aligned", 5000, torch.device("cpu")).bytes_at(0, 5000).fill_(1)
    assert (tensor.data_ptr() % HUGE_PAGE_BYTES, is_mapped(), int(tensor.sum())) == (0, True, 5000)
    del tensor
    assert not is_mapped()
