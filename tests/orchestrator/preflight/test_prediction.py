"""The budget beside what the engine allocates for the real models, on `meta` tensors."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from kimi_launch.kernels.registry.support import HeadCountError
from kimi_launch.orchestrator.controller.group.audit import audit_gpus, audit_load
from kimi_launch.orchestrator.preflight.verdict import require_feasible
from kimi_launch.orchestrator.recipe import read_recipe
from kimi_launch.orchestrator.recipe.reading import shipped_recipes
from kimi_launch.workers.distributed import symmetric
from kimi_launch.workers.messages import SamplingParams
from kimi_launch.workers.model.weights import Weights
from kimi_launch.workers.runner.kv_tensors import KVCacheTensors
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.memory.activations import CUBLAS_WORKSPACE_BYTES, GRAPH_BYTES, graph_pool_bytes
from kimi_launch.workers.spec.memory.sizing import PoolSizes, image_rows
from kimi_launch.workers.spec.status import GpuReading, RankStatus
from kimi_launch.workers.spec.weights.drafter import stage_drafter_weights
from kimi_launch.workers.startup import profiling
from kimi_launch.workers.step import NewRequestData, PageTableUpdate, Prefill, SchedulerOutput, Verify
from tests.support.gpu.meta import META, MemoryTrace, meta_model, meta_rank
from tests.support.gpu.triton_trace import recorded_launches

GIB = 2**30
GPU_RECIPES = [name for name in shipped_recipes() if read_recipe(name).cluster.gpu != "cpu"]
COSTLIEST = SamplingParams(temperature=1.0, top_p=0.9, presence_penalty=1.0, logprobs=20)
OUTSIDE_TORCH = ("CUDA context", "NCCL buffers", "symmetric memory", "FlashInfer's collectives")
DCP16, DCP8 = "decode_context_parallel_size=16", "decode_context_parallel_size=8"
FP8_CACHE = ["kv_cache_config.dtype=fp8", "kernels.mla_decode=triton"]
K31 = "model=moonshotai/Kimi-K3.1-Pro"
SA = "speculative_config={decoding_type: SA, max_draft_len: 7}"
DSPARK = "speculative_config={decoding_type: DSpark, max_draft_len: 7}"


def case_of(name, *overrides):
    return require_feasible(read_recipe(name, overrides))[0]


def item_bytes(memory, name):
    return sum(item.bytes for item in memory.items if item.name == name)


def line(budget, name):
    return item_bytes(budget.memory, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", GPU_RECIPES)
def test_weights_and_pools_are_as_predicted(name, monkeypatch):
    """The GPU is pretended: it has the published memory, less the runtime's allowance and what the rank took."""
    budget, rooms = case_of(name).budget, []
    for stage, memory in zip(budget.stages, budget.stage_memories, strict=True):
        settings, held = stage.settings, MemoryTrace()
        rank = settings.pp_rank * settings.parallel_config.tp_size
        with held, meta_model(settings, rank) as (model, sampler, weights):
            free = memory.capacity_bytes - sum(item_bytes(memory, name) for name in OUTSIDE_TORCH) - held.live
            monkeypatch.setattr(profiling, "_measure_step", lambda *_, free=free: (free, 0))
            rooms.append(profiling.size_pools(model, sampler))
        drafter = Weights.allocate(settings, rank, META, stage_drafter_weights(settings.stage))
        pools = KVCacheTensors(settings, budget.sizes, META)
        assert weights.nbytes + drafter.nbytes == memory.weights_bytes
        assert sum(array.nbytes for array in pools.all_records) == item_bytes(memory, "draft rollback")
        assert pools.nbytes == memory.cache_bytes
    assert PoolSizes.common(rooms) == budget.sizes


def heavy_plans(settings):
    """One long chunk at the end of a full context, a full batch of short prompts, and a full batch of decodes."""
    batch, tokens, context = settings.max_batch_size, settings.max_num_tokens, settings.max_seq_len
    slots = list(range(1, batch + 1))
    new_requests = [NewRequestData(slot, COSTLIEST, [1], []) for slot in slots]
    width = settings.pages_for(context)
    grants = [PageTableUpdate(slot, 0, list(range(slot * width, (slot + 1) * width))) for slot in slots]
    long, short = [1] * (tokens - batch + 1), [1] * (tokens // batch - 1)
    decodes = {"decode_slots": slots, "decode_positions": [context - 2] * batch, "decode_token_ids": [1] * batch}
    beside = {key: values[1:] for key, values in decodes.items()}
    yield SchedulerOutput(
        new_requests, grants, prefills=[Prefill(1, context - tokens, long, True, long[:600])], **beside
    )
    yield SchedulerOutput(prefills=[Prefill(slot, 0, short, True, []) for slot in slots])
    if settings.parallel_config.dcp_size > 1:  # every span's pages are gathered
        yield SchedulerOutput(prefills=[Prefill(slot, context - tokens, short, True, []) for slot in slots[:4]])
    yield SchedulerOutput(**decodes)
    if settings.max_draft_len:
        run = [1] * (1 + settings.max_draft_len)
        verifies = [Verify(slot, context - len(run) - 1, run) for slot in slots[: tokens // len(run)]]
        yield SchedulerOutput(verifies=verifies)
        rest = tokens - len(run) * len(verifies[1:])
        yield SchedulerOutput(verifies=verifies[1:], prefills=[Prefill(1, context - rest, [1] * rest, True, [])])


def step(runner, plan):
    """All that a step queues on the device. Every request is drafted for."""
    runner.start(replace(plan, proposing=plan.sampled_requests()[0]))


@pytest.mark.parametrize(
    "recipe",
    [
        *([name] for name in GPU_RECIPES),
        ["dep16_gb300", "max_num_tokens=512", "max_batch_size=128"],
        ["tep16_b200", "max_num_tokens=256", "max_batch_size=128"],
        ["tep16_b200", "max_num_tokens=40000", "moe_expert_parallel_size=4", "dtype=float32"],
        ["tep16_b200", "kernels.backend=torch", "max_num_tokens=512", "max_seq_len=8192"],
        ["dep16_gb300", "kernels.backend=torch", "max_num_tokens=2048", "max_seq_len=8192", "max_batch_size=4"],
        *(["tep16_b200", dcp, *cache] for dcp in (DCP16, DCP8) for cache in ([], FP8_CACHE)),
        ["tep16_b200", DCP16, "max_num_tokens=256", "max_seq_len=1048576"],
        ["tep16_b200", DCP16, *FP8_CACHE, "max_num_tokens=512", "max_batch_size=128", "max_seq_len=1024"],
        ["dep16_gb300", "fp8_activations=true"],
        ["tep16_b200", "fp8_activations=true", "kernels.backend=torch", "max_num_tokens=512", "max_seq_len=8192"],
        ["tep16_b200", DSPARK],
        ["tep8_pp2_b200", DSPARK],
        ["tep16_b200", SA, "max_num_tokens=512", "max_batch_size=128"],
        ["tep16_dcp16_dspark_b200", "max_num_tokens=512", "max_batch_size=128"],
        ["tep16_dcp16_dspark_b200", "max_num_tokens=128", "max_batch_size=64", "max_seq_len=1024"],
        ["tep16_b200", DSPARK, "speculative_config.taps=mixture", "speculative_config.sliding_window=4096"],
        ["tep16_b200", DSPARK, "kernels.backend=torch", "max_num_tokens=512", "max_seq_len=8192"],
        ["dep16_gb300", DSPARK, "max_num_tokens=512"],
        ["tep16_b200", K31, DCP16, *FP8_CACHE, "max_seq_len=1048576"],
        ["dep16_gb300", K31, "max_seq_len=1048576"],
        ["tep16_b200", K31, DSPARK, "kernels.backend=torch", "max_num_tokens=64", "max_seq_len=8192"],
    ],
    ids=" ".join,
)
@pytest.mark.slow
def test_the_activation_allowance_covers_the_traced_peak(recipe):
    """Five layers have every kind of block, and a step's peak is one block's. So each stage gets five."""
    case = case_of(*recipe)
    layout = case.settings.parallel_config
    drafter = case.settings.drafter and replace(case.settings.drafter, target_layer_ids=(0, 1, 2, 3, 4))
    model = case.model.first_layers(5 * layout.pp_size)
    settings = replace(case.settings, model=model, pp_partition=(5,) * layout.pp_size, drafter=drafter)
    for stage, memory in enumerate(case.budget.stage_memories):
        trace = MemoryTrace()
        with meta_rank(settings, 8, stage * layout.tp_size) as (runner, _, _), recorded_launches(keep=False):
            for plan in heavy_plans(settings):
                plan.num_tokens_across_dp = (plan.tokens,) * layout.dp_size if layout.dp_size > 1 else ()
                with trace:
                    step(runner, plan)
        allowance = item_bytes(memory, "activations")
        assert allowance / 4 < trace.peak <= allowance


@pytest.mark.parametrize("name", ["tep16_b200", "dep16_sa_gb300", "tep16_dcp16_dspark_b200"])
def test_the_graphs_allowance_counts_each_graph_and_covers_their_traced_peak(name):
    case, trace = case_of(name), MemoryTrace()
    drafter = case.settings.drafter and replace(case.settings.drafter, target_layer_ids=(0, 1, 2, 3, 4))
    settings = replace(case.settings, model=case.model.first_layers(5), drafter=drafter)
    with meta_rank(settings, pages=8) as (runner, _, _), recorded_launches(keep=False), torch.inference_mode():
        every = runner.graphs()
        with trace:
            every[0].run()
            if drafter:
                runner.proposer.graphs[settings.max_batch_size].run()
    assert 0 < trace.peak <= graph_pool_bytes(settings)
    shared = CUBLAS_WORKSPACE_BYTES + graph_pool_bytes(settings)
    assert line(case.budget, "CUDA graphs") == len(every) * GRAPH_BYTES + shared


def test_symmetric_memory_is_counted_where_it_is_tried():
    assert line(case_of("tep8_gb300").budget, "symmetric memory") > symmetric.BUFFER_BYTES
    for recipe in (["tep8_gb300", "kernels.all_reduce=nccl"], ["dep16_gb300"], ["mini"]):
        assert line(case_of(*recipe).budget, "symmetric memory") == 0


def test_flashinfers_workspaces_are_counted_where_they_are_tried():
    def counted(*recipe):
        return line(case_of(*recipe).budget, "FlashInfer's collectives")

    assert counted("tep8_gb300") == 32 * 2**20
    assert counted("dep16_gb300") > counted("dep16_gb300", "max_batch_size=4") > 16 * 4 * 35 * 2**10
    assert counted("tep8_gb300", "kernels.all_reduce=symmetric-memory") == 0
    assert counted("dep16_gb300", "kernels.moe_dispatch=nccl") == counted("tep16_b200") == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    [
        ["tep16_b200"],
        ["dep16_gb300"],
        ["tep16_b200", "max_num_tokens=256", "dtype=float32"],
        ["tep16_b200", "max_num_tokens=256", "max_seq_len=2048"],
    ],
    ids=" ".join,
)
def test_the_allowances_cover_a_step_with_the_largest_image(recipe, monkeypatch):
    """On `meta`, torch has only the plain attention; a fused one allocates its output."""
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda queries, *_: queries.new_empty(queries.shape))
    case, trace = case_of(*recipe, "max_layers=2"), MemoryTrace()
    with meta_model(case.settings) as (model, sampler, _), recorded_launches(keep=False), trace:
        del model.tower.blocks[2:]
        profiling.profiling_step(model, sampler, case.settings.max_num_tokens)
    assert model.image_features.nbytes == line(case.budget, "image features")
    assert 4 * image_rows(case.settings) * 4 * 1536 * 2 < trace.peak  # its queries, keys, values and their result
    assert trace.peak <= line(case.budget, "activations") + line(case.budget, "image encoding")


def test_a_layer_refuses_what_preflight_refuses():
    settings = replace(case_of("dep16_gb300").settings, fp8_cache=True)
    with pytest.raises(HeadCountError, match="trtllm-gen rejects 65 to 127 heads"), meta_model(settings):
        pass


def statuses(*free_gib, name="NVIDIA B200", capability=(10, 0), weights_bytes=0):
    readings = [GpuReading(name, capability, int(178.35 * GIB), int(free * GIB)) for free in free_gib]
    return {f"rank {i}": RankStatus(gpu=reading, weights_bytes=weights_bytes) for i, reading in enumerate(readings)}


def test_the_gpus_found_are_held_against_the_prediction():
    budget = case_of("tep16_b200").budget
    assert not list(audit_gpus(budget, statuses(176, 173)))
    (warning,) = audit_gpus(budget, statuses(176, 150))
    assert warning.startswith("rank 1 has 150.0 GiB free")
    with pytest.raises(LaunchError, match=r"rank 1 has 105\.0 GiB free .* too little"):
        list(audit_gpus(budget, statuses(176, 105)))
    with pytest.raises(LaunchError, match=r"H200 \(sm_90\), and the recipe was checked for a b200"):
        list(audit_gpus(budget, statuses(139, name="NVIDIA H200", capability=(9, 0))))


def test_the_loaded_bytes_are_held_against_the_prediction():
    budget = case_of("tep16_b200").budget
    before, right = statuses(176), budget.weights_bytes
    assert not list(audit_load(budget, before, statuses(74.2, weights_bytes=right)))
    assert "not the predicted" in next(audit_load(budget, before, statuses(74.2, weights_bytes=right + 1)))
    assert "the load took 116.0 GiB" in next(audit_load(budget, before, statuses(60, weights_bytes=right)))


def test_each_rank_is_held_against_its_own_stage():
    budget = case_of("tep8_pp2_b200", "pp_partition=[30,63]").budget
    first, last = (stage.weights_bytes for stage in budget.stages)
    loaded = {f"rank {rank}": RankStatus(weights_bytes=first if rank < 8 else last) for rank in range(16)}
    assert not list(audit_load(budget, loaded, loaded))
    assert budget.all_weights_bytes == sum(status.weights_bytes for status in loaded.values())
    (finding,) = audit_load(budget, loaded, loaded | {"rank 8": loaded["rank 7"]})
    assert finding.startswith("rank 8 holds")
    (warning,) = audit_gpus(budget, statuses(120, *[176] * 15))
    assert warning.startswith("rank 0 has 120.0 GiB free")
    with pytest.raises(LaunchError, match=r"rank 15 has 120\.0 GiB free .* too little"):
        list(audit_gpus(budget, statuses(110, *[176] * 14, 120)))
