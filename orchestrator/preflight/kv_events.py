"""Why a recipe's KV events could not be published, and the changes that would let them be."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

from kimi_launch.orchestrator.preflight.input import PreflightInput
from kimi_launch.orchestrator.preflight.report import Changes
from kimi_launch.orchestrator.recipe.endpoint import MAX_PORT, Endpoint
from kimi_launch.orchestrator.recipe.schema import KvEvents
from kimi_launch.workers.spec.memory.kv_cache import cache_groups, event_block_size


def event_obstacles(case: PreflightInput) -> Iterator[tuple[str, Changes]]:
    """Each with the change that keeps the events, which is empty if there is none."""
    config, settings = case.recipe.kv_events, case.settings
    if config is None:
        return
    if not settings.enable_block_reuse:
        message = "kv_events has nothing to announce while kv_cache_config.enable_block_reuse is off"
        yield message, {"kv_cache_config.enable_block_reuse": True}
    try:
        event_block_size(cache_groups(settings), settings)
    except ValueError as error:
        layers = case.model.layer_types
        yield f"kv_events: {error}", {"max_layers": layers.index("mla") + 1} if "mla" in layers else {}
    for message in _port_faults(case, config):
        yield message, _other_ports(case, config)


def _port_faults(case: PreflightInput, config: KvEvents) -> Iterator[str]:
    replicas, server = case.settings.parallel_config.dp_size, case.recipe.server
    rule = f" (each of {replicas} replicas adds its number)" if replicas > 1 else ""
    for key, endpoint in config.endpoints().items():
        if (last := endpoint.port + replicas - 1) > MAX_PORT:
            yield f"kv_events.{key} would reach port {last}, past {MAX_PORT}{rule}"
    claims = [(f"kv_events.{key}", endpoint, replicas) for key, endpoint in config.bound_endpoints().items()]
    claims.append(("server.port", Endpoint(server.host, server.port), 1))
    for (name, first, count), (other_name, other, other_count) in combinations(claims, 2):
        port = max(first.port, other.port)
        if first.shares_interface(other) and port < min(first.port + count, other.port + other_count):
            yield f"{name} and {other_name} would both take port {port}{rule}"


def _other_ports(case: PreflightInput, config: KvEvents) -> Changes:
    """One run of ports, with the replay's after the publisher's, from where it starts now if that will do."""
    replicas, endpoints = case.settings.parallel_config.dp_size, config.endpoints()
    needed, http = len(endpoints) * replicas, case.recipe.server.port
    starts = endpoints["endpoint"].port, Endpoint.parse(KvEvents().endpoint).port, http + 1
    start = next(port for port in starts if port + needed - 1 <= MAX_PORT and not port <= http < port + needed)
    return {
        f"kv_events.{key}": str(replace(endpoint, port=start + index * replicas))
        for index, (key, endpoint) in enumerate(endpoints.items())
    }
