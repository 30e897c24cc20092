import json
import shutil

import pytest

from kimi_launch import check
from kimi_launch.orchestrator.preflight.terminal import describe
from kimi_launch.orchestrator.recipe.reading import shipped_recipes
from tests.support.configs import golden_config
from tests.support.golden import K3_SHAPES, MODELS

GIB = 2**30
FP8 = "kv_cache_config.dtype=fp8"
DSPARK = "speculative_config={decoding_type: DSpark, max_draft_len: 7, speculative_model: /absent/drafter}"
# In TensorRT-LLM's manner: no model, no GPU, and keys of its own.
THEIRS = {
    "tensor_parallel_size": 16,
    "moe_expert_parallel_size": 16,
    "enable_attention_dp": True,
    "max_batch_size": 32,
    "max_seq_len": 8192,
    "stream_interval": 10,
    "print_iter_log": True,
    "pipeline_parallel_size": 1,
    "cuda_graph_config": {"enable_padding": True, "max_batch_size": 0, "batch_sizes": [1, 8]},
    "kv_cache_config": {"free_gpu_memory_fraction": 0.25, "mamba_state_cache_interval": 256},
}


def codes(findings):
    return [finding.code for finding in findings]


def remedies(problem):
    return [remedy.set for remedy in problem.remedies]


def item(report, name):
    return next(item for item in report.memory.items if item.name == name)


@pytest.mark.parametrize("name", shipped_recipes())
def test_every_shipped_recipe_passes(name):
    report = check(name)
    assert (report.ok, report.fix, report.problems) == (True, None, ())
    assert report.memory.load_peak_bytes <= report.memory.steady_bytes <= report.memory.capacity_bytes
    assert report.capacity.sequences_at_max_len >= 1


@pytest.mark.parametrize(
    ("name", "fitting"),
    [("tep16_b200", {"b200", "gb200", "gb300"}), ("dep16_gb300", {"gb300"}), ("tep8_gb300", {"gb300"})],
)
def test_published_outcomes(name, fitting):
    for gpu in ("b200", "gb200", "gb300"):
        assert codes(check(name, gpu=gpu).problems) == ([] if gpu in fitting else ["memory"])


def test_a_refusal_gives_the_shortfall_and_the_smallest_layout_that_fits():
    report = check("tep8_gb300", gpu="gb200")
    shortfall = (report.memory.steady_bytes - report.memory.capacity_bytes) / GIB
    assert f"{shortfall:.1f} GiB short" in report.problems[0].message
    assert report.fix == report.problems[0].remedies[0].set == {"tensor_parallel_size": 16}
    by_width = {"tensor_parallel_size": 12, "moe_expert_parallel_size": 4}
    assert remedies(report.problems[0])[1:3] == [{"pipeline_parallel_size": 2}, by_width]


def test_fp8_weights_are_the_last_way_out_for_dep16_on_b200():
    refused, shipped = check("dep16_fp8_b200", ["fp8_weights=false"]), check("dep16_fp8_b200")
    (problem,) = refused.problems
    *lossless, lossy = problem.remedies
    assert (lossy.set, lossy.lossy) == ({"fp8_weights": True}, True)
    assert not any(remedy.lossy for remedy in lossless)
    assert refused.fix == {"enable_attention_dp": False}
    assert any("fp8_weights=true" in line and "lossy" in line for line in describe(refused))
    assert refused.memory.load_peak_bytes - shipped.memory.load_peak_bytes == pytest.approx(53.4e9, rel=0.01)
    assert shipped.warnings == ()


@pytest.mark.parametrize("name", ["tep16_b200", "dep16_gb300", "mini"])
def test_fp8_activations_are_off_by_default_and_marked_as_lossy(name):
    plain, rounded = check(name), check(name, ["fp8_activations=true"])
    assert (plain.lossy, [line for line in describe(plain) if "lossy" in line]) == ((), [])
    assert (rounded.ok, json.loads(rounded.to_json())["lossy"]) == (True, ["fp8_activations"])
    assert "lossy   fp8_activations" in describe(rounded)


def test_every_lossy_key_is_listed():
    report = check("tep16_b200", [FP8, "fp8_weights=true", "fp8_activations=true"])
    assert report.lossy == ("fp8_weights", "fp8_activations", "kv_cache_config.dtype")


def test_fp8_activations_are_refused_where_they_could_gain_nothing(tmp_path):
    config = json.loads((K3_SHAPES / "config.json").read_text())
    for section in (config, config["text_config"]):
        section.pop("quantization_config", None)
    (tmp_path / "config.json").write_text(json.dumps(config))
    plain_experts = check("tep16_b200", ["fp8_activations=true", "load_format=dummy", "max_layers=4"], model=tmp_path)
    hopper = check("tep16_h200", ["fp8_activations=true"])
    for report, cause in ((plain_experts, "is for MXFP4 experts"), (hopper, "on h200 it would only cost accuracy")):
        (problem,) = report.problems
        assert (problem.code, report.fix) == ("unsupported", {"fp8_activations": False})
        assert cause in problem.message


def test_a_fix_is_lossy_only_where_nothing_else_works():
    on_cpus = {"model": "moonshotai/Kimi-K3", "max_layers": 1, "max_batch_size": 1, "max_seq_len": 256}
    on_cpus |= {"max_num_tokens": 256, "cluster": {"gpu": "cpu", "host_memory": "1TiB"}}
    plain, rounded = (check(on_cpus | {"fp8_weights": on}).memory.load_peak_bytes for on in (False, True))
    report = check(on_cpus, [f"cluster.host_memory={(plain + rounded) // 2 + GIB}"])
    assert report.fix == {"fp8_weights": True}


def test_a_node_has_room_for_the_loaders_ring():
    real, dummy = (check("tep16_b200", [f"load_format={each}"]).host_memory for each in ("auto", "dummy"))
    assert [each.bytes for each in real.items if each.name == "load staging"] == [GIB // 2]
    assert real.needed_bytes == sum(each.bytes for each in real.items)
    assert "load staging" not in [each.name for each in dummy.items]


def test_fp8_weights_leave_the_drafter_and_the_tower_alone():
    plain, rounded = (check("dep16_gb300", [DSPARK, f"fp8_weights={on}"]) for on in ("false", "true"))
    assert all(item(plain, name) == item(rounded, name) for name in ("drafter", "vision tower", "routed experts"))


def test_a_long_context_can_be_kept_by_sharing_out_its_pages():
    (problem,) = check("tep32_h100", ["max_seq_len=null"]).problems
    assert any(remedy.keys() == {"decode_context_parallel_size"} for remedy in remedies(problem))


def test_two_problems_at_once():
    report = check("dep16_gb300", [FP8], gpu="b200")
    assert codes(report.problems) == ["memory", "mla_heads"]
    assert remedies(report.problems[1]) == [
        {"enable_attention_dp": False},
        {"attention_dp_size": 4},
        {"kv_cache_config.dtype": "bfloat16"},
        {"kernels.mla_decode": "triton"},
        {"kernels.mla_decode": "cake"},
    ]
    assert report.fix == {"enable_attention_dp": False}


def test_cake_is_no_remedy_for_pages_that_it_does_not_take():
    (problem,) = check("dep16_gb300", [FP8, "kv_cache_config.tokens_per_block=32"]).problems
    assert {"kernels.mla_decode": "triton"} in remedies(problem)
    assert {"kernels.mla_decode": "cake"} not in remedies(problem)


@pytest.mark.parametrize(
    ("name", "overrides", "heads", "kernel"),
    [
        ("tep16_b200", [], 6, "cute-dsl"),
        ("tep16_b200", [FP8], 6, "trtllm-gen"),
        ("tep16_b200", [FP8, "decode_context_parallel_size=8"], 48, "trtllm-gen"),
        ("tep16_b200", [FP8, "decode_context_parallel_size=16"], 96, None),
        ("tep16_b200", [FP8, "kernels.mla_decode=cute-dsl"], 6, None),
        ("tep8_gb300", ["decode_context_parallel_size=8"], 96, "cute-dsl"),
        ("dep16_gb300", [DSPARK], 96, "cute-dsl"),
        ("dep16_gb300", [FP8], 96, None),
        ("dep16_gb300", ["kernels.mla_decode=trtllm-gen"], 96, None),
        ("dep16_gb300", [FP8, "kernels.mla_decode=triton"], 96, "triton"),
        ("dep16_gb300", [FP8, "kernels.mla_decode=cake"], 96, "cake"),
        ("dep16_gb300", ["kernels.mla_decode=cake"], 96, None),
        ("tep16_h200", [FP8, "decode_context_parallel_size=16"], 96, "triton"),
    ],
)
def test_heads_against_kernel_and_cache(name, overrides, heads, kernel):
    report = check(name, overrides)
    assert (report.attention.heads, report.attention.mla_decode) == (heads, kernel)
    assert codes(report.problems) == ([] if kernel else ["mla_heads"])


def test_a_smaller_dcp_is_a_remedy():
    (problem,) = check("tep16_b200", [FP8, "decode_context_parallel_size=16"]).problems
    assert problem.remedies[0].set == {"decode_context_parallel_size": 8}


def test_fp8_and_dcp_multiply_the_capacity():
    plain, fp8, dcp = (
        check("tep16_b200", [*o, "kv_cache_config.enable_block_reuse=false"]).capacity.kv_tokens
        for o in ([], [FP8], ["decode_context_parallel_size=4"])
    )
    assert (fp8 / plain, dcp / plain) == pytest.approx((2, 4), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "overrides", "code", "fix"),
    [
        ("dep16_gb300", ["max_batch_size=256"], "memory", {"max_batch_size": 128}),  # 0.42 GiB of state each
        ("tep32_h100", ["max_seq_len=null"], "memory", {"max_seq_len": 524288}),
        ("tep16_b200", ["kv_cache_config.max_tokens=999"], "memory", {"kv_cache_config.max_tokens": 131072}),
        (
            "tep16_b200",
            ["kv_cache_config.free_gpu_memory_fraction=0.01"],
            "memory",
            {"kv_cache_config.free_gpu_memory_fraction": 0.9},
        ),
        ("tep16_b200", ["cluster.host_memory=64GiB"], "host_memory", {"cluster.nodes": 4}),
        ("tep16_b200", ["decode_context_parallel_size=12"], "divisibility", {"decode_context_parallel_size": 8}),
        ("tep16_b200", ["cluster.nodes=1"], "topology", {"cluster.nodes": None}),
        ("tep16_b200", ["cluster.nodes=3"], "topology", {"cluster.nodes": None}),
        ("tep16_b200", ["tensor_parallel_size=24"], "divisibility", {"moe_expert_parallel_size": 8}),
        ("tep16_b200", ["tensor_parallel_size=14"], "divisibility", {"tensor_parallel_size": 16}),
        ("tep16_b200", ["moe_expert_parallel_size=32"], "divisibility", {"moe_expert_parallel_size": 16}),
        ("dep16_gb300", ["decode_context_parallel_size=2"], "divisibility", {"decode_context_parallel_size": 1}),
        ("tep16_h200", ["kernels.mla_decode=cute-dsl"], "unsupported", {"kernels.mla_decode": "auto"}),
        (
            "tep16_b200",
            ["cluster.host_memory=1TiB", "kv_cache_config.host_cache_size=128GiB"],
            "host_memory",
            {"kv_cache_config.host_cache_size": "119GiB"},
        ),
    ],
)
def test_one_problem_and_its_fix(name, overrides, code, fix):
    report = check(name, overrides)
    assert (codes(report.problems), report.fix) == ([code], fix)


def test_the_host_cache_is_counted_once_for_each_rank():
    without, with_cache = (check("tep16_b200", [f"kv_cache_config.host_cache_size={n}GiB"]) for n in (0, 1))
    assert with_cache.host_memory.needed_bytes - without.host_memory.needed_bytes == 8 * GIB
    assert "host_cache_size, for each rank" in with_cache.to_json()


def test_checkpoint_slots_are_dropped_before_a_recipe_is_refused():
    roomy = check("dep16_gb300")
    assert item(roomy, "KDA checkpoint slots").bytes == roomy.capacity.checkpoint_slots * 449_372_160
    assert (roomy.capacity.checkpoint_slots, roomy.warnings) == (64, ())
    tight = check("dep16_gb300", ["kv_cache_config.free_gpu_memory_fraction=0.22"])
    assert (tight.ok, tight.capacity.checkpoint_slots, codes(tight.warnings)) == (True, 0, ["checkpoint_slots"])


@pytest.mark.parametrize("cache", ["{host_cache_size: 1MiB}", "{host_cache_size: 1GiB, enable_block_reuse: false}"])
def test_a_host_cache_that_could_do_nothing(cache):
    assert codes(check("tep16_gb200", [f"kv_cache_config={cache}"]).warnings) == ["host_cache"]


def test_a_count_that_idles_gpus_is_pointed_out():
    (warning,) = (w for w in check("dep16_gb300", ["tensor_parallel_size=14"]).warnings if w.code == "idle_gpus")
    assert "7 nodes" in warning.message


@pytest.mark.parametrize("name", ["tep16_b200", "dep16_gb300"])
def test_sixteen_cpu_ranks_of_a_miniature_fit_a_small_machine(name):
    report = check(
        name,
        ["dtype=float32", "cluster.host_memory=16GiB", "kv_cache_config.host_cache_size=8MiB"],
        gpu="cpu",
        model="mini-k3",
    )
    assert report.ok
    assert report.memory.steady_bytes <= report.memory.capacity_bytes
    assert codes(report.warnings) == ["full_steps"]


def test_k3_does_not_fit_cpu_ranks():
    report = check("tep16_b200", ["cluster.host_memory=64GiB"], gpu="cpu")
    assert (codes(report.problems), report.fix) == (["memory"], None)


def test_unchunked_prefill_warns_of_prompts_that_cannot_run():
    assert codes(check("tep16_gb200", ["enable_chunked_prefill=false"]).warnings) == ["long_prompts"]


@pytest.mark.parametrize(("name", "size"), [("dep16_gb300", 4_775_815_682), ("tep16_b200", 1_079_585_282)])
def test_an_absent_drafter_counts_as_the_published_one(name, size):
    report = check(name, [DSPARK])
    assert report.ok
    assert "drafter_absent" in codes(report.warnings)
    assert item(report, "drafter").bytes == report.memory.weights_bytes - check(name).memory.weights_bytes == size


def test_a_drafter_that_is_here_is_read(tmp_path):
    config = json.loads((K3_SHAPES.parent / "kimi-k3-dspark-shapes" / "config.json").read_text())

    def checked(**changes):
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        return check("tep16_b200", [DSPARK, f"speculative_config.speculative_model={tmp_path}"])

    assert item(checked(num_hidden_layers=1), "drafter").bytes < item(checked(), "drafter").bytes
    assert "architectures" in checked(architectures=["Eagle3"]).problems[0].message
    assert "target_hidden_size" in checked(target_hidden_size=4096).problems[0].message
    assert "drafter's 24 heads" in checked(num_attention_heads=24, num_key_value_heads=24).problems[0].message


def test_a_tensorrt_llm_recipe():
    report = check(THEIRS, gpu="gb300")
    assert report.ok
    assert codes(report.warnings) == ["checkpoint_slots", "ignored"]
    warning = report.warnings[1]
    assert all(key in warning.message for key in ("stream_interval", "print_iter_log"))
    assert check(THEIRS, gpu="b200").fix == {"enable_attention_dp": False}
    assert check(THEIRS | {"gpus_per_node": 8}, gpu="gb300").nodes == 2
    by_width = THEIRS | {"moe_expert_parallel_size": -1, "moe_tensor_parallel_size": 3}
    assert "moe_tensor_parallel_size=3" in check(by_width, gpu="gb300").problems[0].message


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"max_beam_width": 2}, "max_beam_width asks for beam search"),
        ({"cache_transceiver_config": {"backend": "UCX"}}, "in place of our disaggregation section"),
        ({"speculative_config": {"decoding_type": "MTP", "num_nextn_predict_layers": 3}}, "MTP is not supported"),
    ],
)
def test_what_we_lack_is_refused_by_name(keys, named):
    (problem,) = check(THEIRS | keys, gpu="gb300").problems
    assert (problem.code, remedies(problem)) == ("unsupported", [dict.fromkeys(keys)])
    assert named in problem.message


def test_another_model_is_read_from_its_config_and_headers(tmp_path):
    folder = shutil.copytree(MODELS["mini-linear"], tmp_path / "model")
    assert check("mini", model=folder).ok
    (folder / "config.json").write_text(json.dumps(golden_config("mini-linear", intermediate_size=96)))
    report = check("mini", model=folder)
    assert (codes(report.problems), report.fix) == (["checkpoint"], None)
    assert "gate_proj.weight" in report.problems[0].message
    (folder / "model.safetensors.index.json").unlink()
    assert codes(check("mini", model=folder).warnings) == ["weights_unchecked"]
    (folder / "config.json").write_text(json.dumps(golden_config("mini-linear", num_expert_group=2)))
    assert codes(check("mini", model=folder).problems) == ["unsupported"]
    assert codes(check("mini", model=tmp_path / "absent").problems) == ["model"]
