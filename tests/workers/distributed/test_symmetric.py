"""Real gloo ranks, with stand-ins for the GPU's parts behind torch's own operator schemas."""

import logging
import logging.handlers
import multiprocessing
import subprocess
import warnings
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _symmetric_memory
from torch.testing._internal.distributed.fake_pg import FakeStore

from kimi_launch.kernels.registry.flashinfer_install import missing_for
from kimi_launch.workers.distributed import nvlink, parallel_state, symmetric
from kimi_launch.workers.distributed.flashinfer.choice import choose_collectives
from kimi_launch.workers.distributed.group import Group
from kimi_launch.workers.distributed.nvlink import Place
from kimi_launch.workers.distributed.symmetric import SymmetricAllReduce
from kimi_launch.workers.spec.collectives import ONE_SHOT_ALL_REDUCE
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from tests.support.golden import LOGIT_TOLERANCE, text_cases
from tests.support.workers.engines import greedy, settings_for
from tests.support.workers.ranks import DEADLINE_S, running_ranks

BF16, FP32, KIB = torch.bfloat16, torch.float32, 1024
ONE_SHOT, TWO_SHOT, MULTIMEM = "one_shot_all_reduce_out", "two_shot_all_reduce_out", "multimem_all_reduce_"


def pretend_operators(stack, summed):
    """Registers CPU kernels that make the checks of torch's CUDA ones. Returns the list of their calls."""
    library, calls = stack.enter_context(torch.library._scoped_library("symm_mem", "IMPL")), []

    def kernel(name):
        def run(staged, reduce_op, group_name, out=None):
            out = staged if out is None else out
            assert (reduce_op, out.shape, out.dtype) == ("sum", staged.shape, staged.dtype)
            assert staged.dtype in (BF16, FP32)
            assert staged.nbytes % 16 == staged.data_ptr() % 16 == out.data_ptr() % 16 == 0
            calls.append(name)
            return out.copy_(summed(staged, group_name))

        return run

    for name in (ONE_SHOT, TWO_SHOT, MULTIMEM):
        library.impl(name, kernel(name), "CPU")
    return calls


@pytest.fixture
def fake_world(request):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=request.param)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("fake_world", "size_bytes", "dtype", "method"),
    [
        (8, 14 * KIB, BF16, ONE_SHOT),
        (8, 256 * KIB, FP32, ONE_SHOT),
        (8, 256 * KIB + 16, BF16, TWO_SHOT),
        (4, 512 * KIB, BF16, ONE_SHOT),
        (2, 4096 * KIB, BF16, TWO_SHOT),
        (16, 14 * KIB, BF16, MULTIMEM),
        (6, 4096 * KIB, FP32, MULTIMEM),
        (8, 4096 * KIB + 16, BF16, None),
        (8, 14 * KIB + 4, BF16, None),
        (8, 14 * KIB, torch.float16, None),
        (8, 0, BF16, None),
    ],
    indirect=["fake_world"],
)
def test_the_method_follows_the_ranks_and_the_message(fake_world, size_bytes, dtype, method):
    ranks, buffer = fake_world.size(), torch.empty(symmetric.BUFFER_BYTES, dtype=torch.uint8)
    group = Group(fake_world, SymmetricAllReduce(buffer, ranks))
    with ExitStack() as stack:
        calls = pretend_operators(stack, lambda staged, _: staged * ranks)
        first = group.all_reduce(torch.ones(2, size_bytes // dtype.itemsize // 2, dtype=dtype))
        unaligned = group.all_reduce(torch.full((first.numel() + 1,), 2, dtype=dtype)[1:])
    assert (calls, group.entered) == ([method] * 2 if method else [], 2)
    assert (group.staging(first.shape, dtype) is not None) == bool(method)
    if method:
        assert torch.equal(first, torch.full((2, len(unaligned) // 2), ranks, dtype=dtype))
        assert unaligned.eq(2 * ranks).all()


def sum_in_symmetric_memory(as_ranks, rank):
    """Lasts as long as the rank's process. Each layer's summand must come ready in the buffer."""
    buffer, sum_of = torch.empty(symmetric.BUFFER_BYTES, dtype=torch.uint8), Group(dist.group.WORLD).all_reduce
    rank.stand_ins, world = ExitStack(), rank.parallel_state.world_group
    calls = pretend_operators(rank.stand_ins, lambda staged, _: sum_of(staged.clone()))
    world.symmetric, all_reduce = SymmetricAllReduce(buffer, as_ranks), world.all_reduce
    layers = len(rank.settings.model.layer_types)
    sliced_layers = layers - rank.settings.model.first_k_dense_replace if rank.settings.moe_split_projections else 0

    def checked(x):
        from_a_layer = len(calls) % (1 + 2 * layers + 2 * sliced_layers) > 0  # A step's first is the embedding's.
        assert (x.untyped_storage() is buffer.untyped_storage()) == from_a_layer
        total = all_reduce(x)
        assert (total.untyped_storage() is buffer.untyped_storage()) == (from_a_layer and as_ranks == 16)
        assert calls[-1] == (MULTIMEM if as_ranks == 16 else ONE_SHOT)
        return total

    def spoiled_staging(shape, dtype, offset=0):
        buffer.view(dtype)[offset:].fill_(torch.nan)  # so that an earlier sum that was still needed would show
        return staging(shape, dtype, offset)

    world.all_reduce, world.staging, staging = checked, spoiled_staging, world.staging


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-ins are for CPU ranks")
@pytest.mark.parametrize(
    ("model", "as_ranks", "sliced"), [("mini-k3", 16, False), ("mini-k3", 16, True), ("mini-linear", 2, False)]
)
def test_layers_that_write_into_the_buffer_give_the_golden_answer(model, as_ranks, sliced):
    case = text_cases(model)["len17"]
    settings = settings_for(model, parallel_config=ParallelConfig(2, 2), moe_split_projections=sliced)
    with running_ranks(settings, partial(sum_in_symmetric_memory, as_ranks)) as ranks:
        (output,) = ranks.complete([greedy(0, case["prompt"])])
    assert output.token_ids == case["greedy"]
    assert [scores.chosen for scores in output.logprobs] == pytest.approx(case["logprobs"], abs=LOGIT_TOLERANCE)


@pytest.mark.parametrize("fake_world", [16], indirect=True)
def test_a_devices_all_gather_is_flat_and_gives_no_warning(fake_world):
    group = Group(fake_world)
    with warnings.catch_warnings(action="error"), patch.object(dist, "all_gather", None):
        assert group.all_gather(torch.empty(5, 3, device="meta").T).shape == (16, 3, 5)
    assert group.entered == 1
    assert Group().all_reduce_backend == "none"


@pytest.mark.parametrize(
    ("channel", "answer", "shared"),
    [
        (True, "12345678-0000-4000-8000-000000000000, 7", True),
        (False, "12345678-0000-4000-8000-000000000000, 7", False),
        (True, "00000000-0000-0000-0000-000000000000, 0", False),
        (True, "[N/A], [N/A]", False),
        (True, FileNotFoundError(), False),
    ],
)
def test_a_fabric_needs_a_cluster_and_an_imex_channel(tmp_path, monkeypatch, channel, answer, shared):
    monkeypatch.setattr(nvlink, "IMEX_CHANNELS", tmp_path)
    if channel:
        (tmp_path / "channel0").touch()
    outcome = SimpleNamespace(stdout=answer + "\n") if isinstance(answer, str) else answer
    with patch.object(subprocess, "run", side_effect=[outcome]):
        assert nvlink.fabric_of("GPU-0") == (answer if shared else None)


# What goes wrong, on the last rank unless it says otherwise; the backend that all must then have; and their reason.
CASES = {
    "nothing": ("symmetric-memory", "passed its trial"),
    "nodes in one fabric": ("symmetric-memory", "passed its trial"),
    "nodes in two fabrics": ("gloo", "the 2 nodes are not in one NVLink domain"),
    "nodes in no fabric": ("gloo", "the 2 nodes are not in one NVLink domain"),
    "switched off": ("gloo", "switched off by kernels.all_reduce (on ranks [1])"),
    "no GPU": ("gloo", "needs GPUs (on ranks [0, 1])"),
    "allocation": ("gloo", "allocation failed (on ranks [1])"),
    "rendezvous": ("gloo", "rendezvous failed (on ranks [1])"),
    "no multicast": ("gloo", "no NVLink multicast (on ranks [1])"),
    "wrong sum": ("gloo", "differs from NCCL's (on ranks [1])"),
    "other order": ("gloo", "differs between the ranks"),
    "all launches": ("gloo", "launch failed (on ranks [0, 1])"),
    "launch": ("refused", "failed on 1 of 2 ranks"),
}


def pretend_gpu(stack, case, rank):
    fault = case if rank == 1 else None

    def place(device):
        fabric = {"nodes in one fabric": "rack", "nodes in two fabrics": f"rack{rank}"}.get(case)
        return Place(f"node{rank}" if case.startswith("nodes") else "node", fabric)

    def empty(size, *, dtype, device):
        if fault == "allocation":
            raise torch.OutOfMemoryError("allocation failed")
        return torch.empty(size, dtype=dtype, device=device)

    def rendezvous(tensor, group):
        if fault == "rendezvous":
            raise RuntimeError("rendezvous failed\nand a backtrace")
        group.get_group_store().set(f"mapped/{rank}", "")
        group.get_group_store().wait([f"mapped/{1 - rank}"])
        return SimpleNamespace(multicast_ptr=0 if fault == "no multicast" else 4096)

    def summed(staged, group_name):
        if fault == "launch" or case == "all launches":
            raise RuntimeError("launch failed")
        total = staged.clone()
        if case != "launch":  # a real launch returns at once
            dist.all_reduce(total, group=dist.distributed_c10d._resolve_process_group(group_name))
        if fault in ("wrong sum", "other order") and staged.nbytes == symmetric.BUFFER_BYTES:
            total[-2 if fault == "wrong sum" else -1] += 1
        return total

    if case != "no GPU":
        stack.enter_context(patch.object(nvlink, "_place_of", place))
    if case == "rendezvous":
        stack.enter_context(patch.object(symmetric, "MAPPING_DEADLINE", timedelta(seconds=0.3)))
    stack.enter_context(patch.object(symmetric, "BUFFER_BYTES", 4 * KIB))
    stack.enter_context(patch.multiple(_symmetric_memory, empty=empty, rendezvous=rendezvous))
    return pretend_operators(stack, summed)


def connect_in_every_case(rank, ports):
    torch.set_num_threads(1)
    log, outcomes = logging.handlers.BufferingHandler(100), {}
    parallel_state.logger.addHandler(log)
    parallel_state.logger.setLevel(logging.INFO)
    for case, port in zip(CASES, ports, strict=True):
        with ExitStack() as stack:
            stack.callback(parallel_state.disconnect)
            calls, wanted = pretend_gpu(stack, case, rank), (case, rank) != ("switched off", 1)
            try:
                joined = parallel_state.connect(
                    ParallelConfig(2, 2), rank, torch.device("cpu"), "127.0.0.1", port, wanted
                )
            except LaunchError as error:
                outcomes[case] = "refused", str(error), None
                continue
            calls.clear()
            assert joined.attn_tp_group.all_reduce(torch.full((8,), rank + 1.0)).tolist() == [3] * 8
            assert bool(calls) == (joined.world_group.all_reduce_backend == "symmetric-memory")
            assert dist.group.WORLD.get_group_store().timeout > timedelta(minutes=10)
            outcomes[case] = joined.world_group.all_reduce_backend, log.buffer[-1].getMessage(), joined.progress()
    return outcomes


def on_ranks(function, ranks, *arguments):
    with multiprocessing.get_context("forkserver").Pool(ranks) as pool:
        return pool.starmap_async(function, [(rank, *arguments) for rank in range(ranks)], 1).get(DEADLINE_S)


@pytest.mark.slow
def test_the_ranks_agree_whatever_fails():
    stores = [parallel_state.open_rendezvous("127.0.0.1") for _ in CASES]
    first, last = on_ranks(connect_in_every_case, 2, [store.port for store in stores])
    assert first == last
    for case, (backend, reason) in CASES.items():
        assert first[case][0] == backend, case
        assert reason in first[case][1], case
    assert "--set kernels.all_reduce=nccl" in first["launch"][1]


def reduce_on_gpus(rank, ranks, port, with_flashinfer):
    torch.cuda.set_device(device := torch.device("cuda", rank))
    joined = parallel_state.connect(ParallelConfig(ranks, ranks), rank, device, "127.0.0.1", port)
    if with_flashinfer and joined.world_group.symmetric:
        settings = settings_for(parallel_config=joined.parallel_config, flashinfer_all_reduce=True)
        choose_collectives(replace(settings, model=replace(settings.model, hidden_size=7168)), joined)
    world = joined.world_group
    for rows in (1, 16, 256, 1024):
        x = torch.ones(rows, 7168, dtype=BF16, device=device)
        world.all_reduce(x.clone())
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            first, second = world.all_reduce(x.clone()), world.all_reduce(-x)
        for _ in range(3):
            x.copy_(torch.randn(x.shape, generator=torch.Generator().manual_seed(rows + rank)))
            graph.replay()
            parts = world.all_gather(x).float()
            assert ((first - parts.sum(0)).abs() <= ranks * 2**-8 * parts.abs().sum(0)).all()
            assert (first * second <= 0).all()
            assert world.all_gather(first).eq(first).all()
            assert world.all_gather(second).eq(second).all()
        del graph
    parallel_state.disconnect()
    return world.all_reduce_backend


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("with_flashinfer", [False, True])
def test_gpus_get_the_same_sums_from_a_graph(with_flashinfer):
    if with_flashinfer and (missing := missing_for(ONE_SHOT_ALL_REDUCE, torch.cuda.get_device_capability())):
        pytest.skip(missing)
    ranks, store = torch.cuda.device_count(), parallel_state.open_rendezvous("127.0.0.1")
    (backend,) = set(on_ranks(reduce_on_gpus, ranks, ranks, store.port, with_flashinfer))
    if backend == "nccl":
        pytest.skip("NCCL passed, but these GPUs cannot use symmetric memory")
