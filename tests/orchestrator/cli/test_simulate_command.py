"""The flags of `kimi-launch simulate`."""

import shutil

import pytest

from kimi_launch.orchestrator.cli import main
from kimi_launch.orchestrator.simulator.cost.profile import SHIPPED
from tests.orchestrator.workloads.stand_in import as_text, line


@pytest.fixture
def simulate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trace.json").write_text(as_text([line(0, 9, 3, [0])]))

    def simulate(*arguments):
        with pytest.raises(SystemExit) as exited:
            main(["simulate", *map(str, arguments)])
        return exited.value.code, *capsys.readouterr()

    return simulate


@pytest.mark.parametrize("name", ["trace.json", "cpu.json"])
def test_the_output_never_overwrites_an_input(simulate, tmp_path, name):
    shutil.copy(SHIPPED / "cpu.json", tmp_path)
    before = (tmp_path / name).read_text()
    status, _, errors = simulate("demo", "--trace", "trace.json", "--profile", "cpu.json", "--output", tmp_path / name)
    assert (status, (tmp_path / name).read_text()) == (2, before)
    assert f"it would overwrite {name}" in errors


@pytest.mark.parametrize(("recipe", "warned"), [("demo", True), ("demo_dspark", False)])
def test_an_acceptance_without_drafts_is_pointed_out(simulate, recipe, warned):
    status, _, errors = simulate(recipe, "--trace", "trace.json", "--acceptance", 0.5)
    assert (status, "--acceptance changes nothing" in errors) == (0, warned)


@pytest.mark.parametrize(("seconds", "warned"), [(0.1, True), (1, False)])
def test_a_window_with_few_requests_is_pointed_out(simulate, seconds, warned):
    status, table, _ = simulate("demo", "--agents", 1, "--context-tokens", 100, "--pause", 0.02, "--duration", seconds)
    assert (status, "Raise --duration" in table) == (0, warned)
