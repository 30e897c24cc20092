"""The real Kimi K3, one rank at a time, on `meta` tensors."""

import pytest
import torch

from kimi_launch.kernels.registry.support import KernelPolicy
from kimi_launch.workers.messages import Request, SamplingParams
from kimi_launch.workers.scheduler.scheduler import Scheduler
from kimi_launch.workers.spec.memory.sizing import PoolSizes, pool_bytes
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.weights.inventory import rank_weights_bytes
from kimi_launch.workers.step import ModelRunnerOutput
from tests.support.golden import K3_SHAPES
from tests.support.gpu.meta import META, meta_rank
from tests.support.gpu.step_trace import trace_decode_step, traced
from tests.support.gpu.triton_trace import recorded_launches
from tests.support.workers.engines import settings_for

PAGES = PoolSizes(4096, snapshots=4)
SAMPLING = SamplingParams(temperature=1.0, top_p=0.95, presence_penalty=0.5, logit_bias={7: 1.0}, logprobs=2)
TEP16, DEP16 = ParallelConfig(16, 16), ParallelConfig(16, 16, dp_size=16)


def k3_settings(layout, backend="auto", **changes):
    changes["kernels"] = KernelPolicy(backend, capability=(10, 0))
    return settings_for(
        K3_SHAPES, parallel_config=layout, dtype="bfloat16", max_num_tokens=8192, max_seq_len=131072, **changes
    )


def prefill_then_decode(settings):
    """The plans of two requests' first steps."""
    scheduler = Scheduler(settings, PAGES)
    for index, length in enumerate([8000, 192]):
        scheduler.add_request(Request(id=index, prompt=[index] * length, max_tokens=9, sampling=SAMPLING))
    for _ in range(2):
        plan = scheduler.schedule()
        if settings.parallel_config.dp_size > 1:
            plan.num_tokens_across_dp = (plan.tokens,) * 16
        yield plan
        scheduler.update_from_output(plan, ModelRunnerOutput([5, 5]))


@pytest.mark.parametrize("layout", [TEP16, DEP16], ids=["TEP16", "DEP16"])
@pytest.mark.slow
def test_a_rank_runs_a_prefill_and_a_decode_step(layout):
    settings = k3_settings(layout)
    with meta_rank(settings, PAGES, rank=15) as (runner, weights, pools):
        assert weights.nbytes == rank_weights_bytes(settings.model, layout, "bfloat16")
        assert pools.nbytes == pool_bytes(settings, PAGES)
        assert runner.model.stream_buffer.shape == (8 * (8192 if layout is DEP16 else 2047), 7168)
        for plan, tokens in zip(prefill_then_decode(settings), [8192, 2], strict=True):
            with recorded_launches() as launches:
                launched = runner.start(plan)
            assert plan.tokens == tokens
            assert launched.token_ids.shape == (2,)
            assert len(launches) > 4 * 93


@pytest.mark.slow
def test_a_tep_decode_step_has_at_most_20_launches_a_layer_with_its_2_collectives():
    trace = trace_decode_step(k3_settings(TEP16, cuda_graph_batch_sizes=(16,)), 16, SamplingParams())
    assert trace.collectives["allreduce"] == 1 + 2 * 93  # the first is the embedding's
    assert trace.collectives.total() == 1 + 2 * 93 + 1  # the last gathers the ranks' best tokens
    # One token for each rank and row, and no logits.
    assert trace.collective_bytes["allgather_base"] == 16 * 16 * 8
    assert trace.launches["triton route"] == 92
    assert trace.launches.keys().isdisjoint({"triton sort", "torch cat", "torch copy for a product"})
    assert trace.launches["torch clone"] == 1  # of the tokens that the graph drew, which its next replay overwrites
    assert trace.launches.total() + trace.collectives.total() <= 20 * 93


@pytest.mark.parametrize(("ranks", "embedding_copies"), [(8, 1), (16, 2)])
def test_symmetric_memory_costs_a_layer_no_copy(ranks, embedding_copies):
    settings = k3_settings(
        ParallelConfig(ranks, ranks), max_layers=4, moe_split_projections=True
    )  # a dense block, experts, KDA and MLA
    nccl, symmetric = (trace_decode_step(settings, 2, SamplingParams(), symmetric) for symmetric in (False, True))
    assert "allreduce" not in symmetric.collectives
    assert symmetric.collectives.total() == nccl.collectives.total()
    assert symmetric.launches.total() == nccl.launches.total() + embedding_copies


def test_a_dep_decode_step_packs_its_tokens_in_one_launch():
    trace = trace_decode_step(k3_settings(DEP16, max_layers=5), 2, SamplingParams())
    assert trace.collectives == {"allgather_base": 4, "reduce_scatter_base": 4}
    assert [trace.launches[name] for name in ("torch cat", "triton sort", "torch clone")] == [4, 4, 0]


def test_the_trace_sees_hidden_copies_and_no_views():
    with torch.inference_mode():
        x = torch.empty(8, 8, device=META)
        with traced() as trace:
            x[:, :4].reshape(-1)
            x.T.unflatten(0, (2, 4)).split(1)
            x.new_empty(3).zero_()
            torch.addmm(x, x, x)
            torch.addmm(x, x, x, out=x)
    assert trace.launches == {"torch clone": 1, "torch zero_": 1, "torch addmm": 2, "torch copy for a product": 1}


@pytest.mark.parametrize("layout", [TEP16, DEP16], ids=["TEP16", "DEP16"])
@pytest.mark.slow
def test_the_torch_kernels_read_nothing_back_either(layout):
    settings = k3_settings(layout, backend="torch", max_layers=4)
    with meta_rank(settings, PAGES) as (runner, _, _):
        assert [runner.start(plan).token_ids.shape for plan in prefill_then_decode(settings)] == [(2,), (2,)]
