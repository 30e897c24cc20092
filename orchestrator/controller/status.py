"""This module builds the parts of `GET /status` that describe the ranks, the replicas and the cache."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from kimi_launch.orchestrator.controller.group.worker_handle import WorkerHandle
from kimi_launch.orchestrator.controller.routing.router import Replica
from kimi_launch.orchestrator.preflight.deployment_config import DeploymentConfig
from kimi_launch.workers.spec.memory.kv_cache import cache_groups
from kimi_launch.workers.spec.status import RankStatus

Json = dict[str, Any]


def describe(deployment_config: DeploymentConfig, workers: Sequence[WorkerHandle], replicas: Sequence[Replica]) -> Json:
    first = workers[0].status or RankStatus()
    return {
        "layout": deployment_config.settings.parallel_config.name,
        "kernels": first.kernels,
        "kernel_choices": [asdict(choice) for choice in first.kernel_choices],
        "kernel_fallbacks": [asdict(fallback) for fallback in first.kernel_fallbacks],
        "self_check": first.self_check,
        "all_reduce": first.all_reduce,
        "moe_dispatch": first.moe_dispatch,
        "graphs": first.graphs,
        "ranks": [_rank(deployment_config, worker) for worker in workers],
        "replicas": [
            {
                "replica": index,
                "running": replica.stats.running,
                "waiting": replica.stats.waiting,
                "preemptions": replica.total("preemptions"),
                "recomputed_tokens": replica.total("recomputed_tokens"),
                "served": replica.served,
            }
            for index, replica in enumerate(replicas)
        ],
        "cache": _cache(deployment_config, workers, replicas),
        "speculation": {
            counter: sum(replica.total(counter) for replica in replicas)
            for counter in ("verifications", "drafted_tokens", "accepted_tokens")
        },
    }


def _rank(deployment_config: DeploymentConfig, worker: WorkerHandle) -> Json:
    location, status = worker.location, worker.status or RankStatus()
    stage = deployment_config.settings.parallel_config.coordinates(worker.index).pp_rank
    predicted = deployment_config.budget.stage_memories[stage]
    return {
        "rank": worker.index,
        "stage": stage,
        "role": "leader" if deployment_config.settings.parallel_config.is_leader(worker.index) else "follower",
        "node": location.address if location else None,
        "pid": location.pid if location else None,
        "phase": worker.phase,
        "steps": status.steps,
        "images_encoded": status.images_encoded,
        "memory_bytes": status.memory_bytes,
        "predicted_memory_bytes": predicted.steady_bytes,
        "weights_bytes": status.weights_bytes,
        "predicted_weights_bytes": predicted.weights_bytes,
        "cache_tokens": status.cache_tokens,
        "cache_bytes": status.cache_bytes,
        "predicted_cache_bytes": predicted.cache_bytes,
    }


def _cache(deployment_config: DeploymentConfig, workers: Sequence[WorkerHandle], replicas: Sequence[Replica]) -> Json:
    settings, stats = deployment_config.settings, [replica.stats for replica in replicas]
    leaders = [workers[rank] for rank in settings.parallel_config.leaders]
    return {
        "groups": [
            {"kind": group.kind, "role": group.role, "block_size": group.block_size}
            | ({"sliding_window": group.window} if group.window else {})
            for group in cache_groups(settings)
        ],
        "device": {
            "hit_tokens": sum(replica.total("device_hit_tokens") for replica in replicas),
            "used_bytes": sum(each.used_bytes + each.cached_bytes for each in stats),
            "running_bytes": sum(each.used_bytes for each in stats),
            "capacity_bytes": sum(leader.status.cache_bytes for leader in leaders if leader.status),
        },
        "host": {
            "hit_tokens": sum(replica.total("host_hit_tokens") for replica in replicas),
            "used_bytes": sum(each.host_bytes for each in stats),
            "capacity_bytes": settings.host_cache_size * settings.parallel_config.world_size,
        },
    }
