"""Every Triton kernel compiles at Kimi K3's shapes, in a sample of its variants. Nothing here runs on a GPU."""

import json
import os
import subprocess
import sys

import pytest

from tests.kernels.compile_k3 import KERNELS, launched_kernels
from tests.kernels.compiler.compiling import faults
from tests.support.needs import skip_or_fail

OLD_TRITON = KERNELS.parent / ".venv" / "sources" / "triton-3.7.1"

PAGE_READERS = {"mla_prefill._gather_rows_kernel", "mla_decode._attend_part_kernel"}
MATRIX_KERNELS = {
    "kda_prefill._prepare_kernel",
    "kda_prefill._recurrence_kernel",
    "mla_prefill._attend_kernel",
    "mla_decode._attend_part_kernel",
    "experts._grouped_gemm_kernel",
    "experts._overflow_kernel",
    "fp8_linear._fp8_gemm_kernel",
    "head_product._head_product_kernel",
}


def python(*arguments, first_on_path=()):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([*first_on_path, *sys.path])
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=KERNELS.parent, env=environment, capture_output=True, text=True, check=False)


def compile_sample(*arguments):
    return python("-m", "tests.kernels.compile_k3", *arguments, "--sample", "--json")


@pytest.fixture(scope="module")
def old_triton():
    """The reports of `compile_faults`, by case."""
    if not OLD_TRITON.is_dir():
        skip_or_fail(f"Triton 3.7.1 is not in {OLD_TRITON}, where `make setup` puts it")
    done = python("-m", "tests.kernels.compiler.compile_faults", first_on_path=[str(OLD_TRITON)])
    assert done.returncode == 0, done.stderr
    cases = json.loads(done.stdout)
    assert {report["triton"] for reports in cases.values() for report in reports} == {"3.7.1"}
    return cases


@pytest.mark.triton
@pytest.mark.slow
def test_every_kernel_compiles_and_fits():
    done = compile_sample("90", "100")
    assert done.returncode == 0, done.stderr
    for capability in (90, 100):
        reports = [report for report in json.loads(done.stdout) if report["capability"] == capability]
        assert {report["kernel"] for report in reports} == launched_kernels(KERNELS)
        assert {report["kernel"] for report in reports if report["tensor_cores"]} >= MATRIX_KERNELS
        assert {report["kernel"] for report in reports if report["reads_fp8"]} >= PAGE_READERS
        assert [report for report in reports if report["stack_bytes"]] == []


@pytest.mark.triton
@pytest.mark.slow
def test_matrix_kernels_fit_the_smaller_shared_memory_of_sm_120():
    """Spills are allowed there: KDA's prefill has some."""
    done = compile_sample("120", "--only", "|".join(MATRIX_KERNELS))
    assert done.stdout, done.stderr
    reports = json.loads(done.stdout)
    assert {report["kernel"] for report in reports} == MATRIX_KERNELS
    assert [fault for report in reports for fault in faults(report) if not fault.startswith("spills")] == []


@pytest.mark.triton
@pytest.mark.slow
def test_the_scan_finds_the_race_in_fp8_linear_where_it_is_not_avoided(old_triton):
    racing = {report["constants"]["BLOCK_M"] for report in old_triton["fp8 unavoided"] if report["register_hazards"]}
    assert racing == {"16", "64", "128", "256"}


@pytest.mark.triton
@pytest.mark.slow
def test_no_allowed_variant_races_under_the_older_triton(old_triton):
    reports = old_triton["sm_90"]
    assert {report["kernel"] for report in reports} == MATRIX_KERNELS
    fp8_tiles = {report["constants"]["BLOCK_M"] for report in reports if report["kernel"].startswith("fp8_linear")}
    assert fp8_tiles == {"16", "64", "128", "256"}
    assert [(report["kernel"], report["constants"]) for report in reports if report["register_hazards"]] == []


@pytest.mark.triton
@pytest.mark.slow
def test_the_kda_recurrence_avoids_tcgen05_under_the_older_triton(old_triton):
    assert [report["tensor_cores"] for report in old_triton["recurrence unavoided"]] == [["tcgen05.mma"]]
    assert [report["tensor_cores"] for report in old_triton["recurrence"]] == [["mma.sync"]]


def test_kernels_are_found_whatever_their_names(tmp_path):
    (folder := tmp_path / "op").mkdir()
    bodies = {"inner": "pass", "both": "inner()", "unused": "both()"}
    jitted = "".join(f"@triton.jit(debug=True)\ndef {name}(): {body}\n" for name, body in bodies.items())
    (folder / "any.py").write_text(f"{jitted}def wrapper(): both[1,]()\n")
    assert launched_kernels(tmp_path) == {"op.both", "op.unused"}


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"stack_bytes": 8}, "spills 8 bytes"),
        ({"capability": 120}, "needs 232448 bytes of shared memory"),
        ({"tensor_memory_columns": 1024}, "needs 1024 columns of tensor memory"),
        ({"tensor_cores": []}, "uses no tensor cores"),
        ({"register_hazards": ["a0 MOV", "b0 MOV"]}, "overwrites a running wgmma's operand 2 times, first at a0 MOV"),
    ],
)
def test_each_limit_is_enforced(change, fault):
    fits = {
        "launches_early": False,
        "capability": 100,
        "stack_bytes": 0,
        "shared_bytes": 227 * 1024,
        "tensor_memory_columns": 512,
    }
    assert list(faults(fits | {"multiplies": True, "tensor_cores": ["wgmma"], "register_hazards": []} | change)) == [
        fault
    ]
