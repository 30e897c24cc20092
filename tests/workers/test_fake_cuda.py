"""A rank's life on a fake `cuda:1`, which reaches the lines that a CPU and `meta` skip. No kernel runs."""

import gc
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from kimi_launch.kernels.common.upload import upload
from kimi_launch.kernels.registry.operators import OPERATORS, SPARSE_OPERATORS
from kimi_launch.kernels.registry.support import KernelPolicy
from kimi_launch.kernels.suite import load_kernels
from kimi_launch.workers.distributed.parallel_state import ParallelState
from kimi_launch.workers.messages import Constraint, Request, SamplingParams
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.forward_batch import ForwardBatch
from kimi_launch.workers.model.loader.random_weights import write_random_checkpoint
from kimi_launch.workers.runner.cuda_graphs import CudaGraphCapturer
from kimi_launch.workers.runner.kv_tensors import KVCacheTensors
from kimi_launch.workers.runner.offload import OffloadWorker, SideStream
from kimi_launch.workers.spec.drafter_config import parse_drafter_config
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.startup.graph_check import check_graphs
from kimi_launch.workers.startup.self_check import probe_steps
from kimi_launch.workers.startup.warm_up import graph_plans, prefill_plan
from kimi_launch.workers.step import Replay
from kimi_launch.workers.worker import Worker
from tests.support.configs import golden_config, layer_pattern, with_indexer
from tests.support.drafters import drafter_config
from tests.support.gpu.cache_use import declare_cache_use
from tests.support.gpu.fake_cuda import CAPABILITY, FIRST_GPU, GPU, fake_gpu, fake_mesh
from tests.support.gpu.stream_order import RaceError
from tests.support.images import PAD, noise, with_images
from tests.support.workers.engines import complete, settings_for

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests use the real GPU")

TEP4_DCP2, DEP2 = ParallelConfig(4, 4, dcp_size=2), ParallelConfig(2, 2, dp_size=2)
TEP_AND_DRAFTS_ONLY = {"sliced_linear", "kda_verify", "kda_replay", "block_attention", "markov_draw"}
DENSE_ONLY = {"mla_prefill"}  # The drafter decodes densely.
SAMPLINGS = [
    SamplingParams(),
    SamplingParams(temperature=1.0, logprobs=2),
    SamplingParams(
        temperature=0.7, top_p=0.9, top_k=5, min_p=0.1, presence_penalty=0.5, logit_bias=dict.fromkeys(range(256), 1.0)
    ),
]


def two_layers():
    """A fake tensor's operator is slow, so there is one layer of each kind."""
    linear = golden_config("mini-k3")["text_config"]["linear_attn_config"]
    config = golden_config("mini-k3", **layer_pattern("km", **linear), num_experts=8, attn_res_block_size=1)
    config["vision_config"]["vt_num_hidden_layers"] = 1
    return config


@pytest.fixture(scope="module")
def miniature(tmp_path_factory):
    write_random_checkpoint(two_layers(), folder := tmp_path_factory.mktemp("miniature"))
    return folder


def gpu_settings(model, layout, *, dspark):
    settings = settings_for(
        model,
        parallel_config=layout,
        dtype="bfloat16",
        kernels=KernelPolicy(capability=CAPABILITY),
        self_check=False,  # it compares values
        fp8_cache=True,
        fp8_weights=True,
        max_batch_size=2,
        max_num_tokens=8,
        min_sequence_parallel_tokens=7,
        moe_split_projections=True,
        max_seq_len=16,
        tokens_per_block=4,
        kv_cache_max_tokens=16,
        host_cache_size=2**22,
        cuda_graph_batch_sizes=(1,),
        cuda_graph_prefill_tokens=(4,),
    )
    drafter = parse_drafter_config(drafter_config(settings.model, num_hidden_layers=1))
    return replace(settings, drafter=drafter, max_draft_len=2, draft_backoff=False) if dspark else settings


def without_waiting(gpu, function):
    def checked(*args):
        gpu.waits.clear()
        result = function(*args)
        assert not (gpu.waits and getattr(args[0], "runs_model", True))  # One that only transfers may wait.
        return result

    return checked


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "dspark", "sparse"),
    [(TEP4_DCP2, True, False), (TEP4_DCP2, True, True), (DEP2, False, False)],
    ids=["TEP4 DCP2 DSpark", "the same of K3.1", "DEP2"],
)
def test_a_rank_loads_profiles_warms_up_and_serves(miniature, tmp_path, layout, dspark, sparse):
    if sparse:
        write_random_checkpoint(with_indexer(two_layers(), heads=3, dim=16, top_k=6), miniature := tmp_path)
    settings = gpu_settings(miniature, layout, dspark=dspark)
    anything = SimpleNamespace(
        allowed=lambda: b"\xff" * settings.model.vocab_size, accept=bool, take_back=int, free_tokens=int
    )
    with fake_mesh(layout, 1) as parallel_state, fake_gpu() as gpu:
        rank = Worker(settings, 1, GPU)
        rank.parallel_state = parallel_state
        for stage in (rank.try_bandwidth, rank.load, rank.allocate):
            gpu.current = FIRST_GPU  # each may come from a new thread
            stage()
        check_graphs(rank.runner)
        declare_cache_use(gpu, rank)
        start, plans = without_waiting(gpu, rank.runner.start), []
        rank.runner.start = lambda plan: plans.append(plan) or start(plan)
        rank.runner.sample = without_waiting(gpu, rank.runner.sample)
        rank.runner.is_done = lambda _: False  # The fake's events end when they are asked twice.
        engine, gpu.replays = rank.engine(lambda _: anything), 0

        first = Request(id=0, prompt=list(range(9)), max_tokens=4)
        outputs = complete(engine, [first])
        short = [Request(id=1 + i, prompt=[i], max_tokens=7, sampling=each) for i, each in enumerate(SAMPLINGS)]
        outputs += complete(engine, short)
        image = replace(with_images(5, [7, PAD, 9], [noise(0, 2, 1)]), max_tokens=4, constraint=Constraint("any"))
        scored = Request(id=6, prompt=[3] * 11, max_tokens=4, sampling=SAMPLINGS[1], score_prompt=True)
        outputs += complete(engine, [image, scored])
        outputs += complete(engine, [first])
        status, load = rank.status(), engine.scheduler.stats
        rank.runner.close()

    assert [len(output.token_ids) for output in outputs] == [4, 7, 7, 7, 4, 4, 4]
    assert (status.images_encoded, status.graphs) == (1, 4 if dspark else 2)
    assert load.host_hit_tokens == 8
    assert bool(load.verifications) == dspark
    assert gpu.replays
    assert any(run.slack for plan in plans for run in plan.verifies) == dspark
    unused = DENSE_ONLY if sparse else set(SPARSE_OPERATORS)
    assert set(OPERATORS) - set(gpu.launches) == unused | (set() if dspark else TEP_AND_DRAFTS_ONLY)
    kinds = {"allreduce", "allgather_base", "reduce_scatter_base"}
    kinds |= {"alltoall_base", "broadcast"} if dspark else {"allgather", "reduce_scatter"}
    assert {kind for kind, _ in gpu.collectives} == kinds
    assert gpu.collectives == gpu.measured_collectives, "NCCL would allocate after the pools have been sized"


@pytest.mark.slow
@pytest.mark.parametrize("index", [0, 2], ids=["first", "last"])
def test_a_stage_starts_and_takes_its_steps_without_waiting(miniature, index):
    layout = ParallelConfig(2, 2, pp_size=2)
    settings = replace(gpu_settings(miniature, layout, dspark=True), pp_partition=(1, 1))
    with fake_mesh(layout, index) as parallel_state, fake_gpu() as gpu:
        rank = Worker(settings, index, GPU)
        rank.parallel_state = parallel_state
        rank.load()
        rank.allocate()
        check_graphs(rank.runner)
        gpu.replays = 0
        for plan in [prefill_plan(settings, 7), *graph_plans(settings)]:
            rank.runner.finish(without_waiting(gpu, rank.runner.start)(replace(plan, replays=[Replay(1, 1, 1)])))
        rank.runner.close()
    assert gpu.replays >= 2
    assert ("recv" if index else "send") in {kind for kind, _ in gpu.collectives}
    assert gpu.collectives == gpu.measured_collectives


@pytest.mark.slow
@pytest.mark.parametrize("dp_size", [1, 2], ids=["TEP4", "DP2xTP2"])
def test_the_shared_experts_are_joined_where_the_projections_are_whole(miniature, dp_size):
    layout = ParallelConfig(4, 4, dp_size=dp_size)
    settings = replace(gpu_settings(miniature, layout, dspark=False), moe_split_projections=False, checkpoint=None)
    with fake_mesh(layout, 1) as parallel_state, fake_gpu() as gpu:
        rank = Worker(settings, 1, GPU)
        rank.parallel_state = parallel_state
        rank.load()
        rank.model(ForwardBatch(token_ids=torch.zeros(2, dtype=torch.int32, device=GPU)))
    assert "gated_activation" in gpu.launches
    assert "sliced_linear" not in gpu.launches


@pytest.mark.slow
def test_the_self_checks_steps_run_on_the_torch_kernels(miniature, monkeypatch):
    monkeypatch.setattr(probe_steps, "_ON_GPU", probe_steps._INTERPRETED)
    settings = replace(gpu_settings(miniature, TEP4_DCP2, dspark=True), tokens_per_block=64)
    with fake_gpu() as gpu:
        kernels = load_kernels(dict.fromkeys(OPERATORS, "torch"), GPU)
        torch.cuda.set_device(GPU)
        steps = probe_steps.ProbeSteps(ModelContext(settings, ParallelState(TEP4_DCP2, 1, GPU), kernels))
        for step in (*steps.steps[:3], *steps.steps[-2:]):  # those between repeat the warm-up's, and are slow here
            steps.run(step)
    assert gpu.waits
    assert not gpu.launches


def serve_through_the_host_tier(miniature, monkeypatch):
    """The only snapshot slot is copied to the host while the step that fills it is in flight."""
    monkeypatch.setattr("kimi_launch.workers.worker.warm_up", lambda runner: None)
    settings = replace(gpu_settings(miniature, ParallelConfig(1, 1), dspark=True), checkpoint=None)
    settings = replace(settings, num_snapshots=1)
    with fake_gpu() as gpu:
        rank = Worker(settings, 0, GPU)
        rank.load()
        rank.allocate()
        declare_cache_use(gpu, rank)
        engine, rank.runner.is_done = rank.engine(), lambda _: False
        for token in (1, 2, 3, 1):
            complete(engine, [Request(id=token, prompt=[token] * 9, max_tokens=3)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "faulty", "complaint"),
    [
        (
            SideStream,
            "after_queued_work",
            lambda side: torch.cuda.stream(side._stream),
            r"\(offload.py:\d+\) on stream \d (reads|writes) what .* on the default stream (reads|writes)",
        ),
        (
            SideStream,
            "mark",
            lambda side: None,
            r"on the default stream (reads|writes) what .*\(offload.py:\d+\) on stream \d (reads|writes)",
        ),
    ],
    ids=["no wait_stream", "no event"],
)
def test_an_engine_whose_host_tier_does_not_wait_is_caught(miniature, monkeypatch, owner, name, faulty, complaint):
    monkeypatch.setattr(owner, name, faulty)
    with pytest.raises(RaceError, match=complaint):
        serve_through_the_host_tier(miniature, monkeypatch)


def test_the_host_tier_is_pinned_only_while_it_exists(miniature):
    """CUDA refuses to pin an address twice, and the next buffer is likely to get the same one."""
    settings = replace(gpu_settings(miniature, DEP2, dspark=False), host_cache_size=4096)
    with fake_gpu() as gpu:
        offload_worker = OffloadWorker(
            KVCacheTensors(settings, PoolSizes(4), GPU), ParallelState(DEP2, 1, GPU), settings
        )
        assert gpu.registered == {offload_worker.host.data_ptr(): 4096}
        del offload_worker
        gc.collect()
        assert not gpu.registered


def row_norm(x, weight):
    return load_kernels(dict.fromkeys(OPERATORS, "triton"), GPU).row_norm(x, weight, 1e-5)


def on_the_first_gpu(x):
    torch.cuda.set_device(FIRST_GPU)
    row_norm(x, x[0])


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (lambda x: x + torch.ones(4), "add.* on cpu"),
        (lambda x: x[torch.arange(2)], "index.* on cpu"),
        (lambda x: torch.ones(4, device="cuda"), "makes a tensor on cuda$"),
        (lambda x: row_norm(x, torch.ones(4)), "kernel takes a tensor on cpu"),
        (on_the_first_gpu, "launched on cuda:0"),
        (lambda x: CudaGraphCapturer(GPU)(lambda: upload([1], torch.int32, GPU)), "with the host"),
        (lambda x: CudaGraphCapturer(GPU)(lambda: x.sum().item()), "cannot capture"),
    ],
)
def test_a_planted_fault_is_caught(fault, complaint):
    with fake_gpu(), torch.inference_mode():
        torch.cuda.set_device(GPU)
        x = torch.ones(4, 4, device=GPU)
        with pytest.raises(AssertionError, match=complaint):
            fault(x)
