"""One real deployment on a private Ray, as its machine sees it."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from kimi_launch.orchestrator.recipe import read_recipe
from tests.support.deployments.proxy import site_proxy
from tests.support.deployments.server import SHORTEST, answers_correctly, is_alive, launched, served, wait_until

pytestmark = pytest.mark.whole_ray

LONG = {"prompt": SHORTEST["prompt"], "max_tokens": 2000, "ignore_eos": True}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def proxy():
    with site_proxy() as proxy:
        yield proxy


@pytest.fixture(scope="module")
def server(home, proxy, tmp_path_factory):
    """DEP2, started among things that have tripped launchers."""
    long_temp = tmp_path_factory.mktemp("temp") / ("t" * 100)
    long_temp.mkdir()
    env = {"TMPDIR": str(long_temp), "HOME": str(home), "RAY_ADDRESS": "127.0.0.1:1"} | proxy.env
    overrides = "enable_attention_dp=true", "supervision.step_timeout_s=5", "cluster.env={GREETING: hello}"
    with served("mini", *overrides, env=env) as server:
        scratch = server.scratch()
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
    logs = [*server.run_dir.iterdir(), *(server.scratch() / "session_latest" / "logs").glob("*.*")]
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


def test_nothing_has_gone_to_the_proxy_which_the_ranks_keep_for_downloads(server, proxy):
    assert proxy.requests == []
    assert psutil.Process(server.status()["ranks"][0]["pid"]).environ()["https_proxy"] == proxy.env["https_proxy"]


def test_a_killed_rank_fails_its_requests_and_with_no_restart_left_the_launch_but_not_a_neighbour(server):
    with launched("mini", "--set", "supervision.max_restarts=0") as launch, ThreadPoolExecutor(1) as pool:
        survivor, victim = (psutil.Process(rank["pid"]) for rank in launch.wait_ready().status()["ranks"])
        scratch = launch.scratch()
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
