"""What a run folder carries from one run of a Slurm job to the next, and what it must not."""

import json
import secrets
import socket

import pytest

from kimi_launch import launch
from kimi_launch.orchestrator.cluster.run_folder import RunFolder
from kimi_launch.orchestrator.launcher.requeued import claim_kept_port, kept_key
from kimi_launch.orchestrator.node.join import join_folder
from kimi_launch.orchestrator.recipe.schema import Server
from kimi_launch.workers.spec.errors import LaunchError


@pytest.fixture
def folder(tmp_path):
    return RunFolder(tmp_path)


@pytest.fixture
def enter(monkeypatch):
    def enter(job, restarts=0):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))

    enter("7")
    return enter


def start(folder, warn=pytest.fail, port=0):
    """The port and the key of a run."""
    earlier = folder.earlier_run()
    with claim_kept_port(Server(port=port), earlier, warn) as listener:
        folder.begin({}, "{}")
        key = kept_key(folder, earlier) or secrets.token_hex()
        folder.api_key.write_text(key)
        folder.record_run(listener.getsockname()[1])
        return listener.getsockname()[1], key


def test_only_the_same_job_keeps_its_port_and_key(folder, enter):
    port, key = start(folder)
    for restarts in (1, 3):
        enter("7", restarts)
        assert start(folder) == (port, key)
    enter("8", 4)
    assert start(folder)[1] != key


def test_a_port_that_has_been_taken_is_replaced_unless_the_recipe_names_it(folder, enter):
    (port, key), warnings = start(folder), []
    enter("7", 1)
    with socket.create_server(("127.0.0.1", port)):
        with pytest.raises(LaunchError, match="already in use"):
            start(folder, port=port)
        moved = start(folder, warnings.append)
    assert (moved[0] != port, moved[1]) == (True, key)
    assert f"earlier port, {port}, is not free" in warnings[0]
    enter("7", 2)
    assert start(folder) == moved


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"job_id": "7", "restart_count": 0, "port": "80"}', "\udcff"])
def test_a_damaged_record_is_no_earlier_run(folder, enter, text):
    (folder.path / "job.json").write_text(text, errors="surrogateescape")
    enter("7", 1)
    assert folder.earlier_run() is None


def test_a_join_waits_past_the_earlier_runs_head_even_if_it_answers(folder, enter):
    start(folder)
    with socket.create_server(("127.0.0.1", 0)) as head:
        folder.invite(f"127.0.0.1:{head.getsockname()[1]}", "old")
        enter("7", 1)
        with pytest.raises(LaunchError, match="it names no head"):
            join_folder(folder.path, None, 0, print)
    start(folder)
    folder.invite("127.0.0.1:1", "new")
    assert (folder.head_address(), folder.join_failures()) == ("127.0.0.1:1", {})


def test_a_run_that_is_refused_still_removes_the_killed_runs_endpoint(folder, enter):
    start(folder)
    folder.write_endpoint(pid=1)
    enter("7", 1)
    with pytest.raises(LaunchError, match="absent"), launch("demo", model=folder.path / "absent", run_dir=folder.path):
        pass
    assert not folder.endpoint.exists()


def test_a_launch_withdraws_only_its_own_endpoint(folder):
    folder.write_endpoint(pid=2)
    folder.withdraw_endpoint(1)
    assert json.loads(folder.endpoint.read_text()) == {"pid": 2}
    for _ in range(2):
        folder.withdraw_endpoint(2)
        assert not folder.endpoint.exists()
