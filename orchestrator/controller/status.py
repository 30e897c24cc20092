"""The parts of `GET /status`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from kimi_launch.orchestrator.controller.group.worker_handle import Member
from kimi_launch.orchestrator.controller.routing.router import Replica
from kimi_launch.orchestrator.preflight.deployment_config import Blueprint
from kimi_launch.workers.spec.memory.kv_cache import cache_groups
from kimi_launch.workers.spec.status import RankStatus

Json = dict[str, Any]


def describe(blueprint: Blueprint, members: Sequence[Member], replicas: Sequence[Replica]) -> Json:
    first = members[0].status or RankStatus()
    return {
        "layout": blueprint.settings.layout.name,
        "kernels": first.kernels,
        "kernel_fallbacks": [asdict(fallback) for fallback in first.kernel_fallbacks],
        "self_check": first.self_check,
        "all_reduce": first.all_reduce,
        "graphs": first.graphs,
        "ranks": [_rank(blueprint, member) for member in members],
        "replicas": [
            {
                "replica": index,
                "running": replica.load.running,
                "waiting": replica.load.waiting,
                "preemptions": replica.total("preemptions"),
                "served": replica.served,
            }
            for index, replica in enumerate(replicas)
        ],
        "cache": _cache(blueprint, members, replicas),
        "speculation": {
            counter: sum(replica.total(counter) for replica in replicas)
            for counter in ("verifications", "drafted_tokens", "accepted_tokens")
        },
    }


def _rank(blueprint: Blueprint, member: Member) -> Json:
    site, status, budget = member.site, member.status or RankStatus(), blueprint.budget
    return {
        "rank": member.index,
        "role": "leader" if blueprint.settings.layout.is_leader(member.index) else "follower",
        "node": site.address if site else None,
        "pid": site.pid if site else None,
        "phase": member.phase,
        "steps": status.steps,
        "images_encoded": status.images_encoded,
        "memory_bytes": status.memory_bytes,
        "predicted_memory_bytes": budget.memory.steady_bytes,
        "weights_bytes": status.weights_bytes,
        "predicted_weights_bytes": budget.weights_bytes,
        "cache_tokens": status.cache_tokens,
        "cache_bytes": status.cache_bytes,
        "predicted_cache_bytes": budget.memory.cache_bytes,
    }


def _cache(blueprint: Blueprint, members: Sequence[Member], replicas: Sequence[Replica]) -> Json:
    settings, loads = blueprint.settings, [replica.load for replica in replicas]
    leaders = members[:: settings.layout.replica_ranks]
    return {
        "groups": [
            {"kind": group.kind, "role": group.role, "block_size": group.block_size}
            | ({"sliding_window": group.window} if group.window else {})
            for group in cache_groups(settings)
        ],
        "device": {
            "hit_tokens": sum(replica.total("device_hit_tokens") for replica in replicas),
            "used_bytes": sum(load.used_bytes + load.cached_bytes for load in loads),
            "running_bytes": sum(load.used_bytes for load in loads),
            "capacity_bytes": sum(leader.status.cache_bytes for leader in leaders if leader.status),
        },
        "host": {
            "hit_tokens": sum(replica.total("host_hit_tokens") for replica in replicas),
            "used_bytes": sum(load.host_bytes for load in loads),
            "capacity_bytes": settings.host_cache_bytes * settings.layout.ranks,
        },
    }
