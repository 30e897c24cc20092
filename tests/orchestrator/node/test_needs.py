import os
import shutil
import sys
import sysconfig
from dataclasses import replace

import pytest

from kimi_launch import LaunchError
from kimi_launch.orchestrator.config.resolve import node_requirements_of
from kimi_launch.orchestrator.node.needs import toolchain
from kimi_launch.orchestrator.node.needs.survey import node_warnings, require_needs, survey_node
from kimi_launch.orchestrator.recipe import read_recipe
from kimi_launch.workers.spec import stack
from tests.support.deployments.packages import require_gcc, write_libcuda, write_metadata

ALL = ["torch", "driver", "Triton", "C compiler", "Python headers", "libcuda", "cache folder"]


@pytest.fixture
def survey(tmp_path, monkeypatch):
    """Surveys a node that has this machine's compiler and headers, and the given packages and driver."""
    require_gcc()
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.delitem(sys.modules, "torch")

    def survey(*overrides, torch="2.14.0", cuda="13.0", triton="3.8.0", pin="==3.8.0", nccl="2.30.4", offered=13000):
        site = tmp_path / f"site-{len(list(tmp_path.iterdir()))}"
        write_metadata(site, "torch", torch, "filelock", f'triton{pin}; platform_system == "Linux"')
        write_metadata(site, "triton", triton)
        write_metadata(site, "nvidia-nccl-cu13", nccl)
        (site / "torch").mkdir()
        (site / "torch" / "__init__.py").write_text("raise AssertionError('torch was imported')")
        (site / "torch" / "version.py").write_text(f"debug = False\ncuda: Optional[str] = {cuda!r}\nhip = '6.0'\n")
        monkeypatch.syspath_prepend(site)
        monkeypatch.setenv("LD_LIBRARY_PATH", str(write_libcuda(site, offered)))
        if path := survey.path:
            monkeypatch.setenv("PATH", str(path))
        recipe = read_recipe("tep16_b200", [f"kernels.cache_dir={tmp_path / 'cache'}", *overrides])
        return survey_node("first", node_requirements_of(recipe), tmp_path)

    survey.path = None
    return survey


def unmet(survey):
    return {need.name: f"{need.found} | {need.remedy}" for need in survey.needs if not need.met}


def test_a_whole_node_passes(survey):
    found = survey()
    assert ([need.name for need in found.needs], unmet(found), found.warnings) == (ALL, {}, ())
    require_needs([found, replace(found, node="second")])


@pytest.mark.parametrize(
    ("overrides", "names"),
    [
        (["cluster.gpu=cpu", "kernels.backend=triton"], ["torch"]),
        (["kernels.backend=torch"], ["torch", "driver"]),
        (["kernels={backend: torch, mla_decode: cute-dsl}"], ALL),
    ],
)
def test_only_what_the_recipe_needs_is_checked(survey, tmp_path, overrides, names):
    assert [need.name for need in survey(*overrides, f"kernels.cache_dir={tmp_path}").needs] == names


@pytest.mark.parametrize(
    ("node", "name", "words"),
    [
        ({"cuda": None}, "torch", ["not built for CUDA", "pip uninstall torch"]),
        ({"torch": "2.9.1+cu130"}, "torch", ["2.9.1+cu130 is older than 2.11"]),
        ({"triton": "3.5.1"}, "Triton", ["3.5.1 is older than 3.6"]),
        ({"offered": 12080}, "driver", ["up to 12.8", "built for CUDA 13.0", "driver 580 or later"]),
        ({"offered": 11080, "cuda": "12.8"}, "driver", ["driver 525 or later"]),
    ],
)
def test_software_that_is_too_old_or_of_the_wrong_kind(survey, node, name, words):
    faults = unmet(survey(**node))
    assert list(faults) == [name]
    assert all(word in faults[name] for word in words)


def test_a_driver_serves_any_cuda_of_its_major_version_and_the_oldest_releases_pass(survey):
    assert not unmet(survey(torch="2.11.0a0+git1234", cuda="12.9", triton="3.6.0", pin="==3.6.0", offered=12020))


@pytest.mark.parametrize(
    ("loaded", "words"),
    [(None, "no NVIDIA driver is loaded | install NVIDIA driver 580"), ("580.82.07", "580.82.07 is loaded, but no")],
)
def test_a_missing_driver_is_told_from_its_missing_library(survey, monkeypatch, loaded, words):
    monkeypatch.setattr(stack, "driver_version", lambda: loaded)
    assert words in unmet(survey("kernels.backend=torch", offered=0))["driver"]


def test_every_fault_is_reported_with_its_own_remedy(survey, tmp_path, monkeypatch):
    survey.path = tmp_path / "no-compiler"
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    broken = survey(cuda=None)
    with pytest.raises(LaunchError) as refusal:
        require_needs([broken, replace(broken, node="second"), replace(broken, node="third", needs=())])
    lines = str(refusal.value).splitlines()[1:]
    assert [line.partition(":")[0].strip() for line in lines[::2]] == [
        f"{name}, on first, second" for name in ("torch", "C compiler", "Python headers")
    ]
    remedies = "pip uninstall", "apt install gcc", f"python3.{sys.version_info.minor}-dev"
    assert all(remedy in line for remedy, line in zip(remedies, lines[1::2], strict=True))


@pytest.mark.parametrize(
    ("compiler", "fault"),
    [("gcc -O2", "No such file"), ("false", "exits with status 1"), ("true", "writes no file")],
)
def test_cc_is_taken_as_triton_takes_it_and_must_work(tmp_path, monkeypatch, compiler, fault):
    monkeypatch.setenv("CC", compiler)
    need = next(toolchain.toolchain_needs(tmp_path, with_libcuda=False))
    assert (need.met, fault in need.found, "set CC" in need.remedy) == (False, True, True)


def test_the_remedies_for_headers_and_libcuda_work(tmp_path, monkeypatch):
    def faults():
        return {need.name for need in toolchain.toolchain_needs(tmp_path, with_libcuda=True) if not need.met}

    libraries = write_libcuda(tmp_path / "lib", 13000)
    (libraries / "libcuda.so.1").rename(libraries / "libabsent.so.1")  # a name that no machine has
    monkeypatch.setattr(toolchain, "_LIBCUDA", "libabsent.so.1")
    headers = sysconfig.get_path("include")
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    monkeypatch.setenv("CC", shutil.which("gcc"))
    assert faults() == {"Python headers", "libcuda"}
    monkeypatch.setenv("CPATH", headers)
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", os.devnull)
    assert faults() == {"libcuda"}
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(libraries))
    assert not faults()


@pytest.mark.parametrize(
    ("overrides", "node", "words"),
    [
        ([], {"nccl": "2.28.9"}, "pip install 'nvidia-nccl-cu13>=2.30.4'"),
        (["cuda_graph_config=null"], {"nccl": "2.28.9"}, None),
        (["cluster.nodes=1"], {"nccl": "2.28.9"}, None),
        ([], {"triton": "3.9.0"}, "Triton is 3.9.0, but this torch was built with 3.8.0"),
        ([], {"triton": "3.8.1+git12", "pin": "~=3.8.0"}, None),
    ],
)
def test_known_bad_pairs_get_a_warning(survey, overrides, node, words):
    assert [words in warning for warning in survey(*overrides, **node).warnings] == ([True] if words else [])


def test_stacks_must_be_the_same_and_drivers_should_be(survey):
    usual = replace(survey("kernels.backend=torch"), driver="580.82")
    odd = replace(survey("kernels.backend=torch", torch="2.13.0", nccl="2.29.7"), node="second", driver="590.10")
    nodes = [usual, odd, replace(usual, node="third")]
    assert list(node_warnings(nodes)) == ["the nodes' drivers differ: 580.82 on first, third; 590.10 on second"]
    with pytest.raises(LaunchError) as refusal:
        require_needs(nodes)
    assert [line.strip() for line in str(refusal.value).splitlines()[2:-1]] == [
        "torch is 2.14.0 on first, third; 2.13.0 on second",
        "nccl is 2.30.4 on first, third; 2.29.7 on second",
    ]
