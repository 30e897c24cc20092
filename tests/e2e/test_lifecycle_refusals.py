"""What the command turns away at once, before it starts anything."""

import socket
import subprocess
import sys

import pytest

from kimi_launch.orchestrator.cli import main, with_default_command
from tests.support.deployments.ports import free_ports, tcp

pytestmark = pytest.mark.slow


@pytest.fixture
def refusal(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        stdout, stderr = capsys.readouterr()
        assert stdout == ""
        assert "starting Ray" not in stderr
        return stop.value.code, stderr

    return run


@pytest.mark.parametrize("arguments", [["mini"], ["--port", "0", "mini"], ["mini", "--", "serve"]])
def test_serve_is_the_default_command(arguments):
    assert with_default_command(arguments) == with_default_command(["serve", *arguments]) == ["serve", *arguments]


def test_a_gpu_recipe_without_gpus_is_refused_without_torch_or_ray(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "kimi_launch", "tep16_b200"]
    result = subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True, timeout=20)
    assert result.returncode == 1
    assert "needs 16 b200 GPUs, 8 on each of 2 nodes, and this machine has no GPU" in result.stderr
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "ray", "fastapi"}


def test_importing_the_package_imports_none_of_its_libraries():
    script = "import sys, kimi_launch; kimi_launch.LaunchError; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert not imported & {"torch", "ray", "fastapi", "pydantic"}


def test_an_allocation_with_too_few_nodes(refusal, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "12")
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "1")
    status, message = refusal("mini", "--set", "cluster.nodes=2")
    assert (status, message.count("\n")) == (1, 1)
    assert "spans 2 nodes, and job 12 has 1" in message


def test_an_allocation_without_slurms_commands(refusal, monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_JOB_ID", "12")
    monkeypatch.setenv("PATH", str(tmp_path))
    status, message = refusal("mini", "--set", "cluster.nodes=2")
    assert (status, message.count("\n")) == (1, 1)
    assert "--nodes-started" in message


@pytest.mark.parametrize("address", ["192.0.2.1", "0.0.0.0"])
def test_a_node_address_that_is_not_this_machines(refusal, address):
    status, message = refusal("mini", "--set", "cluster.nodes=2", "--node-address", address)
    assert (status, message.count("\n")) == (1, 1)
    assert "127.0.0.1 (lo)" in message


def test_an_open_address_without_a_key(refusal, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    status, message = refusal("mini", "--port", 0, "--host", "0.0.0.0")
    assert (status, message.count("\n")) == (1, 1)
    assert "--set server.api_key_file=FILE" in message


def test_a_join_needs_a_token_and_a_launch(refusal, monkeypatch):
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    monkeypatch.delenv("RAY_AUTH_TOKEN_PATH", raising=False)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert "--token-file" in refusal("join", address)[1]
        monkeypatch.setenv("RAY_AUTH_TOKEN", "secret")
        status, message = refusal("join", address)
    assert (status, message.count("\n")) == (1, 1)
    assert f"no launch answers at {address}" in message


def test_a_join_is_not_sent_home_by_an_earlier_launchs_ending(refusal, tmp_path):
    (tmp_path / "ended").touch()
    status, message = refusal("join", tmp_path, "--timeout", 0.3)
    assert status == 1
    assert f"found no launch in {tmp_path} within 0.3 s" in message


def test_a_port_in_use(refusal):
    with socket.create_server(("127.0.0.1", 0)) as occupant:
        port = occupant.getsockname()[1]
        status, message = refusal("mini", "--port", port)
    assert (status, message.count("\n")) == (1, 1)
    assert f"port {port} on 127.0.0.1 is already in use" in message


def test_a_replicas_event_port_in_use(refusal):
    port = free_ports(2)
    with socket.create_server(("127.0.0.1", port + 1)):
        events = f"kv_events.endpoint={tcp(port)}"
        status, message = refusal("mini", "--port", 0, "--set", "enable_attention_dp=true", "--set", events)
    assert (status, message.count("\n")) == (1, 1)
    assert f"port {port + 1} on 127.0.0.1 is already in use; change kv_events.endpoint" in message


def test_a_run_folder_that_cannot_be_written(refusal, tmp_path):
    (tmp_path / "[red]file").touch()
    status, message = refusal("mini", "--port", 0, "--run-dir", tmp_path / "[red]file" / "run")
    assert (status, message.count("\n")) == (1, 1)
    assert f"cannot write the run folder {tmp_path}/[red]file/run" in message


@pytest.mark.parametrize("content", [None, b"\n", b"two\nlines", b"\xff\xfe"])
def test_an_unusable_key_file(refusal, tmp_path, content):
    key = tmp_path / "key"
    if content is not None:
        key.write_bytes(content)
    status, message = refusal("mini", "--port", 0, "--set", f"server.api_key_file={key}")
    assert (status, message.count("\n")) == (1, 1)
    assert f"server.api_key_file {key}" in message


@pytest.mark.parametrize("setting", ["api_keys_file=FILE", "tls={cert_file: FILE, key_file: FILE}"])
def test_unusable_named_keys_and_certificates(refusal, tmp_path, setting):
    (path := tmp_path / "file").write_text("SECRET")
    status, message = refusal("mini", "--port", 0, "--set", f"server.{setting.replace('FILE', str(path))}")
    assert (status, message.count("\n"), "SECRET" in message) == (1, 1, False)
    assert f"_file {path}" in message


@pytest.mark.parametrize(
    ("arguments", "culprit"),
    [
        (["mini", "--", "no-such-client"], "no-such-client"),
        (["mini", "--"], "after `--`"),
        (["mini", "stray"], "stray"),
        (["mini", "--port", "70000"], "--port"),
        (["no-such-recipe"], "no-such-recipe"),
    ],
)
def test_bad_usage_exits_2(refusal, arguments, culprit):
    status, message = refusal(*arguments)
    assert status == 2
    assert culprit in message
