import json
import subprocess
import sys

import pytest
import torch

from kimi_launch.kernels.registry import tuning
from kimi_launch.kernels.registry.compiler_faults import FAULTS, Compiler
from kimi_launch.kernels.registry.tuning import launch_config, override_tuning, trying, use_tuning
from kimi_launch.kernels.registry.tuning_file import (
    CHOICES,
    Card,
    Tuning,
    TuningError,
    TuningKey,
    read_tuning,
    size_class,
    write_tuning,
)

B200, GPU = Card("NVIDIA B200", (10, 0), "3.6.0"), torch.device("cuda:0")
TUNED = Tuning(B200, {TuningKey("kda_decode", (6, 128, 2), 64): {"warps": 16}})


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "this_card", lambda _: B200)
    monkeypatch.setattr(tuning, "_tuned", {})
    write_tuning(tmp_path / "tuning.json", TUNED)
    return tmp_path / "tuning.json"


def warps(tokens, heads=6):
    return launch_config("kda_decode", (heads, 128, 2), tokens, warps=4)["warps"]


def test_a_file_applies_to_its_own_shape_and_size_class(file):
    assert read_tuning(file) == TUNED
    use_tuning(GPU, file)
    assert [warps(63), warps(64), warps(255), warps(256), warps(64, heads=96)] == [4, 16, 16, 4, 4]
    use_tuning(GPU, None)
    assert warps(64) == 4


def test_doubling_meets_the_class_of_every_size():
    for tokens in range(1, 9000):
        assert size_class(tokens) == size_class(1 << tokens.bit_length() - 1)


@pytest.mark.parametrize("other", [{"name": "NVIDIA H200"}, {"capability": (10, 3)}, {"triton": "3.9.0"}])
def test_another_cards_file_is_ignored_with_a_warning(file, other, caplog):
    write_tuning(file, Tuning(B200._replace(**other), TUNED.configs))
    use_tuning(GPU, file)
    assert warps(64) == 4
    assert f"tuned on {B200._replace(**other)}; this is NVIDIA B200 (sm_100) with Triton 3.6.0" in caplog.text


def test_a_trial_is_undone(file):
    (key,) = TUNED.configs
    with trying(TUNED.configs) as asked:
        assert warps(64) == 16
    assert (asked, warps(64)) == ({key: {"warps": 16}}, 4)


RECURRENCE = {"values": 32, "warps": 4, "stages": 5}
SAFE_RECURRENCE = {"values": 16, "warps": 2, "stages": 1}


@pytest.mark.parametrize(
    ("triton", "capability", "element_bytes", "overlap", "recurrence"),
    [
        ("3.7.1", (9, 0), 2, 0, RECURRENCE),
        ("3.8.0+git1a2b3c", (9, 0), 2, 0, RECURRENCE),
        ("3.9.0", (9, 0), 2, 1, RECURRENCE),
        ("3.10.0", (9, 0), 2, 1, RECURRENCE),
        ("3.6.0", (10, 0), 2, 1, SAFE_RECURRENCE),
        ("3.7.1", (10, 3), 2, 1, SAFE_RECURRENCE),
        ("3.7.1", (10, 3), 4, 1, RECURRENCE),
        ("3.7.1", (12, 0), 2, 1, RECURRENCE),
        ("3.8.0", (10, 0), 2, 1, RECURRENCE),
    ],
)
def test_a_fault_is_avoided_on_its_own_compilers(monkeypatch, triton, capability, element_bytes, overlap, recurrence):
    monkeypatch.setattr(tuning, "this_compiler", lambda: Compiler(triton, capability))
    assert launch_config("fp8_linear", (64, 64, element_bytes), 1, overlap=1, warps=8) == {
        "overlap": overlap,
        "warps": 8,
    }
    assert launch_config("kda_recurrence", (96, 128, element_bytes), 1, **RECURRENCE) == recurrence


@pytest.mark.parametrize("kernel", ["fp8_linear", "experts"])
@pytest.mark.parametrize(("triton", "stages"), [("3.6.0", 1), ("3.7.1", 3), ("3.8.0", 3)])
def test_hopper_waits_for_each_product_and_under_triton_3_6_has_no_pipeline(monkeypatch, kernel, triton, stages):
    monkeypatch.setattr(tuning, "this_compiler", lambda: Compiler(triton, (9, 0)))
    assert launch_config(kernel, (64, 2), 1, overlap=1, stages=3) == {"overlap": 0, "stages": stages}


def test_a_file_from_before_the_experts_had_an_overlap_still_opens(file):
    key, config = TuningKey("experts", (56, 6144, 1792, 1, 2), 64), {"rows": 32, "inputs": 64, "warps": 4, "stages": 2}
    write_tuning(file, Tuning(B200, {key: config}))
    assert read_tuning(file).configs == {key: config | {"overlap": 1}}


def test_no_file_override_or_trial_gets_a_faulty_variant(file, monkeypatch):
    monkeypatch.setattr(tuning, "this_compiler", lambda: Compiler(B200.triton, B200.capability))
    keys = [TuningKey("kda_recurrence", (96, 128, 2), tokens) for tokens in (1, 16, 64)]
    write_tuning(file, Tuning(B200, {keys[0]: RECURRENCE}))
    use_tuning(GPU, file)
    override_tuning({keys[1]: RECURRENCE})
    with trying({keys[2]: RECURRENCE}) as asked:
        used = {key: launch_config(*key, **SAFE_RECURRENCE) for key in keys}
    assert used == asked == dict.fromkeys(keys, SAFE_RECURRENCE)


@pytest.mark.parametrize(("interpret", "compiler"), [(False, Compiler("3.7.1", (9, 0))), (True, None)])
def test_the_compiler_is_that_of_the_current_gpu(monkeypatch, interpret, compiler):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr("triton.__version__", "3.7.1")
    monkeypatch.setenv("TRITON_INTERPRET", str(int(interpret)))
    assert tuning.this_compiler.__wrapped__() == compiler


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.kernel)
def test_the_settings_that_avoid_a_fault_can_stand_in_a_file(fault):
    assert [name for name, value in fault.avoided_by.items() if value not in CHOICES[fault.kernel][name]] == []


@pytest.mark.parametrize(
    ("good", "bad", "complaint"),
    [
        ('"format": 1', '"format": 2', "format is 2"),
        ('"format": 1', '"format" 1', "Expecting"),
        ('"card"', '"gpu"', "'card' is missing"),
        ("[10, 0]", "[10]", "major and a minor"),
        ("[6, 128, 2]", "[6, [128], 2]", "other than integers"),
        ("kda_decode", "kda", "no kernel 'kda'"),
        ('"size_class": 64', '"size_class": 65', "size class 65"),
        ('"warps": 16', '"warps": 5', "warps 5, which is none of"),
        ('"warps": 16', '"warps": 16.0', "is no int"),
        ('"warps": 16', '"stages": 2', r"needs \['warps'\]"),
    ],
)
def test_a_damaged_file_is_refused(file, good, bad, complaint):
    file.write_text(json.dumps(json.loads(file.read_text())).replace(good, bad))
    with pytest.raises(TuningError, match=rf"tuning\.json: .*{complaint}.*leave kernels\.tuning unset"):
        use_tuning(GPU, file)


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(TuningError, match="No such file"):
        read_tuning(tmp_path / "absent.json")


def test_reading_needs_no_torch():
    code = f"import sys; sys.path = {sys.path}; import kimi_launch.kernels.registry.tuning_file"
    code += "; exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
