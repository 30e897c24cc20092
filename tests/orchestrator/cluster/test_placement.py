import pytest

from kimi_launch import LaunchError
from kimi_launch.orchestrator.cluster.machine import usable_cores
from kimi_launch.orchestrator.cluster.placement import (
    ActorLocation,
    LocalPlacement,
    assign_local_placements,
    require_capacity,
)
from kimi_launch.orchestrator.cluster.protocol import ResourceRequest
from kimi_launch.orchestrator.node.rank_env import rank_environment


def test_a_nodes_ranks_take_its_gpus_in_order():
    booked = {"a": ["10", "2", "9"], "b": ["1", "0", "2"]}
    sites = [ActorLocation(node, 0, gpu) for node, gpus in booked.items() for gpu in gpus]
    local_placements = assign_local_placements(sites, ranks_per_node=3)
    assert [local_placement.gpus[local_placement.local_rank] for local_placement in local_placements] == [
        "2",
        "9",
        "10",
        "0",
        "1",
        "2",
    ]


def test_two_ranks_never_share_a_gpu():
    with pytest.raises(LaunchError, match=r"would share a GPU, since Ray gave them 5, 5; take CUDA_VISIBLE_DEVICES"):
        assign_local_placements([ActorLocation("a", 0, "5"), ActorLocation("a", 1, "5")], ranks_per_node=2)


def test_a_rank_sees_all_of_its_nodes_gpus_and_a_cpu_rank_none():
    def visible(local_placement):
        return rank_environment(local_placement, "127.0.0.1", {"CUDA_VISIBLE_DEVICES": "0"}, {})["CUDA_VISIBLE_DEVICES"]

    assert visible(LocalPlacement(1, 2, ("4", "5"))) == "4,5"
    assert visible(LocalPlacement(1, 2, ())) == ""


def test_ranks_share_the_cores_unless_the_recipe_says_otherwise():
    def threads(neighbours, cluster_env):
        environment = rank_environment(
            LocalPlacement(0, neighbours, ()), "127.0.0.1", {"OMP_NUM_THREADS": "1"}, cluster_env
        )
        return int(environment["OMP_NUM_THREADS"])

    assert threads(1, {}) == usable_cores()
    assert threads(usable_cores() + 1, {}) == 1
    assert threads(1, {"OMP_NUM_THREADS": "77"}) == 77


def test_idle_threads_soon_sleep_unless_the_operator_has_chosen():
    def spins(inherited):
        return rank_environment(LocalPlacement(0, 1, ()), "127.0.0.1", inherited, {}).get("GOMP_SPINCOUNT")

    assert int(spins({})) <= 1000
    assert spins({"OMP_WAIT_POLICY": "ACTIVE"}) is spins({"GOMP_SPINCOUNT": "5"}) is None


def test_the_interface_follows_the_address_unless_it_was_chosen():
    environment = rank_environment(LocalPlacement(0, 1, ()), "127.0.0.2", {"NCCL_SOCKET_IFNAME": "ib0"}, {})
    assert environment["GLOO_SOCKET_IFNAME"].startswith("lo")
    assert "NCCL_SOCKET_IFNAME" not in environment


def test_enough_gpus_on_the_wrong_nodes_are_refused():
    demand = ResourceRequest("b200", nodes=2, ranks_per_node=8)
    require_capacity(demand, [{"GPU": 8}, {"CPU": 4}, {"GPU": 8}])
    with pytest.raises(LaunchError, match=r"2 nodes with 8 GPUs.* 1 such node short.* 8, 4, 4 GPUs"):
        require_capacity(demand, [{"GPU": 4}, {"GPU": 8}, {"GPU": 4}])


def test_nodes_without_a_cpu_to_book_are_refused():
    with pytest.raises(LaunchError, match=r"2 nodes with a CPU.* 1 such node short.* 4, 0 CPUs"):
        require_capacity(ResourceRequest("cpu", nodes=2, ranks_per_node=1), [{"CPU": 4}, {"GPU": 8}])
