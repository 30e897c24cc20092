import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement

from kimi_launch.kernels.registry.compiler_faults import FAULTS, Compiler
from tests.support.golden import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
CLIENT = """
import openai
fields = {"model": "kimi-k3", "prompt": [1, 2], "max_tokens": 3, "extra_body": {"ignore_eos": True}}
print(openai.OpenAI().completions.create(**fields).usage.total_tokens)
"""
BARE_BOX = """
import importlib, pkgutil, sys
for name in ["fastapi", "huggingface_hub", "msgspec", "psutil", "pydantic", "ray", "rich", "typer", "uvicorn", "zmq"]:
    sys.modules[name] = None
for package in map(importlib.import_module, ["kimi_launch.workers", "kimi_launch.kernels"]):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        print(importlib.import_module(module.name).__name__)
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.whole_ray
def test_the_demo_runs_from_a_wheel_built_from_the_sdist(tmp_path):
    litter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "runs")
    source, site = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=litter), tmp_path / "site"
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.partition("/")[0] for name in names if ".dist-info" not in name} == {"kimi_launch"}
    scripts = {f"kimi_launch/slurm/{name}.sbatch" for name in ("serve", "gsm8k", "sweep")}
    assert {"kimi_launch/py.typed", "kimi_launch/recipes/recipe.schema.json", *scripts} <= set(names)
    assert "kimi_launch/docs/agents.md" in names  # a launch prints its path
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)

    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    path = f"{site / 'bin'}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site), "PATH": path, "SLURM_JOB_ID": "7"}}
    assert run(sys.executable, "-c", "import kimi_launch; print(kimi_launch.__file__)", **options).startswith(str(site))
    script = site / "kimi_launch" / "slurm" / "serve.sbatch"
    assert run("bash", script, "demo", "--port", "0", "--", sys.executable, "-c", CLIENT, **options) == "5\n"
    assert (tmp_path / "runs" / "7" / "recipe.yaml").exists()


@pytest.mark.slow
def test_workers_and_kernels_import_on_a_bare_box():
    assert "kimi_launch.workers.worker" in run(sys.executable, "-c", BARE_BOX, cwd=ROOT / "src")


def gpu_pins():
    requirements = map(Requirement, PROJECT["optional-dependencies"]["gpu"])
    return {each.name: str(each.specifier).removeprefix("==") for each in requirements}


def test_the_gpu_extra_lies_within_the_other_requirements_and_has_no_known_fault():
    pins = gpu_pins()
    others = map(Requirement, [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["flashinfer"]])
    allowed = {each.name for each in others if each.name in pins and pins[each.name] in each.specifier}
    assert allowed == {"torch", "triton", "flashinfer-python"}
    assert not any(fault.affects(Compiler(pins["triton"], gpu)) for fault in FAULTS for gpu in fault.capabilities)


def test_the_manual_names_the_gpu_extras_versions():
    row = "| {torch} | {triton} | {flashinfer-python} |".format_map(gpu_pins())
    assert row in (ROOT / "docs" / "gpu-stack.md").read_text()


@pytest.mark.parametrize(("nvidia_smi_status", "extras"), [(0, ".[dev,gpu]"), (9, ".[dev]")])
def test_make_setup_takes_the_gpu_extra_where_there_is_a_gpu(tmp_path, nvidia_smi_status, extras):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nexit {nvidia_smi_status}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    steps = run("make", "--dry-run", "setup", cwd=tmp_path, env={"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"})
    assert re.findall(r"--editable '(.*)'", steps) == [extras]
    assert f"flashinfer-python=={gpu_pins()['flashinfer-python']}\n" in steps  # the wheel that the tests read


def test_the_container_has_the_gpu_extra_and_what_triton_builds_with():
    """This reads the file; nothing here builds it. Docker's Python images come with `Python.h`."""
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    (python,) = re.findall(r"(?m)^FROM python:([\d.]+)-slim", text)
    assert python in Requirement(f"python{PROJECT['requires-python']}").specifier
    assert {"gcc", "libc6-dev"} <= set(re.search(r"apt-get install ([^&]*)", text)[1].split())
    (folder,) = re.findall(r"(?m)^COPY \. (\S+)$", text)
    assert re.search(rf"(?m)^RUN pip install .*'{folder}\[gpu\]' +&& flashinfer download-kernels", text)
