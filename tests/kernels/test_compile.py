"""Every Triton kernel compiles at Kimi K3's shapes. Nothing here runs on a GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.kernels.compile_k3 import TARGETS, k3_launches

ROOT = Path(__file__).parents[2]
TENSOR_MEMORY_COLUMNS = 512
PAGE_READERS = {"_gather_rows_kernel", "_attend_part_kernel"}
MATRIX_KERNELS = {
    "_prepare_kernel",
    "_recurrence_kernel",
    "_attend_kernel",
    "_attend_part_kernel",
    "_grouped_gemm_kernel",
}


def entry_kernels():
    """Whatever a wrapper launches, as `name[grid](...)`, or is named as if it did."""
    names = set()
    for path in (ROOT / "kernels").rglob("triton_*.py"):
        source = path.read_text()
        jitted = re.findall(r"^@triton\.jit.*?^def (\w+)", source, re.MULTILINE | re.DOTALL)
        names |= {name for name in jitted if name.endswith("_kernel") or f"{name}[" in source}
    return names


def compile_for(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-m", "tests.kernels.compile_k3", str(capability)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("capability", TARGETS)
def test_every_kernel_compiles_and_fits(capability):
    reports = compile_for(capability)
    assert {report["kernel"] for report in reports} == entry_kernels() >= MATRIX_KERNELS
    assert {report["kernel"] for report in reports if report["reads_fp8"]} == PAGE_READERS
    for report in reports:
        assert report["shared_bytes"] <= TARGETS[capability].shared_bytes, report
        assert report["tensor_memory_columns"] <= TENSOR_MEMORY_COLUMNS, report
        assert report["tensor_cores"] or report["kernel"] not in MATRIX_KERNELS, report

    # Token counts, table widths and snapshot counts vary from launch to launch, and must cause no more.
    variants = [(report["kernel"], report["constants"], report["absent"], report["reads_fp8"]) for report in reports]
    assert all(variants.count(variant) == 1 for variant in variants)


@pytest.mark.parametrize("capability", [100, 120])
def test_grids_are_within_cudas_limits(capability):
    for launch in k3_launches(torch.bfloat16, TARGETS[capability]):
        assert min(launch.grid) > 0, launch.name
        assert max(launch.grid[1:], default=1) < 2**16, launch.name
