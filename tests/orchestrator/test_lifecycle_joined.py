"""Deployments on a Ray cluster that someone else started: two nodes, each with two GPUs that do not exist."""

import shutil
import subprocess
import sys

import psutil
import pytest

from kimi_launch.orchestrator.cluster.processes import end_session
from kimi_launch.orchestrator.cluster.ray_settings import make_scratch, private_environment, token_file
from tests.support.golden import text_cases
from tests.support.server import is_alive, launched, served, wait_until

pytestmark = pytest.mark.slow

CLUSTER = """
import sys
from ray.cluster_utils import Cluster

node = dict(num_cpus=1, num_gpus=2, object_store_memory=80 << 20, min_worker_port=0, max_worker_port=0)
cluster = Cluster(initialize_head=True, head_node_args=dict(node, include_dashboard=False))
cluster.add_node(**node)
print(cluster.address, flush=True)
sys.stdin.read()
"""

LEFTOVERS = """
import sys, ray
ray.init(sys.argv[1])
groups = [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
print(sum(node["Alive"] for node in ray.nodes()), groups, ray.util.list_named_actors(all_namespaces=True))
"""


class Cluster:
    def __init__(self, scratch):
        self.environment = private_environment(scratch)
        self.credentials = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(token_file(scratch))}
        self.process = subprocess.Popen(
            [sys.executable, "-c", CLUSTER],
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.address = self.process.stdout.readline().strip()
        self.flags = ["--ray-address", self.address]

    def is_as_it_was(self):
        command = [sys.executable, "-c", LEFTOVERS, self.address]
        return subprocess.check_output(command, env=self.environment, text=True, timeout=60) == "2 [] []\n"


@pytest.fixture(scope="module")
def cluster():
    scratch = make_scratch()
    cluster = Cluster(scratch)
    with cluster.process:
        yield cluster
        end_session(cluster.process.pid)
    shutil.rmtree(scratch)


def test_ranks_fill_one_node_after_the_other_and_only_they_go_at_the_end(cluster):
    overrides = "tensor_parallel_size=4", "cluster.nodes=2"
    case = min(text_cases("mini-k3").values(), key=lambda case: len(case["prompt"]))
    with served("mini", *overrides, arguments=cluster.flags, env=cluster.credentials) as server:
        ranks = [psutil.Process(rank["pid"]) for rank in server.status()["ranks"]]
        raylets = [rank.ppid() for rank in ranks]
        assert raylets[0] == raylets[1] != raylets[2] == raylets[3]
        body = {"prompt": case["prompt"], "max_tokens": 4, "temperature": 0, "return_token_ids": True}
        reply = server.client.post("/v1/completions", json=body).json()
        assert reply["choices"][0]["token_ids"] == case["greedy"][:4]
    wait_until(lambda: not any(map(is_alive, ranks)), 5)
    assert cluster.is_as_it_was()


def test_a_placement_that_cannot_be_met_is_refused_before_any_download(cluster):
    with launched("tep16_b200", *cluster.flags, env=cluster.credentials) as launch:
        assert launch.finish() == 1
        assert "needs 2 nodes with 8 GPUs" in launch.stderr
        assert "it has 2 nodes, with 2, 2 GPUs" in launch.stderr


def test_a_gpu_that_does_not_work_is_blamed_on_its_rank(cluster):
    arguments = "mini", "--gpu", "h100", "--set", "cluster.env={CUDA_VISIBLE_DEVICES: '98,99'}"
    with launched(*arguments, *cluster.flags, env=cluster.credentials) as launch:
        assert launch.finish() == 1
        assert "failed while connecting" in launch.stderr
        assert "Traceback" in (launch.run_dir / "rank-0.log").read_text()
    assert cluster.is_as_it_was()


def test_the_clusters_token_is_asked_for(cluster, tmp_path):
    with launched("mini", *cluster.flags, env={"HOME": str(tmp_path)}) as launch:
        assert launch.finish() == 1
        assert "RAY_AUTH_TOKEN_PATH" in launch.stderr


@pytest.mark.parametrize(("address", "refusal"), [("127.0.0.1:1", "no Ray cluster answers"), ("local", "HOST:PORT")])
def test_a_wrong_address_is_refused(address, refusal):
    with launched("mini", "--ray-address", address) as launch:
        assert launch.finish() == 1
        assert refusal in launch.stderr
