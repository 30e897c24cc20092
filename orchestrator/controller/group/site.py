"""An instance's site is its share of the reservation, on which each of its starts makes its actors."""

import asyncio
from collections.abc import Sequence
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from kimi_launch.orchestrator.cluster.placement import (
    ActorLocation,
    LocalPlacement,
    assign_local_placements,
    booked_nodes,
)
from kimi_launch.orchestrator.cluster.protocol import ControllerArgs
from kimi_launch.orchestrator.cluster.ray_env import NO_DNS
from kimi_launch.orchestrator.controller.group.model_files import ModelFiles
from kimi_launch.orchestrator.node.actor import CONCURRENCY_GROUPS, RankActor
from kimi_launch.orchestrator.node.holder import HolderActor
from kimi_launch.orchestrator.preflight.deployment_config import InstanceConfig


class Site:
    """A site knows an instance's bundles and GPUs, which stay the same from one start to the next."""

    def __init__(
        self,
        controller_args: ControllerArgs,
        config: InstanceConfig,
        reservation: PlacementGroup,
        bundles: list[int],
        files: ModelFiles,
    ) -> None:
        """`bundles` has one for each of the instance's nodes."""
        self.controller_args, self.config, self.files = controller_args, config, files
        self.is_alone = len(config.ranks) == controller_args.resources.ranks
        self.ranks_per_node = len(config.ranks) // len(bundles)
        self._reservation, self._bundles = reservation, bundles
        self._gpus_by_node: dict[str, tuple[str, ...]] = {}

    async def booked_addresses(self) -> list[str | None]:
        """Returns the address of each rank's node, or None while the bundle of a lost node waits for another."""
        booked = await asyncio.to_thread(booked_nodes, self._reservation)
        nodes = (booked.get(bundle) for bundle in self._bundles for _ in range(self.ranks_per_node))
        return [node.address if node else None for node in nodes]

    def local_placements(self, locations: Sequence[ActorLocation]) -> list[LocalPlacement]:
        """Instances that share a node keep their first GPUs, where their holders' weights are, whatever Ray books."""
        node_ranks = self.controller_args.resources.ranks_per_node
        placements = assign_local_placements(locations, self.ranks_per_node)
        return [
            LocalPlacement(each.local_rank, node_ranks, self._gpus_by_node.setdefault(location.node_id, each.gpus))
            for each, location in zip(placements, locations, strict=True)
        ]

    def create_rank(self, index: int) -> Any:
        rank, remote = self.config.ranks[index], _remote(concurrency_groups=CONCURRENCY_GROUPS)
        on_private_ray = {"HOME": self.controller_args.home, **NO_DNS}  # Such a Ray has a home of its own.
        environment = {
            "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",  # or Ray would hide the node's other GPUs
            **(on_private_ray if self.controller_args.ray_address is None else {}),
            **self.config.recipe.cluster.env,
        }
        num_gpus = int(self.controller_args.resources.on_gpu)
        options = self._options(index, environment) | {"name": f"rank-{rank}", "num_gpus": num_gpus}
        log = self.controller_args.run_folder.rank_log(rank)
        return remote(RankActor).options(**options).remote(self.config.settings, index, log, self._rank_name(index))

    def create_holder(self, index: int) -> Any:
        """A holder has no name, since Ray frees a dead actor's only some time later.

        It gets only the variable that may be needed to import it, as a worker with any of its own imports Ray twice.
        """
        environment = {name: value for name, value in self.config.recipe.cluster.env.items() if name == "PYTHONPATH"}
        return _remote(HolderActor).options(**self._options(index, environment)).remote(self._rank_name(index))

    def _rank_name(self, index: int) -> str:
        settings = self.config.settings
        name = f"{settings.parallel_config.name} rank {self.config.ranks[index]}"
        role = "" if settings.role == "both" else f"{settings.role} "
        return name if self.is_alone else f"{role}instance {self.config.index}, {name}"

    def _options(self, index: int, environment: dict[str, str]) -> dict[str, Any]:
        strategy = PlacementGroupSchedulingStrategy(self._reservation, self._bundles[index // self.ranks_per_node])
        runtime_env = {"env_vars": environment} if environment else None
        return {"num_cpus": 0, "runtime_env": runtime_env, "scheduling_strategy": strategy}


_remote: Any = ray.remote  # Its overloads leave out concurrency groups.
