"""Ranks are killed under real deployments whose clients must notice nothing. Each deployment's tests run in order."""

import gzip
import json
import os
import shlex
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from kimi_launch.orchestrator.hub.models import local_folder
from kimi_launch.workers.spec.model_config import read_config
from tests.support.chats import WEATHER, gathered
from tests.support.deployments.networks import two_machines
from tests.support.deployments.sabotage import complete, give_order, sabotaged
from tests.support.deployments.server import COMMAND, is_alive, launched, wait_until
from tests.support.drafters import drafter_config, write_drafter
from tests.support.golden import LOGIT_TOLERANCE, MODELS, text_cases
from tests.support.images import FOLDER, TWO_IMAGES, data_url
from tests.support.protocols import as_messages, as_responses, response_said

pytestmark = pytest.mark.ray

TOLD = {"messages": [{"role": "user", "content": "Repeat: the river is cold and the road is long"}], "max_tokens": 96}
CALLED = {"messages": [{"role": "user", "content": "What is the weather in Paris?"}], "tools": [WEATHER]}
SAMPLED = {"temperature": 1.5, "seed": 7}
STREAMS = [
    ("chat/completions", TOLD | {"temperature": 0, "stop": ["road"]}),
    ("chat/completions", TOLD | SAMPLED | {"frequency_penalty": 0.8, "repetition_penalty": 1.2}),
    ("chat/completions", CALLED | SAMPLED | {"tool_choice": "required", "max_tokens": 200}),
    ("messages", as_messages(TOLD) | {"temperature": 0}),
    ("messages", as_messages(TOLD) | {"temperature": 1, "seed": 7}),
    ("responses", as_responses(TOLD) | {"temperature": 0}),
    ("responses", as_responses(TOLD) | SAMPLED),
]
NANO = "max_seq_len=1024", "kv_cache_config.max_tokens=1024", "max_num_tokens=48", "supervision.max_restarts=9"


def answer(server, route, body, **fields):
    """Returns what a stream said, why it ended, and its counts of tokens."""
    usage = {"stream_options": {"include_usage": True}} if route == "chat/completions" else {}
    reply = server.client.post(f"/v1/{route}", json=body | usage | fields | {"stream": True}).raise_for_status()
    lines = (line.removeprefix("data: ") for line in reply.text.splitlines() if line.startswith("data: {"))
    *events, last = map(json.loads, lines)
    if route == "chat/completions":
        choices = [choice for event in events for choice in event["choices"]]
        said, counts = gathered(choice["delta"] for choice in choices), last["usage"]
        return said, choices[-1]["finish_reason"], counts["prompt_tokens"], counts["completion_tokens"]
    if route == "messages":
        assert last["type"] == "message_stop", last
        deltas = [event["delta"] for event in events if event["type"] == "content_block_delta"]
        said = "".join(delta.get("text") or delta.get("thinking") or "" for delta in deltas)
        return said, events[-1]["delta"]["stop_reason"], events[-1]["usage"]["output_tokens"]
    said, response = "".join(event.get("delta", "") for event in events), last["response"]
    return said, response_said(response["output"]), response["status"], response["usage"]["output_tokens"]


def answers(server, salt):
    with ThreadPoolExecutor(len(STREAMS)) as pool:
        return list(pool.map(lambda stream: answer(server, *stream, cache_salt=salt), STREAMS))


def states(server):
    return [instance["state"] for instance in server.status()["instances"]]


def wait_until_all_serve(server):
    wait_until(lambda: set(states(server)) == {"serving"}, 180)


def assert_unnoticed(server, orders, expected, fault, phase, rank=-1):
    """All streams give their answers, although a rank meets the fault, and its instance restarts."""
    salt, before = f"{fault} in {phase}", server.status()
    if phase == "transfer":  # The prompts are pushed to the host, and the fault comes as one is restored.
        answers(server, salt)
        fillers = [[token] * 1000 for token in range(len(before["replicas"]))]
        complete(server, prompt=fillers, max_tokens=1).raise_for_status()
    give_order(orders, fault, phase, rank, passes=12 if phase == "decode" else 0)
    assert answers(server, salt) == expected
    assert not orders.exists()
    wait_until(lambda: server.status()["restarts"] > before["restarts"])
    wait_until_all_serve(server)
    after = server.status()
    assert after["restarts"] == before["restarts"] + 1
    assert sum(after[count] - before[count] for count in ("resumed_requests", "failed_handovers")) > 0


def restart(server, *arguments):
    return subprocess.run([*COMMAND, "restart", server.url, *arguments], capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def orders(tmp_path_factory):
    return tmp_path_factory.mktemp("sabotage") / "orders"


class TestOneInstance:
    @pytest.fixture(scope="class")
    @staticmethod
    def checkpoint(tmp_path_factory):
        return shutil.copytree(local_folder("nano-k3"), tmp_path_factory.mktemp("model") / "nano")

    @pytest.fixture(scope="class")
    @staticmethod
    def server(orders, checkpoint):
        with sabotaged(orders, f"model={checkpoint}", *NANO, resuming=True) as launch:
            launch.expected = answers(launch.wait_ready(), "undisturbed")
            checkpoint.rename(checkpoint.with_name("away"))
            yield launch

    @pytest.mark.parametrize(("phase", "rank"), [("prefill", 1), ("decode", 0), ("transfer", 1)])
    def test_requests_go_on_after_a_restart_that_has_no_checkpoint(self, server, orders, phase, rank):
        holders = [each["holder_pid"] for each in server.status()["ranks"]]
        assert_unnoticed(server, orders, server.expected, "die", phase, rank)
        ranks = server.status()["ranks"]
        assert [(each["holder_pid"], each["mapped_weights"]) for each in ranks] == [(pid, True) for pid in holders]

    def test_ray_s_lesser_processes_may_die(self, server):
        """The restarts of the later tests need the runtime-env agent."""
        agents, restarts = server.ray_agents(), server.status()["restarts"]
        assert len(agents) == 2
        for process in *agents, *server.running("log_monitor.py"):
            process.kill()
        server.wait_for(r"Ray's log_monitor \(pid \d+\) was killed: Killed; the launch goes on")
        wait_until(lambda: len(set(server.ray_agents()) - set(agents)) == 2)
        assert complete(server).status_code == 200
        assert server.status()["restarts"] == restarts

    def test_the_host_tier_outlives_a_follower_but_not_its_leader(self, server):
        def cached_after_killing(rank):
            first = complete(server, prompt=[5] * 600, cache_salt=str(rank), logprobs=0)
            for token in (6, 7):  # The first may leave a page of it on the device.
                complete(server, prompt=[token] * 1000, cache_salt=str(rank)).raise_for_status()
            restarts = server.status()["restarts"]
            os.kill(server.status()["ranks"][rank]["pid"], signal.SIGKILL)
            wait_until(lambda: server.status()["restarts"] > restarts)
            again = complete(server, prompt=[5] * 600, cache_salt=str(rank), logprobs=0).raise_for_status().json()
            scores = [each["choices"][0]["logprobs"]["token_logprobs"] for each in (again, first.json())]
            assert scores[0] == pytest.approx(scores[1], abs=LOGIT_TOLERANCE)
            return again["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert [cached_after_killing(rank) for rank in (1, 0)] == [592, 0]

    def test_only_a_lost_holder_s_share_is_read_again_and_a_planned_restart_keeps_the_cache(self, server, checkpoint):
        before = server.status()
        os.kill(before["ranks"][1]["holder_pid"], signal.SIGKILL)
        refused = server.client.post("/restart")
        assert (refused.status_code, f"cannot read {checkpoint}/" in refused.text) == (409, True)
        os.kill(before["ranks"][1]["pid"], signal.SIGKILL)
        server.wait_for(f"the restart waits for the model's files: cannot read {checkpoint}/")
        assert "waits for the model's files" in server.client.get("/health").text
        checkpoint.with_name("away").rename(checkpoint)
        wait_until_all_serve(server)
        assert server.status()["restarts"] == before["restarts"] + 1
        assert [rank["mapped_weights"] for rank in server.status()["ranks"]] == [True, False]
        assert "rank 1 has lost its holder" in server.stderr
        assert answers(server, "after the load") == server.expected
        complete(server, prompt=[7] * 100).raise_for_status()
        shard = min(checkpoint.glob("*.safetensors"))
        shard.write_bytes(shard.read_bytes()[:-8] + b"changed!")  # With all holders alive, nothing reads it.
        assert restart(server).stdout == "restarted 1 instance\n"
        assert complete(server, prompt=[7] * 100).json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 96

    def test_a_changed_shard_is_refused_by_name_once_it_must_be_read(self, server, checkpoint):
        rank, finding = server.status()["ranks"][0], f"{min(checkpoint.glob('*.safetensors'))} has changed"
        os.kill(rank["holder_pid"], signal.SIGKILL)
        refused = server.client.post("/restart")
        assert (refused.status_code, finding in refused.text) == (409, True)
        assert complete(server).status_code == 200
        os.kill(rank["pid"], signal.SIGKILL)
        assert server.finish() == 1
        assert f"kimi-launch: {finding}" in server.stderr


class TestTwoInstances:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(orders):
        settings = "model=nano-k3", "instances=2", "tensor_parallel_size=1", *NANO, "supervision.max_restarts=3"
        with sabotaged(orders, *settings, resuming=True) as launch:
            launch.expected = answers(launch.wait_ready(), "undisturbed")
            yield launch

    @pytest.mark.parametrize("phase", ["prefill", "decode", "transfer"])
    def test_requests_go_on_at_the_other(self, server, orders, phase):
        before = {rank["pid"] for rank in server.status()["ranks"]}
        assert_unnoticed(server, orders, server.expected, "die", phase)
        assert len(before & {rank["pid"] for rank in server.status()["ranks"]}) == 1

    def test_a_rolling_restart_under_load_loses_nothing(self, server):
        def keep_asking():
            while not done.is_set():
                assert answers(server, "rolling") == server.expected
                assert server.client.get("/health").status_code == 200

        done, before = threading.Event(), server.status()
        with ThreadPoolExecutor(1) as pool:
            load = pool.submit(keep_asking)
            try:
                result = restart(server)
            finally:
                done.set()
        load.result()
        assert (result.returncode, result.stdout) == (0, "restarted 2 instances\n")
        assert "instance 0 is restarting" in result.stderr
        for earlier, later in zip(before["instances"], server.status()["instances"], strict=True):
            assert (later["restarts"], later["state"]) == (earlier["restarts"] + 1, "serving")
        refused = restart(server, "--instance", "2")
        assert (refused.returncode, "numbered from 0 to 1" in refused.stderr) == (1, True)

    def test_an_instance_that_is_gone_for_good_leaves_the_other_and_can_be_brought_back(self, server):
        index = max(server.status()["instances"], key=lambda each: each["restarts"])["instance"]
        while states(server)[index] != "failed":
            rank = server.status()["ranks"][index]
            holder = psutil.Process(rank["holder_pid"])
            os.kill(rank["pid"], signal.SIGKILL)
            wait_until(lambda: states(server)[index] != "serving")
            wait_until(lambda: states(server)[index] != "restarting", 180)
        wait_until(lambda: not is_alive(holder))
        assert server.client.get("/health").status_code == 200
        assert answers(server, "alone") == server.expected
        assert restart(server, "--instance", str(index)).returncode == 0
        assert states(server) == ["serving", "serving"]

    def test_nothing_outlives_a_killed_launcher(self, server):
        assert {rank["holder_pid"] for rank in server.status()["ranks"]} <= {each.pid for each in server.processes()}
        server.process.kill()
        wait_until(lambda: not server.processes())


class TestPrefillApart:
    """The prefill side is on the second of two machines, or on the first, as Ray chooses."""

    @pytest.fixture(scope="class")
    @staticmethod
    def server(orders, tmp_path_factory):
        drafter = tmp_path_factory.mktemp("drafter")
        write_drafter(drafter_config(read_config(MODELS["mini-k3"])), drafter)
        sides = "prefill: {tensor_parallel_size: 1, pipeline_parallel_size: 2}, decode: {enable_attention_dp: true}"
        settings = (
            f"model={MODELS['mini-k3']}",
            "cluster.nodes=2",
            f"disaggregation={{{sides}, min_remote_tokens: 16, transport: nixl}}",
            f"speculative_config={{decoding_type: DSpark, max_draft_len: 3, speculative_model: {drafter}}}",
            "cluster.env.UCX_TLS=tcp",  # or it would see that the two machines share their memory
            "supervision.node_timeout_s=1",
        )
        with (
            pytest.MonkeyPatch.context() as patch,
            two_machines() as (first, second),
            first.network(),
        ):
            patch.delenv("SLURM_JOB_ID", raising=False)
            with sabotaged(orders, *settings, wrapper=first.wrapper_for_ucx, resuming=True) as head:
                line = shlex.split(head.wait_for(r"kimi-launch (join .*)\n")[1])
                with launched(*line, wrapper=second.wrapper_for_ucx) as head.join:
                    head.far_address = second.address
                    yield head.wait_ready()

    @staticmethod
    def assert_golden(server, cases, **fields):
        prompts = [case["prompt"] for case in cases]
        reply = complete(server, prompt=prompts, max_tokens=16, logprobs=0, **fields).raise_for_status().json()
        for choice, case in zip(reply["choices"], cases, strict=True):
            assert choice["token_ids"] == case["greedy"]
            assert choice["logprobs"]["token_logprobs"] == pytest.approx(case["logprobs"], abs=LOGIT_TOLERANCE)

    def test_golden_answers_cross_the_cable(self, server):
        cases, status = text_cases("mini-k3"), server.status()
        assert [(each["role"], each["layout"]) for each in status["instances"]] == [
            ("prefill", "PP2"),
            ("decode", "DEP2"),
        ]
        assert len({(rank["instance"], rank["node"]) for rank in status["ranks"]}) == 2
        assert len({rank["node"] for rank in status["ranks"]}) == 2
        assert "over NIXL" in server.stderr, server.logs()
        self.assert_golden(server, [cases[name] for name in ("len3", "len17", "len63", "len200")])
        images = [data_url((FOLDER / name).read_bytes()) for name in TWO_IMAGES["images"]]
        self.assert_golden(server, [TWO_IMAGES], image_data=images)
        status = server.status()
        assert (status["handed_over_requests"], status["failed_handovers"]) == (4, 0)
        assert status["speculation"]["drafted_tokens"]

    def test_a_profile_ends_by_itself_or_on_request_and_changes_no_answer(self, server):
        def post(route, **fields):
            return server.client.post(route, json=fields).raise_for_status().json()

        case = text_cases("mini-k3")["len63"]
        files = post("/start_profile", num_steps=1)["files"]  # The prefill side then falls idle.
        assert server.client.post("/start_profile").status_code == 409
        self.assert_golden(server, [case], cache_salt="profiled")
        wait_until(lambda: all(map(os.path.exists, files)), 120)
        assert post("/stop_profile") == {"success": True, "files": files, "failures": []}
        assert [Path(each).parents[2] for each in files] == [server.run_dir] * 4
        for path in files:
            events = json.loads(gzip.decompress(Path(path).read_bytes()))["traceEvents"]
            assert any(event["name"].startswith("aten::") for event in events)

        post("/start_profile")
        assert post("/stop_profile") == {"success": True, "files": [], "failures": []}

        unwritable, written = post("/start_profile", instance=0, num_steps=100)["files"]
        os.mkdir(unwritable)
        self.assert_golden(server, [case], cache_salt="stopped early")
        result = post("/stop_profile")
        assert (result["success"], result["files"]) == (False, [written])
        assert "Is a directory" in result["failures"][0]
        self.assert_golden(server, [case], cache_salt="afterwards")
        assert server.status()["restarts"] == 0

    @pytest.mark.parametrize("victim", ["prefill", "decode"])
    def test_a_rank_of_either_side_is_killed_in_a_handover(self, server, orders, victim):
        case, before = text_cases("mini-k3")["len200"], server.status()
        give_order(orders, before["ranks"][1]["pid"] if victim == "prefill" else "die", "handover", rank=0)
        for attempt in range(2):  # The replicas take turns, and only the first has the order.
            self.assert_golden(server, [case], cache_salt=f"{victim} {attempt}")
        wait_until(lambda: server.status()["restarts"] > before["restarts"])
        wait_until_all_serve(server)
        handed_over = server.status()["handed_over_requests"]
        self.assert_golden(server, [case], cache_salt=f"{victim} again")
        assert server.status()["handed_over_requests"] == handed_over + 1

    def test_the_side_that_is_left_serves_alone_and_can_still_restart(self, server):
        [lost] = {rank["instance"] for rank in server.status()["ranks"] if rank["node"] == server.far_address}
        server.join.process.kill()
        wait_until(lambda: states(server)[lost] == "failed", 60)
        assert server.client.post("/restart").raise_for_status().json()["restarted"] == [1 - lost]
        self.assert_golden(server, [text_cases("mini-k3")["len200"]], cache_salt="alone")
