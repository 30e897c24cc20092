"""A CPU's rank takes Numba's kernels where it can, and torch's where it cannot."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

import kimi_launch
from kimi_launch.kernels.registry.support import KernelPolicy
from kimi_launch.workers.spec.errors import LaunchError
from tests.support.golden import text_cases
from tests.support.workers.engines import assert_golden, complete, greedy, loaded_rank, settings_for


def serving(**changes):
    rank, case = loaded_rank(replace(settings_for(), **changes)), text_cases("mini-k3")["len65"]
    assert_golden(*complete(rank.engine(), [greedy(0, case["prompt"])]), case)
    return rank.status()


def test_without_numba_all_is_torch_and_nothing_has_fallen_back():
    status = serving()
    assert (set(status.kernels.values()), status.kernel_fallbacks, status.graphs) == ({"torch"}, (), 0)
    assert kimi_launch.check("mini").attention.mla_decode == "torch"


def test_a_recipe_that_names_numba_needs_it():
    with pytest.raises(LaunchError, match=r"(?s)backend=numba cannot run: NUMBA_DISABLE_JIT.*kernels.backend=auto"):
        serving(kernels=KernelPolicy("numba"))


def test_a_gpu_cannot_have_it():
    report = kimi_launch.check("tep16_b200", ["kernels.backend=numba"])
    assert any("is for CPUs" in problem.message for problem in report.problems)


@pytest.mark.numba
def test_preflight_names_it_and_counts_its_memory():
    with_it, without = (kimi_launch.check("mini", [f"kernels.backend={backend}"]) for backend in ("auto", "torch"))
    assert with_it.attention.mla_decode == "numba"
    assert with_it.host_memory.needed_bytes > without.host_memory.needed_bytes


@pytest.mark.numba
def test_a_wrong_kernel_gives_way_to_torch_within_the_tapes(monkeypatch):
    from kimi_launch.kernels.kda.decode import numba_impl

    right = numba_impl.kda_decode
    monkeypatch.setattr(numba_impl, "kda_decode", lambda *arguments: right(*arguments) * 1.1)
    status = serving(self_check=True, kernels=KernelPolicy(torch_operators=("dense_linear",)))
    assert [(each.operator, each.failed) for each in status.kernel_fallbacks] == [("kda_decode", "numba")]
    assert [status.kernels[name] for name in ("kda_decode", "dense_linear", "experts")] == ["torch", "torch", "numba"]
    assert status.graphs


@pytest.mark.numba
def test_an_install_that_cannot_compile_gives_way_to_torch(monkeypatch):
    from kimi_launch.kernels.common.jit import launch

    def broken():
        raise ImportError("Numba needs an older NumPy")

    monkeypatch.setattr(launch, "try_compiler", broken)
    status = serving()
    assert set(status.kernels.values()) == {"torch"}
    assert {"older NumPy" in each.reason for each in status.kernel_fallbacks} == {True}


@pytest.mark.numba
def test_a_start_with_compiled_code_imports_no_compiler():
    serving()
    code = (
        "import sys\n"
        "from tests.workers.startup.test_numba_at_start import serving\n"
        "assert serving().kernels['experts'] == 'numba'\n"
        "assert not {'numba', 'torch._dynamo'} & set(sys.modules)"
    )
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], env=env, check=True, timeout=300)


@pytest.mark.numba
def test_a_tape_gives_torch_s_verification_each_step_s_own_runs():
    plain = settings_for(max_layers=2)
    graphs = {"cuda_graph_batch_sizes": (4,), "cuda_graph_enable_padding": True, "draft_backoff": False}
    drafting = replace(plain, max_draft_len=3, kernels=KernelPolicy(torch_operators=("kda_verify",)), **graphs)
    requests = [greedy(index, list(range(index, 500)), 24) for index in range(3)]
    expected, drafted = (complete(loaded_rank(each).engine(), requests) for each in (plain, drafting))
    assert [each.token_ids for each in drafted] == [each.token_ids for each in expected]
