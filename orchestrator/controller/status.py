"""This module builds the parts of `GET /status` that describe the instances, ranks, replicas and cache."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from kimi_launch.orchestrator.config.resolve import layout_name
from kimi_launch.orchestrator.controller.instance import Instance
from kimi_launch.orchestrator.controller.routing.replica import Replica
from kimi_launch.orchestrator.controller.routing.router import Router
from kimi_launch.orchestrator.recipe import Recipe
from kimi_launch.workers.spec.memory.kv_cache import cache_groups
from kimi_launch.workers.spec.status import RankStatus

Json = dict[str, Any]


def describe(recipe: Recipe, instances: Sequence[Instance], router: Router) -> Json:
    """The kernels are those of a decode instance, if one serves, and the fallbacks those of any instance."""
    shown = max(instances, key=lambda each: (each.config.settings.role != "prefill", each.state == "serving"))
    first, replicas, handovers = _first_rank(shown), router.replicas, router.handovers
    fallbacks = dict.fromkeys(fallback for each in instances for fallback in _first_rank(each).kernel_fallbacks)
    return {
        "layout": layout_name(recipe),
        "kernels": first.kernels,
        "kernel_choices": [asdict(choice) for choice in first.kernel_choices],
        "kernel_fallbacks": [asdict(fallback) for fallback in fallbacks],
        "self_check": first.self_check,
        "all_reduce": first.all_reduce,
        "moe_dispatch": first.moe_dispatch,
        "graphs": first.graphs,
        "instances": [_instance(each) for each in instances],
        "ranks": [_rank(each, index) for each in instances for index in range(len(each.config.ranks))],
        "replicas": [_replica(each) for each in replicas],
        "resumed_requests": router.num_resumed,
        "paused_requests": router.num_waiting,
        "handed_over_requests": handovers.num_succeeded if handovers else 0,
        "failed_handovers": handovers.num_failed if handovers else 0,
        "transferred_tokens": sum(replica.total("imported_tokens") for replica in replicas),
        "cache": _cache(instances, replicas),
        "speculation": {
            counter: sum(replica.total(counter) for replica in replicas)
            for counter in ("verifications", "drafted_tokens", "accepted_tokens")
        },
    }


def _first_rank(instance: Instance) -> RankStatus:
    return instance.group.workers[0].status or RankStatus()


def _instance(instance: Instance) -> Json:
    return {
        "instance": instance.index,
        "state": instance.state,
        "trouble": instance.trouble,
        "role": instance.config.settings.role,
        "layout": instance.config.settings.parallel_config.name,
        "served": instance.link.served,
        "restarts": instance.restarts,
    }


def _replica(replica: Replica) -> Json:
    return {
        "replica": replica.index,
        "instance": replica.instance.index,
        "running": replica.stats.running,
        "waiting": replica.stats.waiting,
        "preemptions": replica.total("preemptions"),
        "recomputed_tokens": replica.total("recomputed_tokens"),
        "served": replica.served,
    }


def _rank(instance: Instance, index: int) -> Json:
    worker, holder = instance.group.workers[index], instance.holders.handles.get(index)
    location, status, layout = worker.location, worker.status or RankStatus(), instance.config.settings.parallel_config
    stage = layout.coordinates(index).pp_rank
    predicted = instance.config.budget.stage_memories[stage]
    return {
        "rank": worker.index,
        "instance": instance.index,
        "stage": stage,
        "role": "leader" if layout.is_leader(index) else "follower",
        "node": location.address if location else None,
        "pid": location.pid if location else None,
        "holder_pid": holder.pid if holder else None,
        "phase": worker.phase,
        "steps": status.steps,
        "images_encoded": status.images_encoded,
        "memory_bytes": status.memory_bytes,
        "predicted_memory_bytes": predicted.steady_bytes,
        "weights_bytes": status.weights_bytes,
        "predicted_weights_bytes": predicted.weights_bytes,
        "mapped_weights": status.mapped_weights,
        "cache_tokens": status.cache_tokens,
        "cache_bytes": status.cache_bytes,
        "predicted_cache_bytes": predicted.cache_bytes,
    }


def _cache(instances: Sequence[Instance], replicas: Sequence[Replica]) -> Json:
    settings, stats = instances[-1].config.settings, [replica.stats for replica in replicas]
    leaders = [each.group.workers[rank] for each in instances for rank in each.config.settings.parallel_config.leaders]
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
            "capacity_bytes": sum(each.config.settings.host_cache_size * len(each.config.ranks) for each in instances),
        },
    }
