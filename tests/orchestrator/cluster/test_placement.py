import pytest

from kimi_launch import LaunchError
from kimi_launch.orchestrator.cluster.machine import usable_cores
from kimi_launch.orchestrator.cluster.placement import Seat, Site, assign_seats, require_capacity
from kimi_launch.orchestrator.cluster.protocol import Demand
from kimi_launch.orchestrator.node.rank_env import rank_environment


def test_a_nodes_ranks_take_its_gpus_in_order():
    booked = {"a": ["10", "2", "9"], "b": ["1", "0", "2"]}
    sites = [Site(node, 0, gpu) for node, gpus in booked.items() for gpu in gpus]
    seats = assign_seats(sites, ranks_per_node=3)
    assert [seat.gpus[seat.local_rank] for seat in seats] == ["2", "9", "10", "0", "1", "2"]


def test_two_ranks_never_share_a_gpu():
    with pytest.raises(LaunchError, match=r"would share a GPU, since Ray gave them 5, 5; take CUDA_VISIBLE_DEVICES"):
        assign_seats([Site("a", 0, "5"), Site("a", 1, "5")], ranks_per_node=2)


def test_a_rank_sees_all_of_its_nodes_gpus_and_a_cpu_rank_none():
    def visible(seat):
        return rank_environment(seat, "127.0.0.1", {"CUDA_VISIBLE_DEVICES": "0"}, {})["CUDA_VISIBLE_DEVICES"]

    assert visible(Seat(1, 2, ("4", "5"))) == "4,5"
    assert visible(Seat(1, 2, ())) == ""


def test_ranks_share_the_cores_unless_the_recipe_says_otherwise():
    def threads(neighbours, cluster_env):
        environment = rank_environment(Seat(0, neighbours, ()), "127.0.0.1", {"OMP_NUM_THREADS": "1"}, cluster_env)
        return int(environment["OMP_NUM_THREADS"])

    assert threads(1, {}) == usable_cores()
    assert threads(usable_cores() + 1, {}) == 1
    assert threads(1, {"OMP_NUM_THREADS": "77"}) == 77


def test_the_interface_follows_the_address_unless_it_was_chosen():
    environment = rank_environment(Seat(0, 1, ()), "127.0.0.2", {"NCCL_SOCKET_IFNAME": "ib0"}, {})
    assert environment["GLOO_SOCKET_IFNAME"].startswith("lo")
    assert "NCCL_SOCKET_IFNAME" not in environment


def test_enough_gpus_on_the_wrong_nodes_are_refused():
    demand = Demand("b200", nodes=2, ranks_per_node=8)
    require_capacity(demand, [{"GPU": 8}, {"CPU": 4}, {"GPU": 8}])
    with pytest.raises(LaunchError, match=r"2 nodes with 8 GPUs.* 1 such node short.* 8, 4, 4 GPUs"):
        require_capacity(demand, [{"GPU": 4}, {"GPU": 8}, {"GPU": 4}])


def test_nodes_without_a_cpu_to_book_are_refused():
    with pytest.raises(LaunchError, match=r"2 nodes with a CPU.* 1 such node short.* 4, 0 CPUs"):
        require_capacity(Demand("cpu", nodes=2, ranks_per_node=1), [{"CPU": 4}, {"GPU": 8}])
