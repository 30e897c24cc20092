import os
from dataclasses import replace
from importlib import metadata
from unittest.mock import Mock

import pytest
import torch

from kimi_launch.kernels.registry import flashinfer_install
from kimi_launch.kernels.registry.support import KernelPolicy
from kimi_launch.workers.distributed.parallel_state import ParallelState
from kimi_launch.workers.spec.drafter_config import read_drafter_config
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.model_config import read_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.startup.fallbacks import Fallbacks
from kimi_launch.workers.startup.kernel_choice import KernelSelector
from tests.support.golden import K3_SHAPES

B200 = (10, 0)
WHOLE = {"flashinfer-python": "0.7.8", "flashinfer-cubin": "0.7.8", "flashinfer-jit-cache": "0.7.8+cu130"}


def tep16(mla_decode="auto", capability=B200, **changes):
    sizes = {"max_batch_size": 16, "max_num_tokens": 8192, "max_seq_len": 131072}
    settings = EngineSettings(
        model=read_config(K3_SHAPES), checkpoint=None, parallel_config=ParallelConfig(16, 16), dtype="bfloat16", **sizes
    )
    return replace(settings, kernels=KernelPolicy("auto", mla_decode, capability), self_check=False, **changes)


def rank_backends(settings):
    parallel_state = ParallelState(settings.parallel_config, 0, torch.device("meta"))
    selector = KernelSelector(settings, parallel_state, Fallbacks(settings, parallel_state), cache_dir=None)
    selector.select()
    return selector.backends


@pytest.fixture
def install(monkeypatch):
    monkeypatch.setenv("FLASHINFER_NO_DOWNLOAD", "")

    def install(versions, importer=lambda _: Mock()):
        def version(package):
            if package not in versions:
                raise metadata.PackageNotFoundError(package)
            return versions[package]

        monkeypatch.setattr(metadata, "version", version)
        monkeypatch.setattr(flashinfer_install, "import_module", importer)

    return install


@pytest.mark.parametrize(
    ("changes", "backend"),
    [
        ({}, "cute-dsl"),
        ({"fp8_cache": True}, "trtllm-gen"),
        ({"mla_decode": "trtllm-gen"}, "trtllm-gen"),
        ({"mla_decode": "triton"}, "triton"),
        ({"capability": (9, 0)}, "triton"),
        ({"capability": None}, "torch"),
    ],
)
def test_a_whole_install_gives_the_tables_choice(install, caplog, changes, backend):
    install(WHOLE)
    settings = tep16(**changes)
    assert rank_backends(settings) == settings.kernels.backends() | {"mla_decode": backend}
    assert not caplog.messages


@pytest.mark.parametrize(
    ("backend", "machine", "reason"),
    [
        ("cute-dsl", [{}], "FlashInfer is not installed"),
        ("cute-dsl", [{"flashinfer-python": "0.6.13"}], "is 0.6.13, but must be at least 0.7.6 and below 0.8"),
        ("cute-dsl", [{"flashinfer-python": "0.8.0rc1"}], "is 0.8.0rc1, but"),
        ("cute-dsl", [WHOLE, Mock(side_effect=OSError("no libcuda"))], "cannot be imported (OSError: no libcuda)"),
        ("cute-dsl", [WHOLE, lambda _: Mock(is_cute_dsl_arch_supported=lambda *_: False)], "compile for sm_100"),
        ("trtllm-gen", [WHOLE | {"flashinfer-cubin": "0.6.13"}], "lacks flashinfer-cubin of the same version"),
        ("trtllm-gen", [{"flashinfer-python": "0.7.8"}], "lacks flashinfer-cubin and flashinfer-jit-cache"),
    ],
)
def test_without_flashinfer_auto_warns_and_a_named_kernel_is_refused(install, caplog, backend, machine, reason):
    install(*machine)
    # Under DEP trtllm-gen takes no 96 heads, so each case has one of FlashInfer's kernels to try.
    only = {"fp8_cache": True} if backend == "trtllm-gen" else {"parallel_config": ParallelConfig(16, 16, dp_size=16)}
    assert rank_backends(tep16(**only))["mla_decode"] == "triton"
    with pytest.raises(LaunchError, match=r"--set kernels\.mla_decode=triton") as refusal:
        rank_backends(tep16(backend))
    (warning,) = caplog.messages
    for message in (warning, str(refusal.value)):
        assert reason in message
        assert "pip install 'kimi-launch[flashinfer]'" in message


def test_flashinfers_other_kernel_comes_before_ours(install):
    install(WHOLE, lambda _: Mock(is_cute_dsl_arch_supported=lambda *_: False))
    assert rank_backends(tep16())["mla_decode"] == "trtllm-gen"


def test_a_rank_names_triton_when_its_shapes_would_all_go_there(install, caplog):
    install(WHOLE)
    assert rank_backends(tep16("trtllm-gen", tokens_per_block=128))["mla_decode"] == "triton"
    assert caplog.messages == ["MLA decode runs on Triton: trtllm-gen takes pages of 32 or 64 tokens, not 128"]


@pytest.mark.parametrize("machine", [WHOLE, {}], ids=["with FlashInfer", "without"])
@pytest.mark.parametrize("fp8_cache", [False, True])
def test_k31_starts_with_96_heads_and_loses_nothing_without_flashinfer(install, caplog, machine, fp8_cache):
    install(machine)
    model, layout = read_config(K3_SHAPES.with_name("kimi-k3.1-shapes")), ParallelConfig(16, 16, dp_size=16)
    drafting = {"drafter": read_drafter_config(K3_SHAPES.with_name("kimi-k3.1-dspark-shapes")), "max_draft_len": 7}
    backends = rank_backends(tep16(model=model, parallel_config=layout, fp8_cache=fp8_cache, **drafting))
    assert backends["mla_decode"] == ("cute-dsl" if machine and not fp8_cache else "triton")
    assert not caplog.messages


def test_downloads_are_off_before_flashinfer_is_imported(install):
    seen = set()
    install(WHOLE, lambda _: seen.add(os.environ["FLASHINFER_NO_DOWNLOAD"]) or Mock())
    rank_backends(tep16())
    assert seen == {"1"}
