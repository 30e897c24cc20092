"""What the launcher says of nodes that do not join."""

from types import SimpleNamespace

import pytest

from kimi_launch.orchestrator.cluster.protocol import HeadStarted, Joined
from kimi_launch.orchestrator.cluster.run_folder import DeploymentFailed, RunFolder
from kimi_launch.orchestrator.launcher.display import Display
from kimi_launch.orchestrator.launcher.srun import JoinSteps
from kimi_launch.orchestrator.launcher.wait_for_nodes import ExpectedNodes, wait_for_nodes


def failure(folder, timeout_s, **expected):
    """Of a launch to which only n2 comes."""
    controller = SimpleNamespace(
        expect=lambda kind: HeadStarted("127.0.0.1:6379"),
        latest=lambda kind: Joined((("n2", "127.0.0.2"),)),
        watch=lambda timeout_s: None,
    )
    steps = JoinSteps(folder)
    with pytest.raises(DeploymentFailed) as caught:
        wait_for_nodes(
            ExpectedNodes(others=2, **expected), controller, steps, folder, "token", Display(quiet=True), timeout_s
        )
    steps.close()
    return str(caught.value)


def test_an_absent_node_is_named(tmp_path):
    assert failure(RunFolder(tmp_path), 0.01, names=("n2", "n3")).startswith("node n3 did not join")


def test_without_names_those_present_are_listed(tmp_path):
    message = failure(RunFolder(tmp_path), 0.01, by_hand=True)
    assert message.startswith("1 more node did not join")
    assert "n2 (127.0.0.2)" in message


def test_a_scripted_join_that_fails_ends_the_wait(tmp_path):
    folder = RunFolder(tmp_path)
    folder.report_join_failure("n3", "no route")
    assert failure(folder, 30) == "node n3 could not join: no route"


def test_a_step_that_fails_is_quoted(tmp_path, monkeypatch):
    srun = tmp_path / "srun"
    srun.write_text("#!/bin/sh\necho 'srun: error: Unable to create step' >&2\nexit 1\n")
    srun.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "node-n3.log").write_text("kimi-launch: an earlier run's failure\n")
    message = failure(RunFolder(tmp_path), 30, names=("n3",), by_srun=True)
    assert message == "node n3 could not join: srun: error: Unable to create step"
    assert "an earlier run's" in (tmp_path / "node-n3.log").read_text()


def test_a_step_is_not_held_to_the_jobs_count_of_cpus_or_gpus(tmp_path, monkeypatch):
    srun = tmp_path / "srun"
    srun.write_text('#!/bin/sh\necho "[$SLURM_GPUS$SLURM_CPUS_PER_TASK$SLURM_TRES_PER_TASK] $SLURM_JOB_ID"\n')
    srun.chmod(0o755)
    job = {"SLURM_GPUS": "16", "SLURM_CPUS_PER_TASK": "40", "SLURM_TRES_PER_TASK": "cpu=40", "SLURM_JOB_ID": "7"}
    for name, value in (job | {"PATH": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    assert failure(RunFolder(tmp_path), 30, names=("n3",), by_srun=True).endswith("[] 7")
