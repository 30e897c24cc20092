"""Faults in each phase of one real deployment, which must then give the golden answer again. The tests run in order."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import msgspec
import psutil
import pytest
import zmq

from tests.support.deployments.sabotage import GOLDEN, PHASES, arm, assert_golden, complete, sabotaged
from tests.support.deployments.server import is_alive, launched, wait_until

pytestmark = pytest.mark.ray

RESTARTS = 6


@pytest.fixture(scope="module")
def orders(tmp_path_factory):
    return tmp_path_factory.mktemp("sabotage") / "orders"


@pytest.fixture(scope="module")
def events():
    with zmq.Context.instance().socket(zmq.SUB) as socket:
        socket.subscribe(b"")
        socket.bind("tcp://127.0.0.1:*")
        yield socket


@pytest.fixture(scope="module")
def server(orders, events):
    supervision = f"supervision={{step_timeout_s: 5, max_restarts: {RESTARTS}}}"
    with sabotaged(
        orders, supervision, f"kv_events={{endpoint: '{events.last_endpoint.decode()}', bind: false}}"
    ) as launch:
        launch.wait_ready()
        events.poll(200)  # a bound socket subscribes to a new peer only once it is used
        yield launch


def ranks_of(server):
    return [psutil.Process(rank["pid"]) for rank in server.status()["ranks"]]


def assert_recovers(server, ranks, restarts):
    wait_until(lambda: server.client.get("/health").status_code == 200, 180)
    assert not any(map(is_alive, ranks))
    assert server.status()["restarts"] == restarts + 1
    assert_golden(server)


def test_a_paused_controller_does_not_blame_the_ranks(server):
    """The ranks are held until just after the controller is back, so that no output is there to excuse them."""
    [controller], ranks = psutil.Process(server.process.pid).children(), ranks_of(server)
    restarts = server.status()["restarts"]
    with server.client.stream("POST", "/v1/completions", json=GOLDEN | {"max_tokens": 110, "stream": True}) as reply:
        lines = reply.iter_lines()
        next(lines)
        ranks[0].suspend()
        assert server.status()["replicas"][0]["running"]
        controller.suspend()
        time.sleep(6)  # longer than its step_timeout_s
        controller.resume()
        time.sleep(1)
        ranks[0].resume()
        assert "error" not in "".join(lines)
    assert server.status()["restarts"] == restarts


@pytest.mark.parametrize("phase", PHASES)
def test_a_dead_rank_is_named_to_every_request_and_the_group_restarts(server, orders, events, phase):
    ranks, before = ranks_of(server), server.status()
    salt = arm(server, orders, "die", phase)
    with ThreadPoolExecutor(2) as pool:
        whole, streamed = (pool.submit(complete, server, cache_salt=salt, stream=stream) for stream in (False, True))
        replies = [whole.result(10), streamed.result(10), server.client.get("/health")]
    assert (replies[0].status_code, replies[2].status_code) == (503, 503)
    assert replies[1].status_code == 503 or replies[1].text.endswith("data: [DONE]\n\n")
    for reply in replies:
        assert f"rank 1 (pid {ranks[1].pid} on 127.0.0.1) died" in reply.text
    assert_recovers(server, ranks, before["restarts"])
    assert server.status()["replicas"][0]["served"] > before["replicas"][0]["served"]
    batches = [msgspec.msgpack.decode(events.recv_multipart()[2]) for _ in iter(lambda: events.poll(100), 0)]
    assert [batch[1] for batch in batches].count([{"type": "AllBlocksCleared"}]) == 1


@pytest.mark.parametrize(("fault", "phase"), [("hang", "prefill"), ("freeze", "decode"), ("hang", "transfer")])
def test_the_rank_that_is_behind_is_named_with_its_stack_and_the_group_restarts(server, orders, fault, phase):
    ranks, restarts = ranks_of(server), server.status()["restarts"]
    reply = complete(server, cache_salt=arm(server, orders, fault, phase))
    finding = f"is behind, in phase {phase}" if fault == "hang" else "does not answer"
    assert reply.status_code == 503
    assert f"rank 1 (pid {ranks[1].pid} on 127.0.0.1) {finding}" in reply.text
    assert "rank 0" not in reply.text
    assert_recovers(server, ranks, restarts)
    _, waiting, culprit = (server.run_dir / f"stacks-{restarts + 1}.txt").read_text().split("== rank ")
    assert "_enter" in waiting
    assert "stuck_here" in culprit or fault == "freeze"


@pytest.mark.parametrize("phase", PHASES)
def test_a_nan_fails_one_request_and_leaves_nothing_cached_and_repeats_turn_health_red(server, orders, phase):
    before = server.status()
    salt = arm(server, orders, "nan", phase)
    reply = complete(server, cache_salt=salt)
    assert (reply.status_code, "not finite" in reply.text) == (500, True)
    assert assert_golden(server, cache_salt=salt) == 0
    after, health = server.status(), server.client.get("/health")
    assert (after["restarts"], after["non_finite_failures"]) == (before["restarts"], before["non_finite_failures"] + 1)
    assert (health.status_code, "not finite" in health.text) == (
        (503, True) if after["non_finite_failures"] >= 3 else (200, False)
    )


def test_with_no_restart_left_the_launcher_exits_and_says_why(server):
    if server.status()["restarts"] < RESTARTS:
        pytest.skip("the tests above use up the restarts")
    ranks_of(server)[0].kill()
    assert server.finish() == 1
    assert f"{RESTARTS} restarts in an hour, and supervision.max_restarts is {RESTARTS}" in server.stderr


@pytest.mark.parametrize("phase", PHASES)
def test_not_even_a_frozen_rank_outlives_a_killed_launcher(orders, phase):
    with sabotaged(orders, "tensor_parallel_size=1") as launch, ThreadPoolExecutor(1) as pool:
        request = pool.submit(complete, launch, cache_salt=arm(launch.wait_ready(), orders, "freeze", phase))
        wait_until(lambda: not orders.exists())
        launch.process.kill()
        wait_until(lambda: not launch.processes())
        assert isinstance(request.exception(), httpx.TransportError) or request.result().status_code == 503


def test_a_signal_lets_requests_in_flight_end_and_takes_no_more():
    patient = "--set", "tensor_parallel_size=1", "--set", "supervision.drain_timeout_s=300"
    with launched("mini", *patient) as launch, ThreadPoolExecutor(1) as pool:
        request = pool.submit(assert_golden, launch.wait_ready(), max_tokens=150)
        wait_until(lambda: launch.status()["replicas"][0]["running"])
        launch.process.send_signal(signal.SIGTERM)
        wait_until(lambda: launch.client.get("/health").status_code == 503)
        assert "shutting down" in complete(launch).text
        request.result()
        assert launch.finish() == 0
