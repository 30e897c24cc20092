"""Padded steps, and graphs. Without a GPU, a tape stands in for CUDA's recording."""

import random
from dataclasses import replace

import pytest
import torch

from kimi_launch.workers.batching import Bucket
from kimi_launch.workers.messages import Request, SamplingParams
from kimi_launch.workers.model.loader.random_weights import write_random_checkpoint
from kimi_launch.workers.runner import cuda_graphs
from kimi_launch.workers.spec.drafter_config import read_drafter_config
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.memory.kv_cache import RESERVED
from kimi_launch.workers.spec.model_config import read_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.step import PageTableUpdate, SchedulerOutput, Verify
from tests.support.configs import odd_k3
from tests.support.drafters import drafter_config, write_drafter
from tests.support.gpu.tape import Tape, TapeRecorder
from tests.support.workers.engines import DEVICE, complete, loaded_rank, settings_for
from tests.support.workers.ranks import running_ranks

SMALL = {
    "tokens_per_block": 4,
    "max_seq_len": 32,
    "max_batch_size": 3,
    "max_num_tokens": 32,
    "kv_cache_max_tokens": 128,
}
SA = {"max_draft_len": 2, "draft_backoff": False}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    write_random_checkpoint(odd_k3("km"), folder)
    return folder


@pytest.fixture(scope="module")
def dspark(target, tmp_path_factory):
    config = drafter_config(read_config(target), num_hidden_layers=1, sliding_window=5)
    folder = write_drafter(config, tmp_path_factory.mktemp("drafter"))
    return SA | {"drafter": read_drafter_config(folder), "drafter_checkpoint": folder}


@pytest.fixture(autouse=True)
def _whole_drafts(monkeypatch):
    monkeypatch.setattr("kimi_launch.workers.runner.spec_decode.dspark_proposer.MIN_CONFIDENCE", 0.0)


def record_with(monkeypatch, recorder):
    if DEVICE.type != "cuda":
        monkeypatch.setattr(cuda_graphs, "capturer_for", lambda device: recorder)


def requests(*output_lengths):
    """A bias makes them repeat a few tokens, so that the suffix automaton is right at times."""
    biased = SamplingParams(temperature=0.7, logit_bias={3: 12.0, 4: 12.0}, frequency_penalty=0.1, logprobs=0)
    return [
        Request(
            id=i, prompt=random.Random(i).choices([3, 4], k=3 + 2 * i), max_tokens=n, sampling=replace(biased, seed=i)
        )
        for i, n in enumerate(output_lengths)
    ]


def assert_same(outputs, expected):
    for output, wanted in zip(outputs, expected, strict=True):
        assert output.token_ids == wanted.token_ids
        assert [each.chosen for each in output.logprobs] == pytest.approx(
            [each.chosen for each in wanted.logprobs], abs=1e-4
        )


def count_runs(every_graph):
    ran = set()
    for key, graph in every_graph.items():
        graph.run = lambda key=key, run=graph.run: ran.add(key) or run()
    return ran


@pytest.mark.slow
@pytest.mark.parametrize("drafting", ["plain", "SA", "DSpark"])
def test_padding_changes_no_answer_and_no_cache(target, dspark, drafting):
    settings = settings_for(target, **SMALL, **{"plain": {}, "SA": SA, "DSpark": dspark}[drafting])
    ranks = [loaded_rank(settings), loaded_rank(replace(settings, cuda_graph_batch_sizes=(2, 3)))]
    ran = count_runs(ranks[1].runner.dispatcher.graphs)
    for array in (array for rank in ranks for layer in rank.kv_tensors.arrays.values() for array in layer):
        array[RESERVED], array[RESERVED + 1 :] = torch.nan, 0
    engines = [rank.engine() for rank in ranks]
    assert_same(*(complete(engine, requests(20, 7, 12)) for engine in engines))
    assert {(bucket.rows, bucket.verifying) for bucket in ran} >= (
        {(6, True), (9, True)} if settings.max_draft_len else {(2, False), (3, False)}
    )

    for engine in engines:
        engine.step()  # the last checkpoints' copies
    nodes = engines[0].scheduler.kv_cache_manager.block_pool.tree.nodes()
    pages, slots = [page for node in nodes for page in node.pages], [node.slot for node in nodes if node.slot]
    units = {1: pages, 2: [1, 2, 3, *slots]}
    for layer, arrays in ranks[0].kv_tensors.arrays.items():
        which = units[len(arrays)] if layer >= len(settings.model.layer_types) or len(arrays) == 2 else slice(1, None)
        for eager, padded in zip(arrays, ranks[1].kv_tensors.arrays[layer], strict=True):
            torch.testing.assert_close(padded[which], eager[which], rtol=0, atol=1e-4)


def test_without_padding_only_the_listed_sizes_have_graphs(target):
    rank = loaded_rank(settings_for(target, **SMALL, cuda_graph_batch_sizes=(2,), cuda_graph_enable_padding=False))
    plans = [SchedulerOutput(decode_slots=[1] * size) for size in (1, 2, 3)]
    assert [rank.runner.dispatcher.bucket(plan) for plan in plans] == [None, Bucket(2, False), None]


@pytest.mark.triton
@pytest.mark.slow
@torch.inference_mode()
def test_two_steps_in_one_bucket_run_the_same_operations_on_the_same_buffers(target, dspark, monkeypatch):
    settings = settings_for(target, **SMALL, **dspark, backend="triton", cuda_graph_batch_sizes=(3,), self_check=False)
    forward = loaded_rank(settings).runner.dispatcher
    if DEVICE.type != "cuda":  # what the kernels compute does not matter here, and the interpreter is slow
        monkeypatch.setattr("triton.runtime.jit.KernelInterface.__getitem__", lambda *_: lambda *_, **__: None)
    grants = [PageTableUpdate(slot, 0, list(range(8 * slot, 8 * slot + 8))) for slot in (1, 2, 3)]
    steps = {
        Bucket(3, False): [
            SchedulerOutput([], grants, [2], [1], [7]),
            SchedulerOutput([], [], [3, 1, 2], [30, 4, 2], [1, 2, 3]),
        ],
        Bucket(9, True): [
            SchedulerOutput(verifies=[Verify(1, 2, [5, 6])]),
            SchedulerOutput(verifies=[Verify(3, 27, [1, 2, 3]), Verify(1, 9, [4]), Verify(2, 5, [8, 9, 1])]),
        ],
    }
    for bucket, plans in steps.items():
        graph, transcripts = forward.graphs[bucket], []
        for plan in plans:
            assert forward.bucket(plan) == bucket
            graph.inputs.fill(forward.batches.padded_arrays(plan, bucket))
            with Tape().recording() as tape:
                graph.run_eagerly()
            transcripts.append(tape.transcript())
        assert transcripts[0] == transcripts[1]
        assert sum("_kernel" in name for name, _ in transcripts[0]) > 10


@pytest.mark.triton
@pytest.mark.slow
def test_replayed_graphs_give_the_eager_answers_and_drafts(target, dspark, monkeypatch):
    settings = settings_for(target, **SMALL | {"max_batch_size": 2}, **dspark)
    eager = loaded_rank(settings)
    record_with(monkeypatch, TapeRecorder())
    triton = replace(settings.kernels, backend="triton")
    replaying = loaded_rank(replace(settings, kernels=triton, cuda_graph_batch_sizes=(2,), self_check=False))
    ran, drafts = count_runs(replaying.runner.dispatcher.graphs), {eager: [], replaying: []}
    for rank, seen in drafts.items():
        states = rank.runner.proposer._states
        states.store_drafts = lambda *args, seen=seen, real=states.store_drafts: (
            seen.append(args[1].tolist()) or real(*args)
        )
    assert_same(*(complete(rank.engine(), requests(6, 4)) for rank in drafts))
    assert drafts[eager] == drafts[replaying] != []
    assert ran == {Bucket(2, False), Bucket(6, True)}


@pytest.fixture(scope="module")
def overlapping(target):
    """A rank with two decode graphs in one pool, and the answers of one with neither graphs nor overlap."""
    settings = settings_for(target, **SMALL | {"max_batch_size": 2})
    expected = complete(loaded_rank(replace(settings, disable_overlap_scheduler=True)).engine(), requests(5, 3))
    triton = replace(settings.kernels, backend="triton")
    with pytest.MonkeyPatch.context() as monkeypatch:
        record_with(monkeypatch, TapeRecorder())
        return loaded_rank(replace(settings, kernels=triton, cuda_graph_batch_sizes=(1, 2), self_check=False)), expected


@pytest.mark.triton
@pytest.mark.slow
def test_overlapped_steps_pass_from_one_graph_to_another_in_a_shared_pool(overlapping, monkeypatch):
    rank, expected = overlapping
    start, plans = rank.runner.start, []
    monkeypatch.setattr(rank.runner, "start", lambda plan: plans.append(plan) or start(plan))
    assert_same(complete(rank.engine(), requests(5, 3)), expected)
    assert {rank.runner.dispatcher.bucket(plan) for plan in plans if plan.ahead} == {Bucket(1, False), Bucket(2, False)}


@pytest.mark.triton
@pytest.mark.slow
@pytest.mark.skipif(DEVICE.type == "cuda", reason="CUDA's allocator need not put the result where the tape's does")
@torch.inference_mode()
def test_a_result_that_is_kept_past_another_graphs_replay_is_overwritten(overlapping):
    larger, smaller = overlapping[0].runner.graphs()
    hidden = smaller.run()
    before = hidden.clone()
    larger.run()
    assert before.isfinite().all()
    assert not torch.allclose(hidden, before, atol=0.1)


def stale(work):
    result = work()
    return lambda: result


@pytest.mark.parametrize(
    ("faulty", "named"), [(0, "verification graph of 6 rows"), (1, "decode graph of 2 rows"), (2, "drafter's graph")]
)
def test_a_graph_that_ignores_its_inputs_stops_the_launch(target, dspark, monkeypatch, faulty, named):
    recorders = iter(stale if index == faulty else lambda work: work for index in range(3))
    monkeypatch.setattr(cuda_graphs, "capturer_for", lambda device: lambda work: next(recorders)(work))
    settings = settings_for(target, **SMALL, **dspark, cuda_graph_batch_sizes=(2,))
    with pytest.raises(LaunchError, match=f"(?s){named}.*cuda_graph_config=null"):
        loaded_rank(replace(settings, kernels=replace(settings.kernels, on_mismatch="stop")))


def check_graphs_now(rank):
    from kimi_launch.workers.startup.graph_check import check_graphs

    check_graphs(rank.runner)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [ParallelConfig(2, 2, dcp_size=2), ParallelConfig(2, 2, dp_size=2)],
    ids=["TEP2 with DCP2", "DEP2"],
)
def test_padding_on_several_ranks(target, layout):
    """Under DEP, a rank that decodes or idles must follow one that verifies into the same bucket."""
    expected = complete(loaded_rank(settings_for(target, **SMALL)).engine(), requests(20, 7, 12))
    settings = settings_for(target, **SMALL, **SA, parallel_config=layout, cuda_graph_batch_sizes=(2, 3))
    with running_ranks(settings, check_graphs_now) as ranks:
        assert_same(ranks.complete(requests(20, 7, 12)), expected)
