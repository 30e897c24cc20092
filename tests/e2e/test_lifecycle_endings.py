"""How launches on a private Ray end, and what they leave behind."""

import ipaddress
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

import kimi_launch
from tests.support.certificates import write_certificate
from tests.support.deployments.server import answers_correctly, is_alive, launched, only_loopback, wait_until

pytestmark = pytest.mark.ray

ONE_RANK = "tensor_parallel_size=1"


@pytest.mark.parametrize(
    ("moment", "number"),
    [pytest.param("gcs_server", signal.SIGINT, marks=pytest.mark.whole_ray), ("tee", signal.SIGUSR1)],
    ids=["while Ray starts", "while ranks start"],
)
def test_an_interrupted_start_leaves_nothing(moment, number):
    with launched("mini", "--set", ONE_RANK) as launch:
        scratch = launch.scratch()
        wait_until(lambda: moment in launch.process_names(), 120)
        assert launch.finish(number) == 0
        assert not scratch.exists()


def test_a_rank_that_hangs_in_start_up_is_named():
    with launched("mini", "--set", ONE_RANK, "--set", "supervision.startup_timeout_s=10") as launch:
        log = launch.run_dir / "rank-0.log"
        pid = wait_until(lambda: log.exists() and re.search(r"is process (\d+)", log.read_text()), 120)[1]
        os.kill(int(pid), signal.SIGSTOP)
        assert launch.finish() == 1
        assert re.search(r"no progress for 10 s while starting: rank 0 .*does not answer", launch.stderr)


@pytest.mark.whole_ray
def test_nothing_outlives_a_killed_launcher():
    with launched("mini", "--set", ONE_RANK, "--", "sleep", "600") as launch:
        scratch = launch.wait_ready().scratch()
        wait_until(lambda: "sleep" in launch.process_names())
        assert launch.status()["ranks"][0]["holder_pid"] in [process.pid for process in launch.processes()]
        launch.process.kill()
        wait_until(lambda: not launch.processes())
        assert not scratch.exists()
        assert not (launch.run_dir / "endpoint.json").exists()


def test_a_client_that_a_signal_cuts_short_does_not_look_like_a_success():
    with launched("mini", "--set", ONE_RANK, "--set", "server.image_hosts=[a.example]", "--", "sleep", "600") as launch:
        ranks = [psutil.Process(rank["pid"]) for rank in launch.wait_ready().status()["ranks"]]
        wait_until(lambda: "sleep" in launch.process_names())
        children = psutil.Process(launch.process.pid).children()
        assert not any("RES_OPTIONS" in child.environ() for child in children)  # the controller must find that host
        assert all("RES_OPTIONS" in rank.environ() for rank in ranks)
        assert launch.finish(signal.SIGTERM) == 128 + signal.SIGTERM


@pytest.mark.whole_ray
def test_a_launch_outlives_its_stderr_and_the_dashboard_but_names_a_dead_raylet():
    def agents_ports():
        sockets = [each for agent in launch.ray_agents() for each in agent.net_connections()]
        return {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}

    with launched("mini", "--set", ONE_RANK, wrapper=["bash", "-c", 'exec "$@" 2> >(:)', "bash"]) as launch:
        agents, ports = launch.wait_ready().ray_agents(), agents_ports()
        assert len(ports) >= 3
        for process in *agents, *launch.running("dashboard.py"):
            process.kill()
        wait_until(lambda: not any(map(is_alive, agents)) and agents_ports() == ports, 120)
        assert answers_correctly(launch.url)
        [raylet] = launch.running("raylet")
        raylet.kill()
        wait_until(lambda: f"Ray's raylet (pid {raylet.pid}) was killed" in launch.client.get("/health").text)
        assert launch.finish() == 1
        assert (launch.run_dir / "ray-logs" / "raylet.out").exists()


CLIENT = """
import os, sys, openai
assert os.environ["OPENAI_BASE_URL"].startswith("https://localhost:")
assert openai.OpenAI(api_key="open-sesame").models.list().data
print(openai.OpenAI().completions.create(model="kimi-k3", prompt=[1, 2], max_tokens=1).usage.prompt_tokens)
sys.exit(7)
"""


def test_a_client_command_gets_the_endpoint_and_stdout_and_sets_the_exit_status(tmp_path):
    keys, (cert, key, authority) = tmp_path / "keys", write_certificate(tmp_path, "localhost")
    keys.write_text("- {name: alice, key: open-sesame}\n")
    cert.write_text(cert.read_text() + authority.read_text())
    access = f"server.api_keys_file={keys}", f"server.tls={{cert_file: {cert}, key_file: {key}}}"
    overrides = [ONE_RANK, "load_format=dummy", *access, "server.served_model_name=kimi-k3"]
    arguments = [word for pair in overrides for word in ("--set", pair)]
    with launched("mini", *arguments, "--", sys.executable, "-c", CLIENT) as launch:
        assert launch.finish() == 7, launch.logs()
        assert launch.stdout == "2\n"
        own_key = launch.run_dir / "api_key"
        written = [path.read_text() for path in launch.run_dir.iterdir() if path.is_file() and path != own_key]
        for secret in ("open-sesame", own_key.read_text().strip(), "PRIVATE KEY"):
            assert secret not in "".join([launch.stderr, *written])


@pytest.mark.whole_ray
def test_a_launch_contacts_nothing_beyond_this_machine(tmp_path):
    if not shutil.which("strace") or subprocess.run(["strace", "true"], capture_output=True).returncode:
        pytest.skip("needs strace, and leave to trace")
    if not only_loopback():
        pytest.skip("needs a network with only loopback: run under tests/support/isolated.sh")
    trace = tmp_path / "trace"
    strace = ["strace", "-f", "--seccomp-bpf", "-s0", "-e", "trace=connect,sendto,sendmmsg", "-o", trace]
    with launched("mini", "--", "true", wrapper=strace) as launch:
        assert launch.finish() == 0, launch.logs()
    peers = set(re.findall(r'port=htons\((\d+)\)[^"]*"([^"]+)"', trace.read_text()))
    assert len(peers) > 5
    for port, host in peers:
        address = ipaddress.ip_address(host.removeprefix("::ffff:"))
        assert address.is_loopback or address.is_unspecified
        assert port != "53", "a name was looked up"


def test_two_launches_in_one_process_from_other_threads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    children, environment = set(psutil.Process().children(recursive=True)), dict(os.environ)
    handler = signal.getsignal(signal.SIGTERM)
    launches = [kimi_launch.launch("mini", [ONE_RANK], port=0, quiet=True) for _ in range(2)]
    with ExitStack() as outer:
        with ExitStack() as inner:
            with ThreadPoolExecutor(2) as pool:  # the threads end, and their deployments must not
                kept, ended = pool.map(ExitStack.enter_context, [outer, inner], launches)
            assert answers_correctly(ended.url)
        assert not ended.run_dir.exists()
        assert answers_correctly(kept.url)
        assert (signal.getsignal(signal.SIGTERM), dict(os.environ)) == (handler, environment)

        started = set(psutil.Process().children(recursive=True)) - children
        [controller] = [process for process in started if process.ppid() == os.getpid()]
        controller.kill()
        with pytest.raises(kimi_launch.LaunchError, match="was killed"):
            kept.wait(30)
        with pytest.raises(kimi_launch.LaunchError, match=r"(?s)controller .* was killed.*logs are in"):
            outer.close()
    assert not any(map(is_alive, started))
    assert not kept.dashboard_token_file.parent.exists()
    assert not list(tmp_path.iterdir())
    shutil.rmtree(kept.run_dir)  # kept because of the failure
