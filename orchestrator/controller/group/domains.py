"""This module gives each instance its nodes, within one NVLink domain where the reservation allows that."""

import asyncio
import subprocess
from collections.abc import Callable, Sequence

from ray.util.placement_group import PlacementGroup

from kimi_launch.orchestrator.cluster.placement import booked_nodes
from kimi_launch.orchestrator.cluster.protocol import ControllerArgs, Notice
from kimi_launch.orchestrator.controller.group import node_ops
from kimi_launch.orchestrator.controller.group.model_files import ModelFiles
from kimi_launch.orchestrator.controller.group.site import Site
from kimi_launch.orchestrator.preflight.deployment_config import InstanceConfig

_QUERY_TIMEOUT_S = 20


async def make_sites(
    controller_args: ControllerArgs,
    instances: Sequence[InstanceConfig],
    reservation: PlacementGroup,
    tell: Callable[[Notice], None],
) -> list[Site]:
    resources, gpu = controller_args.resources, instances[0].budget.gpu
    wanted = [sorted({rank // resources.ranks_per_node for rank in each.ranks}) for each in instances]
    bundle_of = list(range(resources.nodes))
    if gpu and gpu.nvlink_domain > gpu.per_node and len(instances) > 1:
        booked = await asyncio.to_thread(booked_nodes, reservation)
        queries = (node_ops.on_node(booked[bundle].id, _QUERY_TIMEOUT_S, nvlink_domain) for bundle in bundle_of)
        domains = [domain or "" for domain in await asyncio.gather(*queries)]
        bundle_of = share_out(domains, wanted)
        for instance, nodes in zip(instances, wanted, strict=True):
            if (count := len({domains[bundle_of[node]] for node in nodes})) > 1:
                tell(
                    Notice(
                        f"instance {instance.index} spans {count} NVLink domains, as none had {len(nodes)} nodes left"
                    )
                )
    settings = {each.settings.role: each.settings for each in instances}  # Only one side may have the drafter.
    files = {role: await asyncio.to_thread(ModelFiles, each) for role, each in settings.items()}
    return [
        Site(controller_args, instance, reservation, [bundle_of[node] for node in nodes], files[instance.settings.role])
        for instance, nodes in zip(instances, wanted, strict=True)
    ]


def share_out(domains: Sequence[str], wanted: Sequence[Sequence[int]]) -> list[int]:
    """Returns a bundle for each node number, given each bundle's domain and each instance's node numbers.

    The largest instances choose first, and take the domain that fits them most tightly. Those that fit none come last.
    """
    free = {domain: [bundle for bundle, each in enumerate(domains) if each == domain] for domain in domains}
    bundle_of, straddling = dict[int, int](), list[int]()
    for nodes in sorted(dict.fromkeys(map(tuple, wanted)), key=len, reverse=True):
        if fitting := [bundles for bundles in free.values() if len(bundles) >= len(nodes)]:
            bundles = min(fitting, key=len)
            bundle_of |= {node: bundles.pop(0) for node in nodes}
        else:
            straddling += nodes
    rest = (bundle for bundles in sorted(free.values(), key=len, reverse=True) for bundle in bundles)
    bundle_of |= zip(straddling, rest, strict=True)
    return [bundle_of[node] for node in range(len(domains))]


def nvlink_domain() -> str | None:
    """Returns what the GPUs of one NVLink domain have in common, or None if this node's driver does not say."""
    command = ["nvidia-smi", "--id=0", "--query-gpu=fabric.clusterUuid,fabric.cliqueId", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=_QUERY_TIMEOUT_S).stdout
    except (OSError, subprocess.SubprocessError):
        return None
