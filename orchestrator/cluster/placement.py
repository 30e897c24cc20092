"""This module reserves the hardware as a Ray placement group, and gives each rank its GPU on its node."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import ray
from ray.util.placement_group import PlacementGroup, placement_group

from kimi_launch.orchestrator.cluster.protocol import ResourceRequest
from kimi_launch.orchestrator.utils.text import counted
from kimi_launch.workers.spec.errors import LaunchError

# CPU ranks share whatever cores their node has, so they book only enough to be placed.
_CPU_SHARE = 0.01
_RESERVATION_TIMEOUT_S = 15


@dataclass(frozen=True)
class ActorLocation:
    """This is the node, process and GPU on which Ray started an actor."""

    address: str
    pid: int
    gpu: str | None  # an index or a UUID, as CUDA_VISIBLE_DEVICES takes them
    node_id: str = ""  # Ray's id for the node; several of its nodes may have one address
    started_at: float = 0.0  # this tells the process from a later one with the same pid


@dataclass(frozen=True)
class LocalPlacement:
    """This is a rank's position among its instance's ranks on its node, with the GPUs that they use."""

    local_rank: int
    local_world_size: int  # ranks of any instance on the node, this one included
    gpus: tuple[str, ...]  # the GPUs of its instance's ranks there, by local rank


@dataclass(frozen=True)
class BookedNode:
    """This is a node that has one of the reservation's bundles."""

    id: str  # Ray's
    address: str


def reserve(resources: ResourceRequest) -> PlacementGroup:
    """Reserves one bundle for each node, so that consecutive ranks, such as a stage's, share a node's fast links."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    require_capacity(resources, nodes)
    resource, amount = _bundle(resources)
    bundles = [{resource: amount}] * resources.nodes
    group: PlacementGroup = placement_group(bundles, strategy="STRICT_SPREAD", name="kimi-launch")
    if not group.wait(_RESERVATION_TIMEOUT_S):
        free = ray.available_resources().get(resource, 0)
        raise LaunchError(
            f"this recipe needs {_describe(resources)}, but other jobs hold them: "
            f"{free:g} {resource}s are free in the whole Ray cluster; stop one of those jobs, or add nodes"
        )
    return group


def booked_nodes(reservation: PlacementGroup) -> dict[int, BookedNode]:
    """Returns each bundle's node. The bundle of a lost node has none while it waits for another."""
    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
    bundles = ray.util.placement_group_table(reservation)["bundles_to_node_id"]
    return {bundle: BookedNode(node, addresses[node]) for bundle, node in bundles.items() if node in addresses}


def lost_nodes() -> list[str]:
    """Returns the addresses of the nodes that have died and not joined again."""
    dead, alive = (
        {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"] == live} for live in (False, True)
    )
    return sorted(dead - alive or dead)  # several nodes may have one address


def require_capacity(resources: ResourceRequest, nodes: Sequence[Mapping[str, float]]) -> None:
    """Refuses what Ray would wait for without end."""
    resource, amount = _bundle(resources)
    held = sorted((node.get(resource, 0) for node in nodes), reverse=True)
    short = resources.nodes - len([each for each in held if each >= amount])
    if short > 0:
        amounts = ", ".join(f"{each:g}" for each in held)
        raise LaunchError(
            f"this recipe needs {_describe(resources)}, and the Ray cluster is {counted(short, 'such node')} "
            f"short: it has {counted(len(held), 'node')}, with {amounts} {resource}s\n"
            "  add nodes with `ray start --address`, or change cluster.nodes or the layout"
        )


def assign_local_placements(locations: Sequence[ActorLocation], ranks_per_node: int) -> list[LocalPlacement]:
    """Gives a node's ranks its GPUs in ascending order, whichever of them Ray booked for which actor."""
    local_placements: list[LocalPlacement] = []
    for first in range(0, len(locations), ranks_per_node):
        booked = [location.gpu for location in locations[first : first + ranks_per_node] if location.gpu is not None]
        if len(set(booked)) < len(booked):
            raise LaunchError(
                f"the ranks on {locations[first].address} would share a GPU, since Ray gave them {', '.join(booked)}; "
                "take CUDA_VISIBLE_DEVICES out of cluster.env, and set it for the launcher or the join instead"
            )
        gpus = tuple(sorted(booked, key=lambda gpu: (len(gpu), gpu)))  # "10" comes after "9"
        local_placements += [LocalPlacement(local_rank, ranks_per_node, gpus) for local_rank in range(ranks_per_node)]
    return local_placements


def _bundle(resources: ResourceRequest) -> tuple[str, float]:
    return ("GPU", resources.ranks_per_node) if resources.on_gpu else ("CPU", _CPU_SHARE)


def _describe(resources: ResourceRequest) -> str:
    each = counted(resources.ranks_per_node, "GPU") if resources.on_gpu else "a CPU"
    return f"{counted(resources.nodes, 'node')} with {each}"
