"""A rank on a pretended B200, whose experts go through FlashInfer's Python code, from the self-check to an answer."""

from collections import Counter

import pytest
import torch

from kimi_launch.kernels.moe.fused_moe import trtllm_gen_impl, trtllm_gen_layout
from kimi_launch.kernels.registry.support import KernelPolicy
from kimi_launch.workers.model.loader.random_weights import write_random_checkpoint
from kimi_launch.workers.startup import kernel_choice
from kimi_launch.workers.startup.measuring import times
from kimi_launch.workers.worker import Worker
from tests.support.configs import odd_k3
from tests.support.gpu.flashinfer import pretended_flashinfer
from tests.support.gpu.flashinfer_moe import experts_kernels
from tests.support.workers.engines import complete, greedy, settings_for
from tests.support.workers.planted_kernels import honestly, planted

SMALL = {"tokens_per_block": 4, "max_seq_len": 16, "max_batch_size": 1, "max_num_tokens": 8, "kv_cache_max_tokens": 16}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    experts = {"routed_expert_hidden_size": 512, "moe_intermediate_size": 128, "num_experts": 3}
    config = odd_k3("m", first_k_dense_replace=0, num_experts_per_token=2, **experts)
    write_random_checkpoint(config, folder := tmp_path_factory.mktemp("model"), calm=True)
    return folder


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    with pretended_flashinfer(tmp_path_factory.mktemp("flashinfer"), experts_kernels) as record:
        yield record


@pytest.fixture
def start(model, package, monkeypatch):
    """Returns a rank's status and its answer. Its other kernels are torch's, and trtllm-gen is taken to be faster."""

    def trtllm_gen(_, **arguments):
        return trtllm_gen_impl.experts(**arguments)

    def start(policy):
        settings = settings_for(model, **SMALL, kernels=policy, dtype="bfloat16", fp8_activations=True)
        with planted(experts={"trtllm-gen": trtllm_gen, "triton": honestly}):
            rank = Worker(settings, 0, torch.device("cpu"))
            rank.load()
        rank.allocate()
        package.launches.clear()
        return rank.status(), complete(rank.engine(), [greedy(0, list(range(8)), 6)])[0].token_ids

    monkeypatch.setattr(trtllm_gen_impl, "_tuned_tokens", Counter())
    monkeypatch.setattr(kernel_choice, "missing_for", lambda kernel, _: None if kernel.own_layout else "absent")
    monkeypatch.setattr(times._Timer, "_seconds", lambda _, __, backend, ___: 1 if backend == "trtllm-gen" else 2)
    return start


B200, IN_TORCH = KernelPolicy(mla_decode="torch", capability=(10, 0)), KernelPolicy()


def test_the_loaded_weights_take_the_winners_layout_and_the_answer_stays(start, package):
    _, expected = start(IN_TORCH)
    status, answer = start(B200)
    assert (status.kernels["experts"], status.kernel_fallbacks, answer) == ("trtllm-gen", (), expected)
    assert set(package.launches) == {"trtllm-gen"}


def caps(gate, up):
    return trtllm_gen_impl, "_caps", lambda _, held, __: [cap and torch.full((held,), cap) for cap in (gate, up)]


FAULTS = {
    "SiTU's scales left at 1": caps(None, None),
    "its caps swapped": caps(25.0, 4.0),
    "no cap on the gate": caps(1e4, 25.0),
    "no cap on the linear branch": caps(4.0, 1e4),
    "the scales left in rows": (trtllm_gen_layout, "_in_tiles", torch.flatten),
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_caught_and_triton_serves_on_the_plain_layout(start, package, monkeypatch, fault):
    _, expected = start(IN_TORCH)
    monkeypatch.setattr(*fault)
    status, answer = start(B200)
    (fallback,) = status.kernel_fallbacks
    assert (fallback.operator, fallback.failed, fallback.replacement) == ("experts", "trtllm-gen", "triton")
    assert "differs from torch's" in fallback.reason
    assert (answer, package.launches) == (expected, [])
