"""The fake GPU sees work that CUDA leaves unordered, and each wait in the engine is needed to satisfy it.

Every scenario runs twice: with its wait, and without.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from importlib import import_module
from unittest.mock import patch

import numpy as np
import pytest
import torch

from kimi_launch.kernels.common.upload import Staged, upload
from kimi_launch.kernels.registry.operators import OPERATOR_PACKAGES
from kimi_launch.workers.distributed.parallel_state import ParallelState
from kimi_launch.workers.model.aux_stream import AuxStream
from kimi_launch.workers.runner.cuda_graphs import CudaGraphCapturer, Graph
from kimi_launch.workers.runner.kv_tensors import KVCacheTensors
from kimi_launch.workers.runner.offload import OffloadWorker
from kimi_launch.workers.runner.pending_step import PendingStep
from kimi_launch.workers.runner.sampling.logprobs import Scores
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.step import CacheOps, KVTransfer, SchedulerOutput
from tests.support.gpu.fake_cuda import GPU, fake_gpu, fake_mesh
from tests.support.gpu.fake_streams import Event, Stream
from tests.support.gpu.kernel_writes import written_parameters
from tests.support.gpu.stream_order import RaceError
from tests.support.workers.engines import settings_for

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests use the real GPU")


def run(scenario):
    with fake_gpu(), torch.inference_mode():
        torch.cuda.set_device(GPU)
        scenario()


def ones(*shape):
    return torch.ones(*shape, device=GPU)


def settled(*shape):
    x = ones(*shape)
    torch.cuda.synchronize()
    return x


def side_stream():
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    return side


def row_norm(x):
    return import_module("kimi_launch.kernels.dense.rms_norm.triton_impl").row_norm(x, x[0], 1e-5)


def read_on_another_stream():
    x = ones(4)
    with torch.cuda.stream(side_stream()):
        x.sum()


def write_new_memory_on_another_stream():
    ones(4)
    x = torch.empty(4, device=GPU)
    with torch.cuda.stream(side_stream()):
        x.zero_()


def overwrite_through_a_third_stream():
    x, first, second, read = settled(4), torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.Event()
    with torch.cuda.stream(first):
        x.sum()
        read.record()
    second.wait_event(read)
    torch.cuda.current_stream().wait_event(second.record_event())
    x.zero_()


def read_what_a_kernel_writes():
    x = settled(4, 4)
    normed = row_norm(x)
    with torch.cuda.stream(side_stream()):
        row_norm(normed)


def read_what_a_collective_writes():
    with fake_mesh(ParallelConfig(2, 2), 0) as parallel_state:
        x = parallel_state.attn_tp_group.all_reduce(settled(4))
        with torch.cuda.stream(side_stream()):
            x.sum()


def free_what_another_stream_reads():
    x = settled(4)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        x.sum()
    x.record_stream(side)
    del x
    ones(4)


def refill_a_pinned_buffer(refill):
    host = torch.zeros(4, pin_memory=True)
    array = host.numpy()
    host.to(GPU, non_blocking=True)
    torch.cuda.current_stream().record_event().synchronize()
    refill(host, array)


def use_what_a_thread_uploads():
    x = settled(4)

    @torch.inference_mode()
    def fill():
        with torch.cuda.stream(side := torch.cuda.Stream(GPU)):
            x.copy_(torch.ones(4).pin_memory(), non_blocking=True)
        return side.record_event()

    with ThreadPoolExecutor(1) as threads:
        threads.submit(fill).result().wait()
    x.sum()


def replay_two_graphs_of_one_pool_at_once():
    recorder, x = CudaGraphCapturer(GPU), settled(4)
    first, second = recorder(lambda: x + 1), recorder(lambda: x + 2)
    first()
    with torch.cuda.stream(side_stream()):
        second()


def record_a_graph():
    graph = Graph(lambda inputs: inputs[0].add_(1), [np.zeros(4, np.int32)], GPU)
    graph.capture(CudaGraphCapturer(GPU))
    graph.run()


def read_results(*, logprobs=False):
    scores = ({0: 1}, Scores(ones(1), ones(1, 1), ones(1, 1))) if logprobs else None
    results = PendingStep(plan=SchedulerOutput(), token_ids=ones(1).long(), logprobs=scores)
    results.fetch()
    results.read()


def transfer(*, to_host):
    """Slot 1 is written, copied either way, awaited as by a step with other work, and written again."""
    settings = settings_for(max_layers=1, max_batch_size=2)
    pools = KVCacheTensors(settings, PoolSizes(1), GPU)
    size = sum(array[0].numel() for array in pools.byte_views("mamba"))
    offload_worker = OffloadWorker(
        pools, ParallelState(settings.parallel_config, 0, GPU), replace(settings, host_cache_size=size)
    )
    torch.cuda.synchronize()
    moving = KVTransfer(7, to_host, [], [1], (), (((0, size),),))
    offload_worker.before_step(CacheOps(copies=[(2, 1)], transfers=[moving]))
    offload_worker.before_step(CacheOps(copies=[(0, 2)]))  # other slots are free to use meanwhile
    while not offload_worker.ended([7], wait=False):
        pass
    offload_worker.before_step(CacheOps(copies=[(2, 1)]))
    return offload_worker, moving


def without(owner, name, answer=None):
    return lambda: patch.object(owner, name, lambda *_: answer)


NO_WAIT_STREAM, NO_WAIT = without(Stream, "wait_stream"), without(Event, "wait")
NO_SYNCHRONIZE, ALWAYS_DONE = without(Event, "synchronize"), without(Event, "query", True)
SCENARIOS = {
    "an operator": (read_on_another_stream, NO_WAIT_STREAM, "sum.* on stream 1 reads what .*ones.* default stream"),
    "new memory": (write_new_memory_on_another_stream, NO_WAIT_STREAM, "zero_.* before its allocation by aten.empty"),
    "a chain of events": (overwrite_through_a_third_stream, NO_WAIT, "zero_.* writes what aten.sum.* stream 1 reads"),
    "a kernel": (read_what_a_kernel_writes, NO_WAIT_STREAM, "_norm_kernel.* reads what .* default stream writes"),
    "a collective": (read_what_a_collective_writes, NO_WAIT_STREAM, "sum.* reads what c10d.allreduce_.* writes"),
    "freed memory": (
        free_what_another_stream_reads,
        without(torch.Tensor, "record_stream"),
        "ones.* freed memory that aten.sum.* on stream 1 still uses",
    ),
    "a pinned buffer": (
        partial(refill_a_pinned_buffer, lambda host, array: host.fill_(1)),
        NO_SYNCHRONIZE,
        "fill_.* on the host writes what aten._to_copy.* reads",
    ),
    "a pinned buffer through numpy": (
        partial(refill_a_pinned_buffer, lambda host, array: array.fill(1)),
        NO_SYNCHRONIZE,
        "the host has rewritten pinned memory that aten._to_copy.* reads",
    ),
    "a thread": (use_what_a_thread_uploads, NO_WAIT, "sum.* reads what aten.copy_.* on stream 1 writes"),
    "a graph pool": (replay_two_graphs_of_one_pool_at_once, NO_WAIT_STREAM, "replay of graph 2.* replay of graph 1"),
    "the recorder": (record_a_graph, NO_WAIT_STREAM, r"add_.* on stream 1 writes what .*\(upload.py"),
    "the tokens": (
        read_results,
        NO_SYNCHRONIZE,
        r"tolist \(pending_step.py.* host reads what .*\(pending_step.py.* writes",
    ),
    "the log-probabilities": (
        partial(read_results, logprobs=True),
        NO_SYNCHRONIZE,
        r"host reads what .*\(pending_step.py",
    ),
    "a store's start": (partial(transfer, to_host=True), NO_WAIT_STREAM, "index_select.* reads what aten.copy_"),
    "a restore's start": (partial(transfer, to_host=False), NO_WAIT_STREAM, "index_copy_.* writes what aten.copy_"),
    "a store's end": (partial(transfer, to_host=True), ALWAYS_DONE, "copy_.* writes what aten.index_select.* reads"),
    "a restore's end": (partial(transfer, to_host=False), ALWAYS_DONE, "copy_.* writes what aten.index_copy_.* writes"),
}


@pytest.mark.parametrize(("scenario", "fault", "complaint"), SCENARIOS.values(), ids=SCENARIOS)
def test_it_passes_with_its_wait_and_is_caught_without(scenario, fault, complaint):
    def faulty():
        with fault():
            scenario()

    run(scenario)
    with pytest.raises(RaceError, match=complaint):
        run(faulty)


def test_a_transfer_ends_at_once_only_for_a_step_that_waits():
    def scenario():
        offload_worker, moving = transfer(to_host=True)
        offload_worker.before_step(CacheOps(transfers=[moving]))
        assert offload_worker.ended([7], wait=False) == {}
        offload_worker.before_step(CacheOps(transfers=[moving]))
        assert offload_worker.ended([7], wait=True) == {7: True}

    run(scenario)


def test_uploads_follow_each_other_without_a_wait_since_each_has_its_own_pinned_buffer():
    def scenario():
        staged = Staged([np.zeros(4, np.int32)], GPU)
        for value in (1, 2):
            staged.fill([np.full(4, value, np.int32)])
            upload([value], torch.int32, GPU)

    def with_one_buffer():
        host = torch.empty(16, dtype=torch.uint8, pin_memory=True)
        with patch.object(torch, "empty", lambda *_, device=None, **__: host.to(device) if device else host):
            scenario()

    run(scenario)
    with pytest.raises(RaceError, match=r"rewritten pinned memory that aten.copy_.* \(upload.py"):
        run(with_one_buffer)


def test_streams_may_share_what_they_only_read_and_may_write_interleaved_columns():
    def scenario(columns):
        x, weights = settled(4, 4), settled(4, 2)
        x[:, ::2] = row_norm(weights)
        with torch.cuda.stream(torch.cuda.Stream()):
            x[:, columns] = row_norm(weights)

    run(partial(scenario, slice(1, None, 2)))
    with pytest.raises(RaceError):
        run(partial(scenario, slice(1, 3)))


def test_a_graphs_result_holds_only_until_another_graph_of_its_pool_runs():
    def scenario(keep):
        recorder, x = CudaGraphCapturer(GPU), ones(4)
        first, second = recorder(lambda: (x + 1) * 2), recorder(lambda: x + 2)
        result = keep(second())
        first()
        result.sum()

    run(partial(scenario, torch.clone))
    with pytest.raises(RaceError, match=r"sum.* reads a tensor of graph 2, but graph 1 has been replayed"):
        run(partial(scenario, lambda result: result))


def test_a_graph_cannot_be_replayed_once_its_input_has_been_freed():
    def scenario():
        inputs = [ones(4)]
        replay = CudaGraphCapturer(GPU)(lambda: inputs[0] + 1)
        replay()
        inputs.clear()
        replay()

    with pytest.raises(RaceError, match=r"replay of graph 1.* runs aten.add.* reads a tensor that has been freed"):
        run(scenario)


@pytest.mark.parametrize(
    ("joins", "complaint"), [(True, None), (False, "reads what .* on a branch of the graph writes")]
)
def test_a_graphs_branches_are_ordered_only_by_their_join(joins, complaint):
    def scenario():
        aux_stream, x = AuxStream(GPU), settled(4)

        def work():
            with aux_stream.fork():
                y = x + 1
            if joins:
                aux_stream.join()
            return y * 2

        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            work()

    with pytest.raises(RaceError, match=complaint) if complaint else nullcontext():
        run(scenario)


def test_a_race_fails_the_test_even_if_its_error_is_swallowed():
    def scenario():
        with NO_WAIT_STREAM(), ThreadPoolExecutor(1) as threads:
            threads.submit(lambda: torch.cuda.set_device(GPU) or read_on_another_stream())

    with pytest.raises(RaceError):
        run(scenario)


@pytest.mark.parametrize(
    ("operator", "kernel", "written"),
    [
        ("row_norm", "_norm_kernel", {"out"}),
        ("kda_decode", "_decode_kernel", {"out", "state", "window"}),  # the window in a function that it calls
        ("kda_verify", "_verify_kernel", {"out", "raw", "steps", "scratch"}),
        ("short_conv", "_conv_kernel", {"out", "window"}),  # at places that it loads from a table
    ],
)
def test_the_arguments_that_a_kernel_writes_are_found(operator, kernel, written):
    function = getattr(import_module(f"kimi_launch.kernels.{OPERATOR_PACKAGES[operator]}.triton_impl"), kernel).fn
    assert {name.removesuffix("_ptr") for name in written_parameters(function) if name.endswith("_ptr")} == written
