"""Starting, stopping and breaking real deployments on a private Ray."""

import ipaddress
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import psutil
import pytest

import kimi_launch
from kimi_launch.orchestrator.recipe import read_recipe
from tests.support.deployments.server import is_alive, launched, only_loopback, served, wait_until
from tests.support.golden import text_cases

pytestmark = pytest.mark.slow

ONE_RANK = "tensor_parallel_size=1"
CASE = min(text_cases("mini-k3").values(), key=lambda case: len(case["prompt"]))
GOLDEN = {"prompt": CASE["prompt"], "max_tokens": 4, "temperature": 0, "return_token_ids": True}
LONG = {"prompt": CASE["prompt"], "max_tokens": 2000, "ignore_eos": True}


def answers_correctly(url):
    reply = httpx.post(f"{url}/v1/completions", json=GOLDEN, timeout=120, trust_env=False)
    return reply.raise_for_status().json()["choices"][0]["token_ids"] == CASE["greedy"][:4]


def scratch_of(launch):
    def find():
        for child in psutil.Process(launch.process.pid).children():
            if token := child.environ().get("RAY_AUTH_TOKEN_PATH"):
                return Path(token).parent
        return None

    return wait_until(find)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def server(home, tmp_path_factory):
    """DEP2, started among things that have tripped launchers. It outlasts every other deployment here."""
    long_temp = tmp_path_factory.mktemp("temp") / ("t" * 100)
    long_temp.mkdir()
    env = {"TMPDIR": str(long_temp), "HOME": str(home), "RAY_ADDRESS": "127.0.0.1:1"}
    overrides = "enable_attention_dp=true", "supervision.step_timeout_s=5", "cluster.env={GREETING: hello}"
    with served("mini", *overrides, env=env) as server:
        scratch = scratch_of(server)
        yield server
    assert not scratch.exists()
    assert not list(long_temp.glob("kimi*"))


def test_status_and_the_run_folder_describe_the_ranks(server, home):
    status = server.status()
    assert (status["state"], status["layout"]) == ("serving", "DEP2")
    assert status["kernels"]["kda_prefill"] == "torch"
    assert {"kind": "mla_attention", "role": "target", "block_size": 64} in status["cache"]["groups"]
    for index, rank in enumerate(status["ranks"]):
        assert rank["weights_bytes"] == rank["predicted_weights_bytes"] > 0
        assert f"is process {rank['pid']}" in (server.run_dir / f"rank-{index}.log").read_text()
        environment = psutil.Process(rank["pid"]).environ()
        assert (environment["GREETING"], environment["HOME"]) == ("hello", str(home))
    assert read_recipe(server.run_dir / "recipe.yaml").enable_attention_dp
    assert server.url in server.stderr
    assert server.stdout == ""


def test_only_the_ranks_load_torch(server):
    with_torch = {p.pid for p in server.processes() if any("libtorch" in m.path for m in p.memory_maps())}
    assert with_torch == {rank["pid"] for rank in server.status()["ranks"]}


def test_requests_are_shared_between_replicas(server):
    before = [replica["served"] for replica in server.status()["replicas"]]
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(answers_correctly, [server.url] * 4))
    gained = [replica["served"] - n for replica, n in zip(server.status()["replicas"], before, strict=True)]
    assert sum(gained) == 4
    assert min(gained) > 0


def test_the_dashboard_names_the_ranks_but_only_to_the_tokens_holder(server, home):
    token = Path(re.search(r"token in (\S+)\)", server.stderr)[1]).read_text()
    with httpx.Client(base_url=server.status()["dashboard_url"], trust_env=False, timeout=30) as dashboard:
        assert dashboard.get("/logical/actors").status_code == 401
        actors = dashboard.get("/logical/actors", headers={"Authorization": f"Bearer {token}"}).text
    assert "rank-1" in actors
    assert "DEP2 rank 1 (leader) on 127.0.0.1" in actors
    logs = [*server.run_dir.iterdir(), *(scratch_of(server) / "session_latest" / "logs").glob("*.*")]
    command_lines = [word for process in server.processes() for word in process.cmdline()]
    for text in [server.stderr, *command_lines, *(log.read_text(errors="replace") for log in logs)]:
        assert token not in text
    assert not (home / ".ray").exists()


def test_ray_keeps_no_record_of_polls(server):
    def recorded():
        tasks = dashboard.get("/api/v0/tasks", params={"limit": 10_000}).raise_for_status().text
        return "RankActor.serve" in tasks and tasks  # the ranks were polled before that

    token = Path(re.search(r"token in (\S+)\)", server.stderr)[1]).read_text()
    url, headers = server.status()["dashboard_url"], {"Authorization": f"Bearer {token}"}
    with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=30) as dashboard:
        assert "RankActor.status" not in wait_until(recorded)


def test_everything_listens_on_loopback_only(server):
    sockets = [each for process in server.processes() for each in process.net_connections()]
    addresses = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}


def test_an_idle_deployment_sleeps_and_does_not_time_out(server):
    processes = server.processes()
    ranks = {rank["pid"] for rank in server.status()["ranks"]}
    before = [sum(process.cpu_times()[:2]) for process in processes]
    time.sleep(6)  # longer than its step_timeout_s
    cores = {p.pid: (sum(p.cpu_times()[:2]) - used) / 6 for p, used in zip(processes, before, strict=True)}
    assert max(cores[pid] for pid in ranks) < 0.05
    assert sum(cores.values()) < 0.3
    assert answers_correctly(server.url)


def test_a_killed_rank_fails_its_requests_and_with_no_restart_left_the_launch_but_not_a_neighbour(server):
    with launched("mini", "--set", "supervision.max_restarts=0") as launch, ThreadPoolExecutor(1) as pool:
        survivor, victim = (psutil.Process(rank["pid"]) for rank in launch.wait_ready().status()["ranks"])
        scratch = scratch_of(launch)
        request = pool.submit(launch.client.post, "/v1/completions", json=LONG)
        wait_until(lambda: launch.status()["replicas"][0]["running"])
        victim.kill()
        cause = f"rank 1 (pid {victim.pid} on 127.0.0.1) died"
        for reply in request.result(timeout=10), launch.client.get("/health"):
            assert reply.status_code == 503
            assert cause in reply.text
        wait_until(lambda: not is_alive(survivor), 10)
        assert launch.finish() == 1
        assert cause in launch.stderr
        assert "supervision.max_restarts is 0" in launch.stderr
        assert str(launch.run_dir) in launch.stderr.splitlines()[-1]
        assert not scratch.exists()
    assert answers_correctly(server.url)


@pytest.mark.parametrize("moment", ["gcs_server", "tee"], ids=["while Ray starts", "while ranks start"])
def test_an_interrupted_start_leaves_nothing(moment):
    with launched("mini", "--set", ONE_RANK) as launch:
        scratch = scratch_of(launch)
        wait_until(lambda: moment in launch.process_names(), 120)
        assert launch.finish(signal.SIGINT) == 0
        assert not scratch.exists()


def test_a_rank_that_hangs_in_start_up_is_named():
    with launched("mini", "--set", ONE_RANK, "--set", "supervision.startup_timeout_s=10") as launch:
        log = launch.run_dir / "rank-0.log"
        pid = wait_until(lambda: log.exists() and re.search(r"is process (\d+)", log.read_text()), 120)[1]
        os.kill(int(pid), signal.SIGSTOP)
        assert launch.finish() == 1
        assert re.search(r"no progress for 10 s while starting: rank 0 .*does not answer", launch.stderr)


def test_nothing_outlives_a_killed_launcher():
    with launched("mini", "--set", ONE_RANK, "--", "sleep", "600") as launch:
        scratch = scratch_of(launch.wait_ready())
        wait_until(lambda: "sleep" in launch.process_names())
        launch.process.kill()
        wait_until(lambda: not launch.processes())
        assert not scratch.exists()


def test_a_client_that_a_signal_cuts_short_does_not_look_like_a_success():
    with launched("mini", "--set", ONE_RANK, "--set", "server.image_hosts=[a.example]", "--", "sleep", "600") as launch:
        ranks = [psutil.Process(rank["pid"]) for rank in launch.wait_ready().status()["ranks"]]
        wait_until(lambda: "sleep" in launch.process_names())
        children = psutil.Process(launch.process.pid).children()
        assert not any("RES_OPTIONS" in child.environ() for child in children)  # the controller must find that host
        assert all("RES_OPTIONS" in rank.environ() for rank in ranks)
        assert launch.finish(signal.SIGTERM) == 128 + signal.SIGTERM


CLIENT = """
import sys, openai
print(openai.OpenAI().completions.create(model="kimi-k3", prompt=[1, 2], max_tokens=1).usage.prompt_tokens)
sys.exit(7)
"""


def test_a_client_command_gets_the_endpoint_and_stdout_and_sets_the_exit_status(tmp_path):
    key = tmp_path / "key"
    key.write_text("open-sesame\n")
    overrides = [ONE_RANK, f"server.api_key_file={key}", "server.served_model_name=kimi-k3"]
    arguments = [word for pair in overrides for word in ("--set", pair)]
    with launched("mini", *arguments, "--", sys.executable, "-c", CLIENT) as launch:
        assert launch.finish() == 7, launch.logs()
        assert launch.stdout == "2\n"
        assert "open-sesame" not in launch.logs()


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
