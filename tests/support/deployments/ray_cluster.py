"""A real Ray cluster that a launch did not start, with GPUs that do not exist."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

from kimi_launch.orchestrator.cluster.ray_env import make_scratch, private_environment, token_file
from kimi_launch.orchestrator.utils.processes import end_session

CLUSTER = """
import sys
from ray.cluster_utils import Cluster

node = dict(num_cpus=1, num_gpus=2, object_store_memory=80 << 20, min_worker_port=0, max_worker_port=0)
cluster = Cluster(initialize_head=True, head_node_args=dict(node, include_dashboard=False))
for _ in range(int(sys.argv[1]) - 1):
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
    def __init__(self, scratch, nodes):
        self.nodes = nodes
        self.environment = private_environment(scratch)
        self.credentials = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(token_file(scratch))}
        self.process = subprocess.Popen(
            [sys.executable, "-c", CLUSTER, str(nodes)],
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
        return subprocess.check_output(command, env=self.environment, text=True, timeout=60) == f"{self.nodes} [] []\n"


@contextmanager
def ray_cluster(nodes):
    assert "RAY_RUNTIME_ENV_HOOK" not in os.environ, "this test needs the `ray` marker"
    scratch = make_scratch()
    cluster = Cluster(scratch, nodes)
    with cluster.process:
        try:
            yield cluster
        finally:
            end_session(cluster.process.pid)
    shutil.rmtree(scratch)
