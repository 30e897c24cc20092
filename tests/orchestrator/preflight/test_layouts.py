"""Preflight's verdicts on pipeline stages and on attention DP x TP."""

import pytest

from kimi_launch import RecipeError, check
from kimi_launch.orchestrator.preflight.plan import make_plan
from kimi_launch.orchestrator.preflight.reading import read_input
from kimi_launch.orchestrator.preflight.terminal import describe
from kimi_launch.orchestrator.preflight.verdict import require_feasible
from kimi_launch.orchestrator.recipe import read_recipe
from kimi_launch.orchestrator.recipe.reading import with_defaults
from kimi_launch.workers.spec.memory.sizing import PoolSizes

PP2, DP4 = "tep8_pp2_b200", "dp4_tp4_gb200"
DSPARK = "speculative_config={decoding_type: DSpark, max_draft_len: 7}"


def inputs_of(name, *overrides):
    return require_feasible(read_recipe(name, overrides))[0]


def remedies(report):
    return [remedy.set for remedy in report.problems[0].remedies]


def items(memory):
    return {item.name: item.bytes for item in memory.items}


@pytest.mark.parametrize("typed", ["[50,43]", "[50, 43]", "50,43", "'50, 43'", "50 43"])
def test_a_partition_is_read_as_people_type_it(typed):
    report = check(PP2, [f"pp_partition={typed}"])
    assert [(stage.first_layer, stage.layers) for stage in report.stages] == [(0, 50), (50, 43)]


@pytest.mark.parametrize(
    ("override", "complaint"),
    [
        ("pp_size=2", "did you mean pipeline_parallel_size"),
        ("data-parallel-size=2", "did you mean attention_dp_size"),
        ("pp_partition=half", "pp_partition.0 is 'half'; it must be a whole number"),
        ("pipeline_parallel_size=129", "at most 128, since each stage has 8 ranks"),
    ],
)
def test_what_cannot_be_read(override, complaint):
    with pytest.raises(RecipeError, match=complaint):
        read_recipe(PP2, [override])


@pytest.mark.parametrize(
    ("name", "overrides", "code", "cause", "fix"),
    [
        (
            PP2,
            ["pp_partition=[47,47]"],
            "partition",
            "adds up to 94 layers, and the model has 93",
            {"pp_partition": None},
        ),
        (PP2, ["pp_partition=[47,46]", "max_layers=8"], "partition", "max_layers leaves 8", {"pp_partition": None}),
        (PP2, ["pp_partition=[93,0]"], "partition", "gives stage 1 0 layers", {"pp_partition": None}),
        (PP2, ["pp_partition=[-1,94]"], "partition", "gives stage 0 -1 layers", {"pp_partition": None}),
        (PP2, ["pp_partition=31,31,31"], "partition", "has 3 stages", {"pipeline_parallel_size": 3}),
        ("tep8_b300", ["pp_partition=47,46"], "partition", "is 1", {"pipeline_parallel_size": 2}),
        (PP2, ["max_layers=1"], "partition", "a layer for each stage", {"pipeline_parallel_size": 1}),
        (PP2, ["pipeline_parallel_size=94", "max_layers=4"], "partition", "leaves 4", {"pipeline_parallel_size": 4}),
        (DP4, ["attention_dp_size=5"], "divisibility", "does not divide 16 ranks", {"attention_dp_size": 4}),
        (
            DP4,
            ["enable_attention_dp=false"],
            "divisibility",
            "enable_attention_dp is off",
            {"enable_attention_dp": True},
        ),
        ("dep16_gb300", ["attention_dp_size=32"], "divisibility", "a rank for each", {"attention_dp_size": None}),
        (DP4, ["decode_context_parallel_size=8"], "divisibility", "has 4 ranks", {"decode_context_parallel_size": 4}),
        (
            PP2,
            ["decode_context_parallel_size=16"],
            "divisibility",
            "in each stage",
            {"decode_context_parallel_size": 8},
        ),
        (PP2, ["moe_expert_parallel_size=16"], "divisibility", "a stage's 8 ranks", {"moe_expert_parallel_size": 8}),
        (
            "tep16_b200",
            ["tensor_parallel_size=4", "pipeline_parallel_size=3", "cluster.nodes=2"],
            "topology",
            "6 ranks on a node, which splits a stage of 4",
            {"cluster.nodes": None},
        ),
        (PP2, ["pp_partition=[3,90]"], "memory", "TEP8xPP2 stage 1 rank's weights", {"pp_partition": None}),
        (PP2, ["pp_partition=[90,3]"], "memory", "TEP8xPP2 stage 0 rank's weights", {"pp_partition": None}),
    ],
)
def test_a_bad_layout_is_refused_with_its_cause_and_a_fix(name, overrides, code, cause, fix):
    report = check(name, overrides)
    (problem,) = report.problems
    assert (problem.code, report.fix) == (code, fix)
    assert cause in problem.message
    assert all(check(read_recipe(name, overrides, values=changes)).ok for changes in remedies(report))


def test_replicas_that_do_not_divide_are_not_reported_as_some_that_do():
    report = check(DP4, ["attention_dp_size=3"])
    assert (report.ok, report.layout, report.memory) == (False, "DP3", None)


def test_a_remedy_that_only_adds_to_another_is_left_out():
    offered = remedies(check(PP2, ["attention_dp_size=2"]))
    assert [changes for changes in offered if changes.get("attention_dp_size", 2) is None] == [
        {"attention_dp_size": None}
    ]


@pytest.mark.parametrize(("gpu", "best"), [("b200", "TEP8xPP2"), ("h200", "TEP8xPP2"), ("gb200", "TEP16")])
def test_the_best_plan_keeps_its_all_reduces_within_nvlink(gpu, best):
    recipe = read_recipe({"cluster": {"gpu": gpu}, "tensor_parallel_size": 16, "max_seq_len": 131072})
    assert make_plan(read_input(recipe)[0]).best == best


def test_heads_divide_over_a_replica_and_not_over_its_stage():
    wide = ["tensor_parallel_size=64", "decode_context_parallel_size=1"]
    assert check(DP4, wide).ok
    assert "a replica's 7 ranks" in check(DP4, [*wide, "tensor_parallel_size=28"]).problems[0].message
    assert "drafter's 64 heads" in check(DP4, [*wide, "tensor_parallel_size=12", DSPARK]).problems[0].message
    offered = remedies(check("tep16_b200", wide))
    assert {"tensor_parallel_size": 8, "pipeline_parallel_size": 8} in offered
    assert {"enable_attention_dp": True, "attention_dp_size": 16} in offered


@pytest.mark.parametrize("gpu", ["h200", "gb200"])
def test_dep_that_does_not_fit_is_offered_dp_x_tp_before_anything_lossy(gpu):
    assert remedies(check("dep16_gb300", gpu=gpu))[:2] == [{"enable_attention_dp": False}, {"attention_dp_size": 4}]


def test_a_remedy_resets_the_keys_of_the_layout_that_it_leaves():
    assert remedies(check(DP4, gpu="h100", overrides=["tensor_parallel_size=32", "attention_dp_size=8"]))[0] == {
        "enable_attention_dp": False,
        "attention_dp_size": None,
    }
    deeper = remedies(check(PP2, ["pp_partition=[47,46]", "cluster.nodes=2"], gpu="h100"))
    assert {"pipeline_parallel_size": 3, "pp_partition": None, "cluster.nodes": None} in deeper


@pytest.mark.parametrize(("partition", "lacks"), [("[3,5]", "KV pages"), ("[3,1,4]", "KDA state slots")])
def test_a_stage_may_lack_a_kind_of_layer(partition, lacks):
    stages = partition.count(",") + 1
    report = check(PP2, ["max_layers=8", f"pipeline_parallel_size={stages}", f"pp_partition={partition}"])
    assert (report.ok, report.warnings) == (True, ())
    assert [lacks in items(stage.memory) for stage in report.stages].count(False) == 1


@pytest.mark.parametrize(("partition", "fullest"), [("[60,33]", 0), ("[33,60]", 1)])
def test_the_report_gives_the_fullest_stage_and_the_cache_that_all_have_room_for(partition, fullest):
    report, budget = check(PP2, [f"pp_partition={partition}"]), inputs_of(PP2, f"pp_partition={partition}").budget
    assert (report.layout, report.ranks, report.nodes, report.fullest_stage) == ("TEP8xPP2", 16, 2, fullest)
    assert report.memory == report.stages[fullest].memory
    assert report.stages[1 - fullest].memory.steady_bytes < report.memory.steady_bytes <= report.memory.capacity_bytes
    assert describe(report)[1].endswith(f"is stage {fullest}")
    assert budget.sizes == PoolSizes.common(stage.room for stage in budget.stages) != budget.stages[1 - fullest].room
    assert report.capacity.kv_tokens == budget.sizes.pages * 8 * 64


def test_the_stages_hold_each_weight_once():
    first, last = (items(stage.memory) for stage in check(PP2).stages)
    whole = items(check("tep8_b300").memory)
    for part in ("routed experts", "KDA weights", "MLA weights", "other weights", "vision tower"):
        assert first[part] + last.get(part, 0) == whole[part]


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_node_counts_the_ranks_of_each_stage_that_it_has(nodes):
    layout = ["pipeline_parallel_size=2", f"cluster={{gpu: cpu, host_memory: 64GiB, nodes: {nodes}}}"]
    report = check("mini", layout)
    stages = [2 * max(stage.memory.steady_bytes, stage.memory.load_peak_bytes) for stage in report.stages]
    assert stages[0] != stages[1]
    assert items(report.host_memory)["ranks"] == (sum(stages) if nodes == 1 else max(stages))


def test_by_default_no_node_splits_a_stage():
    report = check("tep16_b200", ["tensor_parallel_size=4", "pipeline_parallel_size=3"])
    assert (report.ok, report.nodes) == (True, 3)


@pytest.mark.parametrize(
    ("name", "overrides", "better"),
    [
        ("tep16_b200", [], "TEP8xPP2"),
        ("tep16_dcp16_dspark_b200", [], "TEP8xPP2"),
        ("tep32_h100", [], "TEP8xPP4"),
        ("tep8_b300", ["cluster.nodes=2"], "TEP8 on 1 node"),
        ("tep32_h100", ["cluster.gpu=h200", "enable_attention_dp=true", "attention_dp_size=2"], "DP4xTP8"),
    ],
)
def test_all_reduces_that_leave_an_nvlink_domain_are_pointed_out_with_a_layout_that_works(name, overrides, better):
    (warning,) = (each for each in check(name, overrides).warnings if each.code == "nvlink_domain")
    assert better in warning.message
    followed = check(name, [*overrides, *warning.message.split("--set")[1:]])
    assert (followed.ok, followed.warnings) == (True, ())


@pytest.mark.parametrize("name", [PP2, "tep8_pp2_h200", DP4, "tep16_gb200", "dep16_fp8_b200", "tep8_b300"])
def test_all_reduces_inside_a_domain_are_not(name):
    assert check(name).warnings == ()


def test_the_experts_take_a_whole_step_unless_only_pieces_fit():
    wide = ["tensor_parallel_size=64", "kv_cache_config={enable_block_reuse: false, free_gpu_memory_fraction: 1}"]
    in_pieces = [*wide, "moe_config.max_num_tokens=16384"]
    tight = [*wide, f"max_seq_len={check('dep16_gb300', in_pieces).capacity.kv_tokens - 2**15}"]
    found = [inputs_of("dep16_gb300", *each).settings.max_expert_tokens for each in (wide, in_pieces, tight)]
    assert found == [64 * 8192, 16384, 16384]
    refused = check("dep16_gb300", [*tight, f"moe_config.max_num_tokens={64 * 8192}"])
    assert any(changes.keys() == {"moe_config.max_num_tokens"} for changes in remedies(refused))


@pytest.mark.parametrize("overrides", [[], ["moe_config.max_num_tokens=16384"]])
def test_a_run_folders_recipe_gives_the_same_settings(overrides):
    inputs = inputs_of("dep16_gb300", *overrides)
    assert inputs_of(with_defaults(inputs.recipe)).settings == inputs.settings
