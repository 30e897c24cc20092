"""The keys under `kernels`, from the recipe to a rank and its status."""

import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from kimi_launch import RecipeError, check
from kimi_launch.kernels.registry.tuning_file import Card, Tuning, write_tuning
from kimi_launch.orchestrator.controller.routing.router import Router
from kimi_launch.orchestrator.controller.status import describe
from kimi_launch.orchestrator.doctor import check_settings
from kimi_launch.orchestrator.preflight.reading import MAX_TUNING_BYTES, read_input
from kimi_launch.orchestrator.preflight.rules import unsupported_settings
from kimi_launch.orchestrator.preflight.verdict import prepare, require_feasible
from kimi_launch.orchestrator.recipe import read_recipe
from kimi_launch.workers.distributed import parallel_state
from kimi_launch.workers.runner import cuda_graphs
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.memory.activations import step_bytes
from kimi_launch.workers.spec.status import KernelChoice, KernelFallback, RankStatus
from kimi_launch.workers.worker import Worker

CPU = torch.device("cpu")


def blueprint_of(*overrides):
    return prepare(require_feasible(read_recipe("mini", overrides))[0])


def status_with(deployment_config, rank_status):
    """Returns `/status` for a deployment whose ranks all report the same."""
    (config,) = deployment_config.instances
    workers = [SimpleNamespace(index=rank, location=None, phase="idle", status=rank_status) for rank in config.ranks]
    router = Router.of(deployment_config.recipe, [config], lambda *_: None)
    parts = {"group": SimpleNamespace(workers=workers), "holders": SimpleNamespace(handles={})}
    instance = SimpleNamespace(
        index=0, config=config, link=router.instances[0], state="serving", trouble=None, restarts=0, **parts
    )
    return describe(deployment_config.recipe, [instance], router)


@pytest.fixture
def file(tmp_path):
    write_tuning(tmp_path / "tuning.json", Tuning(Card("NVIDIA B200", (10, 0), "3.6.0"), {}))
    return tmp_path / "tuning.json"


@pytest.mark.parametrize(("name", "warnings"), [("tep16_b200", []), ("tep16_h200", ["tuning"]), ("mini", ["tuning"])])
def test_a_tuning_reaches_the_settings_and_warns_on_another_architecture(file, name, warnings):
    case, report = require_feasible(read_recipe(name, [f"kernels.tuning={file}"]))
    assert case.settings.tuning == file
    assert [warning.code for warning in report.warnings if warning.code == "tuning"] == warnings


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda file: None, "No such file"),
        (lambda file: file.write_text('{"format": 9}'), "their format is 9"),
        (lambda file: file.write_bytes(b"\xff\x00\xfe"), "cannot use"),
        (lambda file: file.mkdir(), "is not a file"),
        (os.mkfifo, "is not a file"),
        (lambda file: (file.touch(), os.truncate(file, MAX_TUNING_BYTES + 1)), "up to 16 MiB"),
    ],
)
def test_a_bad_tuning_is_refused(tmp_path, spoil, cause):
    spoil(file := tmp_path / "tuning.json")
    report = check("tep16_b200", [f"kernels.tuning={file}"])
    (problem,) = report.problems
    assert (problem.code, report.fix) == ("tuning", {"kernels.tuning": None})
    assert cause in problem.message


def test_a_rank_that_cannot_see_the_tuning_says_so(file):
    settings = blueprint_of("tensor_parallel_size=1", f"kernels.tuning={file}").settings
    file.unlink()
    with pytest.raises(LaunchError, match=r"every node needs kernels\.tuning at the same path"):
        Worker(settings, 0, CPU).load()


@pytest.mark.parametrize(("value", "backend"), [("auto", "symmetric-memory"), ("NCCL", "nccl")])
def test_the_all_reduce_goes_from_the_recipe_to_the_status(monkeypatch, value, backend):
    def connect(layout, rank, device, address, port, symmetric):
        group = parallel_state.Group()
        group.symmetric, group._library = SimpleNamespace(name="symmetric-memory") if symmetric else None, "nccl"
        return parallel_state.ParallelState(layout, rank, device, attn_tp_group=group)

    monkeypatch.setattr(parallel_state, "connect", connect)
    deployment_config = blueprint_of(f"kernels.all_reduce={value}")
    rank = Worker(deployment_config.settings, 0, CPU)
    rank.connect("127.0.0.1", 0)
    status = status_with(deployment_config, replace(rank.status(), graphs=5))
    assert (status["all_reduce"], status["graphs"]) == (backend, 5)


def test_another_all_reduce_is_refused():
    with pytest.raises(RecipeError, match=r"kernels\.all_reduce.*nccl"):
        read_recipe("mini", ["kernels.all_reduce=mpi"])


@pytest.mark.parametrize(("recorder", "count"), [(None, 0), (lambda work: work, 2)])
def test_only_recorded_graphs_are_counted(monkeypatch, recorder, count):
    monkeypatch.setattr(cuda_graphs, "capturer_for", lambda device: recorder)
    padded = "cuda_graph_config={enable_padding: true, batch_sizes: [1, 2], prefill_tokens: []}"
    rank = Worker(blueprint_of("tensor_parallel_size=1", padded).settings, 0, CPU)
    rank.load()
    rank.allocate()
    assert (len(rank.runner.graphs()), rank.status().graphs) == (2, count)


@pytest.mark.parametrize(
    ("pair", "recorded"),
    [("kernels.mla_decode=triton", True), ("kernels.mla_decode=torch", False), ("kernels.backend=torch", False)],
)
def test_the_self_checks_way_out_leaves_no_graph_that_reads_a_whole_page_table(pair, recorded):
    assert bool(require_feasible(read_recipe("tep16_b200", [pair]))[0].settings.cuda_graph_batch_sizes) == recorded


def test_listed_operators_run_in_torch_and_preflight_counts_their_memory():
    usual, listed = (
        require_feasible(read_recipe("tep16_b200", changes))[0]
        for changes in ([], ["kernels.torch_operators=[experts, draw]"])
    )
    for settings in (listed.settings, check_settings.interpreted(listed.settings)):
        assert [name for name, backend in settings.kernels.backends().items() if backend == "torch"] == [
            "experts",
            "draw",
        ]
    assert step_bytes(listed.settings, 8192) > step_bytes(usual.settings, 8192)


@pytest.mark.parametrize(("name", "hint"), [("expert", "one of short_conv, "), ("mla_decode", "mla_decode=torch")])
def test_an_operator_that_cannot_be_listed_is_refused(name, hint):
    with pytest.raises(RecipeError, match=f"kernels.torch_operators.*{hint}"):
        read_recipe("tep16_b200", [f"kernels.torch_operators=[{name}]"])


@pytest.mark.parametrize(("overrides", "policy"), [([], "fallback"), (["kernels.on_mismatch=Stop"], "stop")])
def test_on_mismatch_reaches_the_ranks_and_the_doctors_subjects(overrides, policy):
    settings = require_feasible(read_recipe("tep16_b200", overrides))[0].settings
    subjects = settings, check_settings.on_gpu(settings, (9, 0)), check_settings.interpreted(settings)
    assert {each.kernels.on_mismatch for each in subjects} == {policy}


def test_the_status_lists_fallbacks_as_objects():
    fields = {"operator": "route", "failed": "triton", "replacement": "torch", "reason": "it differs", "cost": "None."}
    timed = {"operator": "experts", "verifying": False, "min_tokens": 16, "backend": "a", "microseconds": {"a": 1.5}}
    rank = RankStatus(
        kernel_fallbacks=(KernelFallback(**fields),), kernel_choices=(KernelChoice(**timed),), self_check="remembered"
    )
    status = status_with(blueprint_of(), rank)
    assert (status["kernel_fallbacks"], status["self_check"]) == ([fields], "remembered")
    assert status["kernel_choices"] == [timed]


@pytest.mark.parametrize(
    ("recipe", "key", "cause"),
    [
        (["tep16_b200"], "all_reduce", "its 16 ranks must be in one NVLink domain"),
        (["dep16_gb300"], "all_reduce", "a replica has 1 in a stage"),
        (["mini"], "all_reduce", "only on sm_90"),
        (["tep8_gb300"], "moe_dispatch", "without attention DP"),
        (["dep16_gb300", "moe_expert_parallel_size=8"], "moe_dispatch", "2 share an expert's width"),
    ],
)
def test_a_named_collective_is_refused_where_it_cannot_run(recipe, key, cause):
    inputs, _ = read_input(read_recipe(recipe[0], [*recipe[1:], f"kernels.{key}=flashinfer"]))
    ((message, way_out),) = unsupported_settings(inputs)
    assert cause in message
    assert way_out == {f"kernels.{key}": "auto"}
