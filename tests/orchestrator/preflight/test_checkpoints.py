"""Preflight and the cost model on the published checkpoints of other formats, with no download."""

from functools import partial

import pytest

from kimi_launch import check
from kimi_launch.orchestrator.preflight.terminal import describe
from kimi_launch.workers.model.weights import Weights
from tests.orchestrator.preflight.test_prediction import case_of
from tests.orchestrator.simulator.cost.test_counts import assert_counts_are_real, cost_model, in_triton
from tests.support.gpu.meta import META

NVIDIA_K3, NVIDIA_K31 = "nvidia/Kimi-K3-NVFP4", "nvidia/Kimi-K3.1-Pro-NVFP4"


@pytest.mark.parametrize("model", [NVIDIA_K3, NVIDIA_K31, "RedHatAI/Kimi-K3-NVFP4"])
def test_a_ranks_weights_are_as_predicted(model):
    case = case_of("tep16_gb200", f"model={model}")
    assert Weights.allocate(case.settings, 15, META).nbytes == case.budget.memory.weights_bytes


def test_what_bf16_rounds_is_named():
    def rounded(model):
        return [each.message for each in check("tep16_gb200", model=model).warnings if each.code == "rounded_weights"]

    assert rounded(NVIDIA_K3) == ["held in BF16, which rounds their block-FP8 values: self_attn.kv_b_proj"]
    assert rounded(NVIDIA_K31) == []


def test_fp8_activations_are_refused_for_nvfp4():
    (problem,) = check("tep16_gb200", ["fp8_activations=true"], model=NVIDIA_K3).problems
    assert "is for MXFP4 experts, and this model's are NVFP4" in problem.message


def test_sparse_attention_names_no_dense_kernel():
    lines = "\n".join(describe(check("tep16_gb200", model=NVIDIA_K31)))
    assert "6 heads, over the 2,048 positions that the indexer chooses" in lines


@pytest.mark.slow
def test_the_counts_of_block_fp8_and_nvfp4_are_those_of_a_real_step():
    model = cost_model("tep16_gb200", f"model={NVIDIA_K3}", change=partial(in_triton, layers=4))
    assert_counts_are_real(model, only="decode")
