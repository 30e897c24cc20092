from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytest.importorskip("numba")

from kimi_launch.kernels.common.jit import code_cache, compiler
from kimi_launch.kernels.common.jit.launch import Kernel

pytestmark = pytest.mark.numba

NEW_ENGINE = code_cache._engine.__wrapped__


def squares(task, out):
    out[task] = task * task


def refusing(task, out):
    if out[task] < 0:
        raise ValueError


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """The names that are compiled from now on, into an empty cache."""
    names, compile_kernel = [], compiler.compile_kernel
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "numba"))
    monkeypatch.setattr(compiler, "compile_kernel", lambda *args: names.append(args[2]) or compile_kernel(*args))
    return names


def start_and_run(monkeypatch):
    """A new engine has no code, as in a new process."""
    engine, out = NEW_ENGINE(), torch.zeros(100, dtype=torch.int32)
    monkeypatch.setattr(code_cache, "_engine", lambda: engine)
    Kernel(squares)(len(out), out)
    assert torch.equal(out, torch.arange(100).square().int())


def test_a_second_start_compiles_nothing(compiled, monkeypatch):
    start_and_run(monkeypatch)
    start_and_run(monkeypatch)
    assert len(compiled) == 1


@pytest.mark.parametrize("damage", [lambda _: b"", lambda old: old[:-9], lambda old: old[:200] + b"x" + old[201:]])
def test_a_damaged_file_costs_one_compile(compiled, monkeypatch, tmp_path, caplog, damage):
    start_and_run(monkeypatch)
    (path,) = tmp_path.rglob("*.o")
    path.write_bytes(damage(path.read_bytes()))
    start_and_run(monkeypatch)
    start_and_run(monkeypatch)
    assert len(compiled) == 2
    assert "is damaged" in caplog.text


def test_a_cache_that_cannot_be_written_costs_a_compile_at_each_start(compiled, monkeypatch, tmp_path, caplog):
    (tmp_path / "numba").write_text("a file in the folder's place")
    start_and_run(monkeypatch)
    start_and_run(monkeypatch)
    assert len(compiled) == 2
    assert caplog.text.count("will be compiled at every start") == 1


def test_one_of_those_who_start_together_compiles_for_all(compiled):
    with ThreadPoolExecutor(4) as pool:
        codes = set(pool.map(lambda _: code_cache._code(squares, ["int32"], "squares"), range(4)))
    assert (len(codes), len(compiled)) == (1, 1)


def test_code_that_would_need_numba_to_run_is_refused(compiled):
    with pytest.raises(TypeError, match="may raise or allocate"):
        Kernel(refusing)(1, torch.zeros(1))
