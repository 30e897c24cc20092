"""Deployments on a Ray cluster that someone else started: two nodes, each with two GPUs that do not exist."""

import re
import shutil

import psutil
import pytest

from tests.support.deployments.packages import write_libcuda
from tests.support.deployments.ray_cluster import ray_cluster
from tests.support.deployments.server import is_alive, launched, served, wait_until
from tests.support.golden import ROOT, text_cases

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster(nodes=2) as cluster:
        yield cluster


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


def test_gpu_nodes_without_a_compiler_are_refused_before_the_ranks_connect(cluster, tmp_path):
    for tool in ("bash", "tee"):  # that a rank is started with
        (tmp_path / tool).symlink_to(shutil.which(tool))
    settings = "tensor_parallel_size=4", "cluster.nodes=2", f"cluster.env={{PATH: {tmp_path}}}"
    arguments = [word for setting in settings for word in ("--set", setting)]
    with launched("mini", "--gpu", "h200", *arguments, *cluster.flags, env=cluster.credentials) as launch:
        assert launch.finish() == 1
        assert re.search(r"C compiler, on \S+ \S+, \S+ \S+: neither gcc nor clang.*\n +install gcc", launch.stderr)
        assert "connecting" not in launch.stderr
    assert cluster.is_as_it_was()


def test_a_placement_that_cannot_be_met_is_refused_before_any_download(cluster):
    with launched("tep16_b200", *cluster.flags, env=cluster.credentials) as launch:
        assert launch.finish() == 1
        assert "needs 2 nodes with 8 GPUs" in launch.stderr
        assert "it has 2 nodes, with 2, 2 GPUs" in launch.stderr


def test_a_gpu_that_does_not_work_is_blamed_on_its_rank(cluster, tmp_path):
    """The node seems to have a driver and a CUDA build of torch, so its checks pass."""
    cuda_build = "from kimi_launch.workers.spec import stack\nstack.torch_cuda_version = lambda: '13.0'\n"
    (write_libcuda(tmp_path, 13000) / "sitecustomize.py").write_text(cuda_build)
    env = {"CUDA_VISIBLE_DEVICES": "98,99", "LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": f"{tmp_path}:{ROOT}/src"}
    arguments = "mini", "--gpu", "h100", "--set", f"cluster.env={env}"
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
