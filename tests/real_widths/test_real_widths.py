"""The real-width run: its checkpoint's shapes, and its questions and verdicts on a miniature."""

from dataclasses import replace

import pytest

from kimi_launch.kernels.registry.operators import OPERATORS
from kimi_launch.workers.spec.model_config import parse_config, read_config
from tests.orchestrator.server import harness
from tests.real_widths import serving
from tests.real_widths.checkpoint import holds_checkpoint, real_width_config, two_layers, write_checkpoint
from tests.real_widths.verdict import FAULTS, judge_answers, reject_faults
from tests.support.golden import K3_SHAPES
from tests.support.workers.engines import loaded_rank, settings_for


def test_only_the_depth_the_experts_the_vocabulary_and_the_tower_differ_from_k3():
    ours, k3 = parse_config(real_width_config(32)), read_config(K3_SHAPES)
    assert (ours.layer_types, ours.first_k_dense_replace, ours.moe.mxfp4) == (("kda", "mla"), 1, True)
    fewer_experts = replace(k3.moe, num_experts=32)
    assert ours == replace(
        k3, layer_types=ours.layer_types, moe=fewer_experts, vocab_size=ours.vocab_size, vision=ours.vision
    )


@pytest.mark.parametrize(
    "change",
    [{"kernels": dict.fromkeys(OPERATORS, "triton") | {"experts": "torch"}}, {"kernel_fallbacks": [{}]}],
    ids=["torch", "a fallback"],
)
def test_a_deployment_off_the_tuned_path_is_refused(change):
    status = {"layout": "TEP2", "kernels": dict.fromkeys(OPERATORS, "triton"), "kernel_fallbacks": []}
    serving.require_triton(status)
    with pytest.raises(AssertionError, match="kernels"):
        serving.require_triton(status | change)


@pytest.mark.parametrize(
    ("names", "gpu"),
    [([], "cpu"), (["NVIDIA H200"], "cpu"), (["NVIDIA H100 80GB HBM3"] * 2, "h100"), (["NVIDIA GB200"] * 4, "gb200")],
)
def test_gpus_are_used_where_there_are_two(monkeypatch, names, gpu):
    monkeypatch.setattr(serving, "visible_gpus", lambda: names)
    assert serving.usable_gpu() == gpu


@pytest.mark.slow
def test_a_miniature_in_bf16_agrees_with_the_judge_and_not_with_a_faulty_one(tmp_path):
    config = two_layers(num_experts=4, num_experts_per_token=2)
    write_checkpoint(config, tmp_path)
    assert holds_checkpoint(tmp_path, config)
    assert not holds_checkpoint(tmp_path, real_width_config(32))
    requests = serving.greedy_requests([12], new_tokens=3)
    engine = loaded_rank(settings_for(tmp_path, dtype="bfloat16", backend="torch")).engine()

    async def generate(request):
        engine.scheduler.add_request(request)
        while engine.scheduler.has_requests:
            for output in engine.step():
                yield output

    with harness.serving(harness.served_model(tmp_path)) as api:  # one rank in this process stands in for Ray's two
        api.backend.generate = generate
        outputs = serving.ask(api, tmp_path, requests)
    answers = list(zip(requests, outputs, strict=True))
    assert "decoded positions agree" in judge_answers(tmp_path, answers, "bfloat16")
    assert len(list(reject_faults(tmp_path, answers[0], "bfloat16"))) == len(FAULTS)
    with pytest.raises(AssertionError, match="should be"):
        judge_answers(tmp_path, answers, "float32")
