"""What stands in for a kernel, a graph or symmetric memory that fails, and when nothing may."""

import multiprocessing
import re
from dataclasses import replace
from functools import cache
from itertools import count

import pytest
import torch

from kimi_launch.kernels.registry.support import KernelPolicy
from kimi_launch.kernels.registry.tuning import launch_config, use_tuning
from kimi_launch.workers.distributed import parallel_state
from kimi_launch.workers.distributed.flashinfer.choice import CollectiveFault
from kimi_launch.workers.distributed.group import Group
from kimi_launch.workers.model.loader.random_weights import write_random_checkpoint
from kimi_launch.workers.runner import cuda_graphs
from kimi_launch.workers.spec import kernel_candidates
from kimi_launch.workers.spec.drafter_config import read_drafter_config
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.memory.activations import attention_workspace_bytes
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.startup import fallbacks, kernel_choice
from kimi_launch.workers.startup.dummy_rank import few_layers
from kimi_launch.workers.startup.fallbacks import ALL_REDUCE, GRAPHS, Fallbacks
from kimi_launch.workers.startup.self_check import check, passes
from kimi_launch.workers.worker import Worker
from tests.support.configs import odd_k3
from tests.support.golden import K3_SHAPES
from tests.support.workers.engines import complete, greedy, settings_for
from tests.support.workers.planted_kernels import honestly, negated, planted, uncompilable
from tests.support.workers.ranks import DEADLINE_S

CPU = torch.device("cpu")
AUTO = KernelPolicy(capability=(9, 0))
SMALL = {
    "tokens_per_block": 4,
    "max_seq_len": 128,
    "max_batch_size": 2,
    "max_num_tokens": 128,
    "kv_cache_max_tokens": 256,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_random_checkpoint(odd_k3("km"), folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture(autouse=True)
def _default_tilings():
    yield
    use_tuning(CPU, None)


@pytest.fixture
def _any_cost(monkeypatch):
    """The cost has tests of its own, at K3's size."""
    monkeypatch.setattr(Fallbacks, "_slowdown", lambda self, lost: (1.25, "a step"))


def loaded(model, cache_dir=None, **changes):
    rank = Worker(settings_for(model, **SMALL | {"kernels": AUTO} | changes), 0, CPU, cache_dir)
    rank.load()
    return rank


def answer(rank):
    rank.allocate()
    return complete(rank.engine(), [greedy(0, list(range(70)), 4)])[0].token_ids


def tiled(is_wrong):
    """Experts that look their tiling up as the real ones do."""

    def variant(honest, **arguments):
        tokens = len(arguments["x"])
        config = launch_config(
            "experts", (1,), tokens, rows=128 if tokens >= 64 else 16, inputs=64, warps=4, stages=3, overlap=1
        )
        return (negated if is_wrong(config, tokens) else honestly)(honest, **arguments)

    return variant


def in_the_largest_tile(config, tokens):
    return config["rows"] == 128


def rows_for(tokens):
    return launch_config("experts", (1,), tokens, rows=128, inputs=64, warps=4, stages=3, overlap=1)["rows"]


@pytest.mark.slow
@pytest.mark.parametrize("policy", [AUTO, replace(AUTO, backend="triton")], ids=["auto", "named"])
def test_a_wrong_tile_gives_way_to_another_and_the_answers_are_right(model, policy):
    expected = answer(loaded(model, kernels=KernelPolicy()))
    with planted(experts=tiled(in_the_largest_tile)):
        assert answer(loaded(model, kernels=policy, self_check=False)) != expected
        rank = loaded(model, kernels=policy)
        assert answer(rank) == expected
    (fallback,) = rank.status().kernel_fallbacks
    assert str(fallback).startswith(
        "experts falls back from triton (rows=128, inputs=64, warps=4, stages=3, overlap=1) to triton (rows=16, "
    )
    assert "calls of 64 to 255 tokens" in fallback.cost
    assert (rank.status().kernels["experts"], rank.status().self_check) == ("triton", "passed")


def test_a_tile_that_fails_at_one_size_is_trusted_at_none(model):
    with planted(experts=tiled(lambda config, tokens: config["rows"] == 128 and tokens >= 256)):
        (fallback,) = loaded(model, max_num_tokens=256).status().kernel_fallbacks
    assert (rows_for(64), rows_for(256)) == (16, 16)
    assert "calls of 64 to 1,023 tokens" in fallback.cost


@pytest.mark.usefixtures("_any_cost")
@pytest.mark.parametrize(
    ("operator", "fault", "reason"),
    [
        ("row_norm", ImportError("no libcuda"), "the triton kernel cannot be imported (ImportError: no libcuda)"),
        ("row_norm", uncompilable, "the triton kernel raised RuntimeError: out of shared memory"),
        ("mla_prefill", negated, "the triton kernel differs from torch's"),
        ("experts", tiled(lambda config, tokens: tokens >= 64), "the triton kernel differs from torch's"),
    ],
)
def test_under_auto_a_kernel_that_no_tiling_mends_gives_way_to_torch(model, operator, fault, reason):
    with planted(**{operator: fault}):
        rank = loaded(model)
        assert answer(rank) == answer(loaded(model, kernels=KernelPolicy()))
    (fallback,) = rank.status().kernel_fallbacks
    assert (fallback.operator, fallback.failed, fallback.replacement) == (operator, "triton", "torch")
    assert reason in fallback.reason
    assert "1.25 times as long" in fallback.cost
    assert [name for name, backend in rank.status().kernels.items() if backend == "torch"] == [operator]
    assert attention_workspace_bytes(rank.model.ctx.settings) > attention_workspace_bytes(rank.settings)


def test_each_candidate_is_checked_in_its_turn(model, monkeypatch):
    offered = {"mla_decode": ["cute-dsl", "trtllm-gen"]}
    monkeypatch.setattr(kernel_candidates, "fitting_flashinfer", lambda _, operator: offered.get(operator, []))
    monkeypatch.setattr(kernel_choice, "missing_for", lambda *_: None)
    with planted(mla_decode={"cute-dsl": uncompilable, "trtllm-gen": negated, "triton": honestly}):
        (fallback,) = loaded(model).status().kernel_fallbacks
    assert (fallback.failed, fallback.replacement) == ("cute-dsl", "triton")
    assert re.match(r"the cute-dsl kernel raised .*; the trtllm-gen kernel differs", fallback.reason)


def test_named_kernels_stop_the_launch_with_their_shapes_errors_and_ways_out(model):
    with planted(mla_decode=negated, fp8_linear=uncompilable, experts=uncompilable), pytest.raises(LaunchError) as stop:
        loaded(model, kernels=replace(AUTO, backend="triton"), fp8_weights=True)
    for part in (
        "mla_decode differs from torch's: the relative error in result.0 is 2",
        "query float32[1, ",
        "--set kernels.mla_decode=torch",
        "fp8_linear raised RuntimeError: out of shared memory",
        "--set kernels.torch_operators=[fp8_linear]",
        "--set kernels.torch_operators=[experts]",
        "one that the recipe names",
    ):
        assert part in str(stop.value)


@pytest.mark.usefixtures("_any_cost")
def test_naming_the_mla_kernel_leaves_the_others_free_to_fall_back(model):
    named = replace(AUTO, mla_decode="triton")
    with planted(row_norm=negated):
        assert loaded(model, kernels=named).status().kernels["row_norm"] == "torch"
    with planted(mla_decode=negated), pytest.raises(LaunchError, match="one that the recipe names"):
        loaded(model, kernels=named)


@pytest.mark.parametrize("fault", [ImportError("no libcuda"), negated, tiled(in_the_largest_tile)])
def test_on_mismatch_stop_allows_no_fallback(model, fault):
    with planted(experts=fault), pytest.raises(LaunchError, match=r"(?s)kernel experts .*on_mismatch is stop"):
        loaded(model, kernels=replace(AUTO, on_mismatch="stop"))


def test_nothing_stands_in_once_the_device_is_lost(model, monkeypatch):
    def illegal_access(honest, **arguments):
        monkeypatch.setattr(check, "_finite", lambda result: uncompilable(None))
        raise RuntimeError("an illegal memory access")

    with planted(row_norm=illegal_access), pytest.raises(LaunchError, match=r"(?s)row_norm .*illegal.*unable to use"):
        loaded(model)


CONDITIONS = {
    "kernel_choice._gpu_model": "another",
    "self_check.passes._source_digest": "another",
    "self_check.passes.installed_stack": {"driver": "1"},
}


def test_a_pass_is_remembered_for_the_same_gpu_stack_source_and_shapes(model, tmp_path, monkeypatch):
    calls = []

    def watched(honest, **arguments):
        calls.append(1)
        return honest(**arguments)

    def start(**changes):
        calls.clear()
        outcome = loaded(model, tmp_path, **{"max_num_tokens": 8} | changes).status().self_check
        assert bool(calls) == (outcome == "passed")
        return outcome

    with planted(row_norm=watched):
        assert [start(), start(), start(kv_cache_max_tokens=512), start(self_check=False)] == [
            "passed",
            "remembered",
            "remembered",
            "skipped",
        ]
        (file,) = (tmp_path / "self-check").iterdir()
        file.write_bytes(file.read_bytes()[:-9])
        assert [start(), start(), start(max_num_tokens=9)] == ["passed", "remembered", "passed"]
        for name, other in CONDITIONS.items():
            with monkeypatch.context() as patch:
                patch.setattr(f"kimi_launch.workers.startup.{name}", lambda *_, other=other: other)
                assert start() == "passed", name
        for name in ("TRITON_PTXAS_PATH", "DISABLE_PTXAS_OPT"):
            monkeypatch.setenv(name, "1")
            assert start() == "passed", name
        passes.forget_passes(tmp_path)
        assert start() == "passed"


def test_a_fault_is_never_remembered_as_a_pass(model, tmp_path):
    with planted(experts=tiled(in_the_largest_tile)):
        assert [len(loaded(model, tmp_path).status().kernel_fallbacks) for _ in range(2)] == [1, 1]
    with planted(experts=tiled(lambda *_: False)):  # as when a race passes by luck
        assert [loaded(model, tmp_path).status().self_check for _ in range(2)] == ["passed"] * 2


@pytest.mark.usefixtures("_any_cost")
@pytest.mark.parametrize(("in_every_tile", "backend"), [(True, "torch"), (False, "triton")])
def test_a_race_is_mended_by_another_tiling_only_if_it_follows_the_tiling(model, in_every_tile, backend):
    calls = count()

    def now_and_then(config, tokens):
        return tokens >= 64 and (in_every_tile or config["rows"] == 128) and next(calls) % 20 == 0

    with planted(experts=tiled(now_and_then)):
        status = loaded(model, max_num_tokens=64).status()
    assert (status.kernels["experts"], len(status.kernel_fallbacks)) == (backend, 1)


def test_the_way_out_sends_one_operator_to_torch(model):
    with planted(experts=negated, row_norm=honestly):
        status = loaded(model, kernels=replace(AUTO, backend="triton", torch_operators=("experts",))).status()
    assert (status.kernels["experts"], status.kernels["row_norm"], status.kernel_fallbacks) == ("torch", "triton", ())


def test_an_error_outside_the_capture_ends_the_launch(model, monkeypatch):
    """The pass before it runs real collectives, in which the other ranks would wait for this one."""
    monkeypatch.setattr(cuda_graphs, "capturer_for", lambda device: uncompilable)
    with pytest.raises(RuntimeError, match="out of shared memory"):
        answer(loaded(model, **GRAPHED))


def test_an_unwritable_cache_only_costs_the_check(model, tmp_path, caplog):
    (tmp_path / "self-check").touch()
    with planted(row_norm=honestly):
        assert [loaded(model, tmp_path, max_num_tokens=8).status().self_check for _ in range(2)] == ["passed"] * 2
    assert "the self-check will run again" in caplog.text


def stale(work):
    result = work()
    return lambda: result


def unrecordable(work):
    work()
    raise cuda_graphs.CaptureError("operation not permitted when stream is capturing")


GRAPHED = {"kernels": KernelPolicy(), "cuda_graph_batch_sizes": (1, 2)}


@pytest.mark.parametrize(
    ("recorder", "reason"),
    [(stale, "decode graph of 2 rows differs from an eager step"), (unrecordable, "graph 1 of 2 cannot be captured")],
)
def test_faulty_graphs_give_way_to_eager_steps(model, monkeypatch, recorder, reason):
    expected = answer(loaded(model, **GRAPHED))
    monkeypatch.setattr(cuda_graphs, "capturer_for", lambda device: recorder)
    rank = loaded(model, **GRAPHED)
    assert answer(rank) == expected
    (fallback,) = rank.status().kernel_fallbacks
    assert (fallback.operator, rank.status().graphs) == (GRAPHS, 0)
    assert reason in fallback.reason
    with pytest.raises(LaunchError, match=rf"(?s){reason}.*cuda_graph_config=null"):
        answer(loaded(model, **GRAPHED | {"kernels": KernelPolicy(on_mismatch="stop")}))


@pytest.mark.slow
def test_rounding_in_a_deep_random_model_is_no_fault_of_a_graph(tmp_path, monkeypatch):
    """NCCL may add in another order within a graph, and 93 random layers make another output of that."""
    write_random_checkpoint(odd_k3("kkkm" * 23 + "m", num_experts=12, attn_res_block_size=12), tmp_path)

    def other_rounding(work):
        def replay():
            calls = count()

            def all_reduce(_, x):  # The first is the embedding's, which adds only zeros and is exact in any order.
                return x.mul_(1 + 2**-8 * torch.randn(x.shape)) if next(calls) else x

            with monkeypatch.context() as patch:
                patch.setattr(Group, "all_reduce", all_reduce)
                return work()

        return replay

    def fallbacks_with(recorder, **changes):
        monkeypatch.setattr(cuda_graphs, "capturer_for", lambda device: recorder)
        rank = loaded(tmp_path, **GRAPHED | {"cuda_graph_batch_sizes": (2,), "dtype": "bfloat16"} | changes)
        rank.allocate()
        return rank.status().kernel_fallbacks

    torch.manual_seed(0)
    assert fallbacks_with(other_rounding), "the whole output was compared, as real weights allow, and should differ"
    assert not fallbacks_with(other_rounding, checkpoint=None)
    assert fallbacks_with(stale, checkpoint=None)


def test_failed_symmetric_memory_is_listed_or_stops_the_launch(model):
    def start(on_mismatch):
        rank = Worker(settings_for(model, **SMALL, kernels=KernelPolicy(on_mismatch=on_mismatch)), 0, CPU)
        rank.parallel_state = replace(rank.parallel_state, symmetric_fault="a trial sum differs")
        rank.load()
        return rank.status().kernel_fallbacks

    assert [(each.operator, each.reason) for each in start("fallback")] == [(ALL_REDUCE, "a trial sum differs")]
    with pytest.raises(LaunchError, match=r"(?s)a trial sum differs.*kernels\.all_reduce=nccl"):
        start("stop")


def test_a_failed_collective_of_flashinfer_is_listed_or_stops_the_launch(model, monkeypatch):
    fault = CollectiveFault("moe_dispatch", "flashinfer", "nccl", "a trial differs", "kernels.moe_dispatch=nccl")
    monkeypatch.setattr("kimi_launch.workers.worker.choose_collectives", lambda settings, state: [fault])

    def start(on_mismatch):
        rank = Worker(settings_for(model, **SMALL, kernels=KernelPolicy(on_mismatch=on_mismatch)), 0, CPU)
        rank.connect("127.0.0.1", 0)
        rank.load()
        return rank.status().kernel_fallbacks

    assert [(each.operator, each.reason) for each in start("fallback")] == [("moe_dispatch", "a trial differs")]
    with pytest.raises(LaunchError, match=r"(?s)a trial differs.*kernels\.moe_dispatch=nccl"):
        start("stop")


def start_with_faults_on_the_second_rank(index, port, model):
    torch.set_num_threads(1)
    fallbacks.MAX_SLOWDOWN, recordings = float("inf"), count()
    settings = settings_for(
        model, **SMALL, kernels=AUTO, parallel_config=ParallelConfig(2, 2), cuda_graph_batch_sizes=(1, 2)
    )
    faults = {"experts": tiled(in_the_largest_tile), "row_norm": negated, "draw": ImportError("no libcuda")}
    sound = {"experts": tiled(lambda *_: False), "row_norm": honestly}
    cuda_graphs.capturer_for = lambda device: (
        lambda work: unrecordable(work) if index and next(recordings) else (work(), work)[1]
    )
    with planted(**faults if index else sound):
        rank = Worker(settings, index, CPU)
        rank.connect("127.0.0.1", port)
        rank.load()
        rank.allocate()
    parallel_state.disconnect()
    status = rank.status()
    return status.kernels, status.kernel_fallbacks, status.graphs, rows_for(64)


@pytest.mark.slow
def test_all_ranks_fall_back_alike_for_one_ranks_faults(model):
    store = parallel_state.open_rendezvous("127.0.0.1")
    with multiprocessing.get_context("forkserver").Pool(2) as pool:
        starts = [(index, store.port, model) for index in range(2)]
        first, second = pool.starmap_async(start_with_faults_on_the_second_rank, starts, 1).get(DEADLINE_S)
    assert first == second
    kernels, taken, recorded, rows = first
    assert [each.operator for each in taken] == ["draw", "row_norm", "experts", GRAPHS]
    assert all("on ranks [1]" in each.reason for each in taken if each.operator != "experts")
    assert (kernels["draw"], kernels["row_norm"], kernels["experts"], recorded, rows) == (
        "torch",
        "torch",
        "triton",
        0,
        16,
    )


@pytest.mark.slow
def test_at_k3s_size_small_fallbacks_are_priced_and_torchs_experts_are_refused(monkeypatch):
    monkeypatch.setattr(fallbacks, "count_steps", cache(fallbacks.count_steps))
    sizes = {"max_num_tokens": 512, "max_seq_len": 131072, "cuda_graph_batch_sizes": (1,)}
    settings = settings_for(K3_SHAPES, parallel_config=ParallelConfig(16, 16), dtype="bfloat16", kernels=AUTO, **sizes)

    def slowdown(*operators):
        ledger = Fallbacks(settings, parallel_state.ParallelState(settings.parallel_config, 0, CPU))
        for operator in operators:
            ledger.take(operator, "triton", "torch", "it differs", "kernels.backend=torch")
        return float(re.search(r"about ([\d.]+) times", ledger.taken[-1].cost)[1])

    assert 1 < slowdown("head_product") < slowdown("row_norm") < slowdown("residual_mix") < 3
    assert 1 < slowdown(GRAPHS) < 3
    with pytest.raises(LaunchError, match="Falling back for cuda_graphs and residual_mix would be too slow"):
        slowdown("residual_mix", GRAPHS)
    with pytest.raises(LaunchError, match=r"(?s)experts cannot run on triton: it differs.*too slow.*backend=torch"):
        slowdown("experts")


def test_torchs_attention_is_too_slow_for_k31s_drafter_at_a_million_tokens():
    drafting = {"drafter": read_drafter_config(K3_SHAPES.with_name("kimi-k3.1-dspark-shapes")), "max_draft_len": 7}
    sizes = {"max_num_tokens": 512, "max_seq_len": 2**20, "cuda_graph_batch_sizes": (32,), **drafting}
    shapes, layout = K3_SHAPES.with_name("kimi-k3.1-shapes"), ParallelConfig(16, 16)
    settings = few_layers(settings_for(shapes, parallel_config=layout, dtype="bfloat16", kernels=AUTO, **sizes))
    ledger = Fallbacks(settings, parallel_state.ParallelState(settings.parallel_config, 0, CPU))
    with pytest.raises(LaunchError, match="Falling back for mla_decode would be too slow"):
        ledger.take("mla_decode", "triton", "torch", "it differs", "kernels.mla_decode=torch")
