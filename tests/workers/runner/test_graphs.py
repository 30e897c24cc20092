"""Padded steps, and graphs. Without a GPU, a tape stands in for CUDA's recording."""

import random
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from kimi_launch.kernels.registry.support import KernelPolicy
from kimi_launch.workers.batching import Bucket, bucket_for
from kimi_launch.workers.messages import Request, SamplingParams
from kimi_launch.workers.model.loader.random_weights import write_random_checkpoint
from kimi_launch.workers.runner import cuda_graphs
from kimi_launch.workers.spec.drafter_config import read_drafter_config
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.graph_sizes import prefill_graph_rows
from kimi_launch.workers.spec.memory.kv_cache import RESERVED
from kimi_launch.workers.spec.model_config import read_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.step import ImagePart, PageTableUpdate, Prefill, SchedulerOutput, Verify
from tests.support.configs import odd_k3
from tests.support.drafters import drafter_config, write_drafter
from tests.support.gpu.tape import Tape, TapeRecorder
from tests.support.workers.engines import DEVICE, complete, loaded_rank, settings_for
from tests.support.workers.plans import agreed, plan_of
from tests.support.workers.ranks import running_ranks

SMALL = {
    "tokens_per_block": 4,
    "max_seq_len": 32,
    "max_batch_size": 3,
    "max_num_tokens": 32,
    "kv_cache_max_tokens": 128,
}
PADDED = {"cuda_graph_batch_sizes": (2, 3), "cuda_graph_prefill_tokens": (8, 24)}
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
    """A bias makes them repeat a few tokens, so that the suffix automaton is right at times.

    One that finds no free slot is later prefilled beside the others' decodes.
    """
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


def started_plans(rank, monkeypatch):
    start, plans = rank.runner.start, []
    monkeypatch.setattr(rank.runner, "start", lambda plan: plans.append(plan) or start(plan))
    return plans


@pytest.mark.slow
@pytest.mark.parametrize("drafting", ["plain", "SA", "DSpark"])
def test_padding_changes_no_answer_and_no_cache(target, dspark, drafting, monkeypatch):
    settings = settings_for(target, **SMALL, **{"plain": {}, "SA": SA, "DSpark": dspark}[drafting])
    ranks = [loaded_rank(settings), loaded_rank(replace(settings, **PADDED))]
    ran, plans = count_runs(ranks[1].runner.dispatcher.graphs), started_plans(ranks[1], monkeypatch)
    for array in (array for rank in ranks for layer in rank.kv_tensors.arrays.values() for array in layer):
        array[RESERVED], array[RESERVED + 1 :] = torch.nan, 0
    engines = [rank.engine() for rank in ranks]
    assert_same(*(complete(engine, requests(20, 7, 12, 9)) for engine in engines))
    drafts = bool(settings.max_draft_len)
    assert ran >= {Bucket(24, drafts, True), *(Bucket(rows, drafts) for rows in ((6, 9) if drafts else (2, 3)))}
    mixed = [plan for plan in plans if plan.prefills and plan.decodes and bucket_for(ranks[1].settings, plan)]
    assert any(plan.prefills[0].snapshots for plan in mixed)
    assert any(plan.verifies and plan.ahead for plan in mixed) or drafting != "DSpark"

    for engine in engines:
        engine.step()  # the last checkpoints' copies
    nodes = engines[0].scheduler.kv_cache_manager.block_pool.tree.nodes()
    pages, slots = [page for node in nodes for page in node.pages], [node.slot for node in nodes if node.slot]
    units = {1: pages, 2: [1, 2, 3, *slots]}
    for layer, arrays in ranks[0].kv_tensors.arrays.items():
        which = units[len(arrays)] if layer >= len(settings.model.layer_types) or len(arrays) == 2 else slice(1, None)
        for eager, padded in zip(arrays, ranks[1].kv_tensors.arrays[layer], strict=True):
            torch.testing.assert_close(padded[which], eager[which], rtol=0, atol=1e-4)


@pytest.mark.parametrize("drafting", [{}, SA], ids=["plain", "SA"])
def test_a_graph_draws_the_samplers_tokens_unless_a_request_needs_more(target, drafting, monkeypatch):
    settings = settings_for(target, **SMALL, **drafting)
    eager, padded = loaded_rank(settings), loaded_rank(replace(settings, **PADDED))
    sample, outside = padded.runner.sampler.sample, []
    monkeypatch.setattr(padded.runner.sampler, "sample", lambda *args: outside.append(args) or sample(*args))
    for limits, steps_outside in (({}, range(1, 2)), ({"top_k": 2}, range(2, 99))):
        samplings = [SamplingParams(logprobs=1), SamplingParams(temperature=1.0, seed=5, logprobs=0, **limits)]
        batch = [Request(id=i, prompt=[3 + i, 4] * 3, max_tokens=12, sampling=each) for i, each in enumerate(samplings)]
        outside.clear()
        assert_same(*(complete(rank.engine(), batch) for rank in (padded, eager)))
        assert len(outside) in steps_outside  # The prefills' tokens always are.


def test_all_replicas_and_stages_agree_on_the_bucket_of_a_step_with_prefills(target):
    sizes = {"max_num_tokens": 80, "cuda_graph_batch_sizes": (2,), "cuda_graph_prefill_tokens": (16, 80)}
    alone = settings_for(target, **sizes)
    replicas = replace(alone, parallel_config=ParallelConfig(4, 4, dp_size=4))
    image = SchedulerOutput(prefills=[Prefill(1, 0, [0], True, [], images=(ImagePart(0, 1, 0, None),))])
    snapshots = SchedulerOutput(prefills=[Prefill(1, 0, [0] * 17, True, [], tuple((n + 1, n + 9) for n in range(17)))])
    cases = [  # with the bucket's rows for one replica, and for four
        (plan_of([5], spans=[(15, 64)]), 16, 16),
        (plan_of([5], spans=[(16, 64)]), 80, None),  # The others would be padded too far.
        (plan_of([5], spans=[(79, 64)]), 80, 80),
        (plan_of(spans=[(1, 0)] * 9), None, None),
        (snapshots, None, None),
        (image, None, None),
    ]
    for plan, *expected in cases:
        for settings, rows in zip((alone, replicas), expected, strict=True):
            peers = [plan_of([9]), plan_of(), plan_of()][: settings.parallel_config.dp_size - 1]
            plans = agreed(settings, [replace(plan), *peers])
            chosen = {bucket_for(settings, each) for own in plans for each in (own, own.without_images())}
            assert chosen == {rows and Bucket(rows, False, True)}


def test_a_rank_has_no_prefill_graph_that_it_could_not_use(target):
    settings = settings_for(target, max_batch_size=8, cuda_graph_batch_sizes=(2,), cuda_graph_prefill_tokens=(16, 512))
    on_gpu = KernelPolicy(capability=(10, 0))
    assert prefill_graph_rows(replace(settings, kernels=on_gpu)) == (16, 512)
    assert prefill_graph_rows(replace(settings, kernels=replace(on_gpu, torch_operators=("kda_prefill",)))) == ()
    assert prefill_graph_rows(replace(settings, parallel_config=ParallelConfig(4, 4, dp_size=4))) == (16,)


def test_without_padding_only_the_listed_sizes_have_graphs(target):
    rank = loaded_rank(settings_for(target, **SMALL, cuda_graph_batch_sizes=(2,), cuda_graph_enable_padding=False))
    plans = [SchedulerOutput(decode_slots=[1] * size) for size in (1, 2, 3)]
    assert [rank.runner.dispatcher.bucket(plan) for plan in plans] == [None, Bucket(2, False), None]


@pytest.mark.triton
@pytest.mark.slow
@torch.inference_mode()
def test_two_steps_in_one_bucket_run_the_same_operations_on_the_same_buffers(target, dspark, monkeypatch):
    sizes = {"cuda_graph_batch_sizes": (3,), "cuda_graph_prefill_tokens": (12,)}
    settings = settings_for(target, **SMALL, **dspark, **sizes, backend="triton", self_check=False)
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
        Bucket(12, True, True): [
            SchedulerOutput(prefills=[Prefill(1, 0, [5], True, [])]),
            SchedulerOutput(verifies=[Verify(3, 27, [1, 2])], prefills=[Prefill(2, 8, [4] * 9, True, [], ((4, 4),))]),
        ],
    }
    for bucket, plans in steps.items():
        transcripts = []
        forward.graphs[bucket].run_eagerly()  # as before a capture, for what is made only once
        for plan in plans:
            assert forward.bucket(plan) == bucket
            with forward.prepared(plan, bucket) as graph, Tape().recording() as tape:
                cuda_graphs.capture_in_pieces(graph.run_eagerly, nullcontext)  # which leaves the breaks' work out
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
    sizes = {"cuda_graph_batch_sizes": (2,), "cuda_graph_prefill_tokens": (12,)}
    replaying = loaded_rank(replace(settings, kernels=triton, **sizes, self_check=False))
    plans = started_plans(replaying, monkeypatch)
    ran, drafts = count_runs(replaying.runner.dispatcher.graphs), {eager: [], replaying: []}
    for rank, seen in drafts.items():
        states = rank.runner.proposer._states
        states.store_drafts = lambda *args, seen=seen, real=states.store_drafts: (
            seen.append(args[1].tolist()) or real(*args)
        )
    assert_same(*(complete(rank.engine(), requests(6, 1, 3)) for rank in drafts))
    assert drafts[eager] == drafts[replaying] != []
    assert ran == {Bucket(2, False), Bucket(6, True), Bucket(12, True, True)}
    assert any(plan.prefills and plan.verifies for plan in plans)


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
    plans = started_plans(rank, monkeypatch)
    assert_same(complete(rank.engine(), requests(5, 3)), expected)
    assert {rank.runner.dispatcher.bucket(plan) for plan in plans if plan.ahead} == {Bucket(1, False), Bucket(2, False)}


@pytest.mark.triton
@pytest.mark.slow
@pytest.mark.skipif(DEVICE.type == "cuda", reason="CUDA's allocator need not put the result where the tape's does")
@torch.inference_mode()
def test_a_result_that_is_kept_past_another_graphs_replay_is_overwritten(overlapping):
    larger, smaller = overlapping[0].runner.graphs()
    hidden = smaller.run().hidden_states
    before = hidden.clone()
    larger.run()
    assert before.isfinite().all()
    assert not torch.allclose(hidden, before, atol=0.1)


def stale(work):
    result = work()
    return lambda: result


@pytest.mark.parametrize(
    ("faulty", "named"),
    list(
        enumerate(
            ["prefill graph of 24 rows", "verification graph of 6 rows", "decode graph of 2 rows", "drafter's graph"]
        )
    ),
)
def test_a_graph_that_ignores_its_inputs_stops_the_launch(target, dspark, monkeypatch, faulty, named):
    recorders = iter(stale if index == faulty else lambda work: work for index in range(4))
    monkeypatch.setattr(cuda_graphs, "capturer_for", lambda device: lambda work: next(recorders)(work))
    settings = settings_for(target, **SMALL, **dspark, cuda_graph_batch_sizes=(2,), cuda_graph_prefill_tokens=(24,))
    with pytest.raises(LaunchError, match=f"(?s){named}.*cuda_graph_config=null"):
        loaded_rank(replace(settings, kernels=replace(settings.kernels, on_mismatch="stop")))


def test_a_graph_that_draws_other_tokens_stops_the_launch(target, monkeypatch):
    def with_other_tokens(work):
        return lambda: (output := work())._replace(drawn=output.drawn._replace(token_ids=output.drawn.token_ids ^ 1))

    monkeypatch.setattr(cuda_graphs, "capturer_for", lambda device: with_other_tokens)
    settings = settings_for(target, **SMALL, cuda_graph_batch_sizes=(2,))
    with pytest.raises(LaunchError, match="decode graph of 2 rows"):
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
    """Under DEP, a rank that decodes or idles must follow one that verifies or prefills into the same bucket."""
    expected = complete(loaded_rank(settings_for(target, **SMALL)).engine(), requests(20, 7, 12, 9))
    settings = settings_for(target, **SMALL, **SA, **PADDED, parallel_config=layout)
    with running_ranks(settings, check_graphs_now) as ranks:
        assert_same(ranks.complete(requests(20, 7, 12, 9)), expected)
