"""A private Ray over two nodes, each in a network namespace of its own."""

import shlex
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from tests.support.deployments.networks import two_machines
from tests.support.deployments.proxy import site_proxy
from tests.support.deployments.sabotage import PHASES, arm, assert_golden, complete, sabotaged
from tests.support.deployments.server import launched, wait_until

pytestmark = pytest.mark.ray

KEY = "a-key-that-no-log-may-hold"
ENDLESS = {"prompt": [1, 2, 3], "max_tokens": 2000, "ignore_eos": True, "stream": True}


@pytest.fixture
def machines(monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    with two_machines() as pair:
        yield pair


@pytest.fixture
def proxy(machines):
    with ExitStack() as stack:
        with machines[0].network():
            proxy = stack.enter_context(site_proxy(machines[0].address))
        yield proxy


def assert_kept_secret(secret, *launches):
    for launch in launches:
        files = [path for path in launch.run_dir.glob("*.*") if path.is_file()]
        commands = [" ".join(process.cmdline()) for process in launch.processes()]
        assert not any(secret in text for text in [launch.stderr, *commands, *(path.read_text() for path in files)])


def assert_drains_without_its_gcs(head, join):
    [gcs], leader = head.running("gcs_server"), psutil.Process(head.status()["ranks"][0]["pid"])
    finding = f"Ray's gcs_server (pid {gcs.pid}) was killed"
    with head.client.stream("POST", "/v1/completions", json=ENDLESS | {"max_tokens": 40}) as reply:
        lines = reply.iter_lines()
        next(lines)
        leader.suspend()
        gcs.kill()
        head.wait_for("waiting up to 20 s for 1 request")
        for refusal in head.client.get("/health"), complete(head):
            assert (refusal.status_code, finding in refusal.text) == (503, True)
        time.sleep(2)  # A join that finds the head's port closed has left by now.
        leader.resume()
        assert '"finish_reason":"length"' in "".join(lines)
    assert (head.finish(), join.finish()) == (1, 0)
    assert f"kimi-launch: {finding}" in head.stderr
    assert (head.run_dir / "ray-logs" / "gcs_server.out").exists()


@pytest.mark.whole_ray
def test_two_nodes_serve_one_model_until_one_is_killed(machines, proxy, tmp_path):
    first, second = machines
    (tmp_path / "key").write_text(KEY)
    supervision = "supervision={node_timeout_s: 1, resume_requests: false}"
    settings = "cluster.nodes=2", supervision, f"server.api_key_file={tmp_path / 'key'}"
    arguments = ["--host", "0.0.0.0", *(word for pair in settings for word in ("--set", pair))]
    with launched("mini", *arguments, env=proxy.env, wrapper=first.wrapper) as head:
        line = shlex.split(head.wait_for(r"kimi-launch (join .*)\n")[1])
        with launched(*line, env=proxy.env, wrapper=second.wrapper) as join, second.network():
            join.wait_for(rf"joined {first.address}:\d+ as .* \({second.address}\)")
            head.wait_ready().client.headers["Authorization"] = f"Bearer {KEY}"
            assert head.url.startswith(f"http://{first.address}:")
            assert_golden(head)
            head.wait_for(r"(?s)a trial all-reduce over 2 ranks ran at.*a rank's weights take")
            head.wait_for(rf"ssh -N -L (\d+):127.0.0.1:\1 \S*{first.address} ")

            token = head.run_dir / "ray_token"
            assert token.stat().st_mode & 0o077 == 0
            assert_kept_secret(token.read_text(), head, join)
            assert_kept_secret(KEY, head, join)
            assert [machine.packets_without_a_route() for machine in machines] == [0, 0]
            assert proxy.requests == []
            [far] = [rank for rank in head.status()["ranks"] if rank["node"] == second.address]
            assert psutil.Process(far["pid"]) in join.processes()

            with head.client.stream("POST", "/v1/completions", json=ENDLESS) as reply:
                lines = reply.iter_lines()
                next(lines)
                join.process.kill()
                killed_at = time.monotonic()
                assert f"rank {far['rank']} (pid {far['pid']} on {second.address})" in "".join(lines)
            assert time.monotonic() - killed_at < 10
            wait_until(lambda: not join.processes(), 10)
        assert head.finish() == 1
        assert f"node {second.address} is gone" in head.stderr
        assert (head.run_dir / "preflight.json").exists()
        assert not token.exists()


def test_a_node_that_is_lost_in_any_phase_can_be_joined_again(machines, tmp_path):
    first, second = machines
    orders = tmp_path / "orders"
    settings = "cluster.nodes=2", "supervision={node_timeout_s: 200, max_restarts: 9}"
    with sabotaged(orders, *settings, wrapper=first.wrapper) as head, first.network(), ThreadPoolExecutor(1) as pool:
        line = shlex.split(head.wait_for(r"kimi-launch (join .*)\n")[1])
        for phase in (*PHASES, None):
            with launched(*line, wrapper=second.wrapper) as join:
                if head.client is None:
                    head.wait_ready()
                wait_until(lambda: head.client.get("/health").status_code == 200, 200)
                assert_golden(head)
                if phase is None:
                    assert_drains_without_its_gcs(head, join)
                    return
                request = pool.submit(complete, head, cache_salt=arm(head, orders, "hang", phase))
                wait_until(lambda: not orders.exists())
                join.process.kill()
                reply = request.result(10)
                assert (reply.status_code, f"on {second.address})" in reply.text) == (503, True)


def test_a_node_may_stall_but_a_cut_cable_fails_the_requests(machines):
    first, second = machines
    settings = "--set", "cluster.nodes=2", "--set", "supervision.resume_requests=false"
    with launched("mini", *settings, wrapper=first.wrapper) as head, first.network():
        line = shlex.split(head.wait_for(r"kimi-launch (join .*)\n")[1])
        with launched(*line, wrapper=second.wrapper) as join:
            head.wait_ready()
            [raylet] = [process for process in join.processes() if process.name() == "raylet"]
            raylet.suspend()
            time.sleep(10)
            raylet.resume()
            assert_golden(head)
            assert head.status()["restarts"] == 0
            with head.client.stream("POST", "/v1/completions", json=ENDLESS) as reply:
                lines = reply.iter_lines()
                next(lines)
                second.ip("link set cable down")
                assert f"node {second.address} has stopped answering" in "".join(lines)


def test_a_join_needs_the_right_token_and_leaves_with_a_killed_launcher(machines):
    first, second = machines
    with (
        launched("mini", "--set", "tensor_parallel_size=4", "--set", "cluster.nodes=4", wrapper=first.wrapper) as head,
        launched("join", head.run_dir, "--node-address", "cable", wrapper=second.wrapper) as join,
    ):
        address = head.wait_for(r"kimi-launch join (\S+) ")[1]
        with launched("join", address, env={"RAY_AUTH_TOKEN": "another"}, wrapper=second.wrapper) as stranger:
            assert stranger.finish() == 1
            assert "refused the token" in stranger.stderr
        head.wait_for(rf"\({second.address}\) has joined")
        join.wait_for("joined")
        assert "raylet" in join.process_names()
        head.process.kill()
        assert join.finish() == 0
        wait_until(lambda: not head.processes())
