"""These rules find the reasons for which a recipe cannot work."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import combinations

from kimi_launch.kernels.registry.attention_kernels import MLA_DECODE_KERNELS
from kimi_launch.kernels.registry.candidate import BLACKWELL
from kimi_launch.kernels.registry.support import HeadCountError, NoKernelError
from kimi_launch.orchestrator.config.hardware import GPUS, size_text
from kimi_launch.orchestrator.config.resolve import num_replicas, partition_faults
from kimi_launch.orchestrator.config.topology import (
    gpus_per_node,
    node_count,
    ranks_per_node,
    split_stage,
    splits_an_instance,
    total_ranks,
)
from kimi_launch.orchestrator.preflight.handover import handover_obstacles
from kimi_launch.orchestrator.preflight.input import PreflightInput
from kimi_launch.orchestrator.preflight.rank_budget import RankBudget
from kimi_launch.orchestrator.preflight.report import Changes
from kimi_launch.orchestrator.recipe.endpoint import MAX_PORT, Endpoint
from kimi_launch.orchestrator.recipe.schema import DRAFTERS, MAX_RANKS, KvEvents
from kimi_launch.orchestrator.recipe.tensorrt_llm import foreign_values, lacking_feature
from kimi_launch.orchestrator.utils.text import counted
from kimi_launch.workers.spec.attention_shapes import mla_decode_shape
from kimi_launch.workers.spec.collectives import FLASHINFER_COLLECTIVES
from kimi_launch.workers.spec.memory.kv_cache import cache_groups, event_block_size
from kimi_launch.workers.spec.memory.sizing import state_pool_bytes
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.settings import EngineSettings

_Rule = Callable[[PreflightInput], Iterator[str]]


def find_problems(inputs: PreflightInput) -> dict[str, str]:
    """Returns one message for each kind of problem that the recipe has, by its code.

    The code of one side's problem has that role and a dot before it.
    """
    if inputs.recipe.disaggregation is None:
        return _apply(_RULES, inputs)
    found = _apply({code: _RULES[code] for code in _OF_THE_WHOLE}, inputs)
    if "host_memory" in found and any(next(_host_memory(side), None) for side in inputs.sides):
        del found["host_memory"]  # The side's own problem has better remedies.
    for side in inputs.sides:
        own = _apply({code: rule for code, rule in _RULES.items() if code not in ("topology", "checkpoint")}, side)
        found |= {f"{side.role}.{code}": message for code, message in own.items()}
    return found


def _apply(rules: Mapping[str, _Rule], inputs: PreflightInput) -> dict[str, str]:
    found = {code: "\n".join(rule(inputs)) for code, rule in rules.items()}
    return {code: message for code, message in found.items() if message}


def unsupported_settings(inputs: PreflightInput) -> Iterator[tuple[str, Changes]]:
    """Yields each thing that is asked for and that we lack, with the change that withdraws it."""
    recipe, obstacle = inputs.recipe, _drafting_obstacle(inputs)
    if obstacle:
        yield obstacle
    withdrawn = obstacle and "speculative_config" in obstacle[1]  # a key inside the section would bring it back
    for path, value in foreign_values(recipe):
        if (feature := lacking_feature(path, value)) and not (withdrawn and path[0] == "speculative_config"):
            yield f"{'.'.join(path)} asks for {feature}, which is not supported", {".".join(path): None}
    if recipe.kv_cache_config.dtype not in ("auto", "fp8", inputs.settings.dtype):
        message = f"a {recipe.kv_cache_config.dtype} cache for a {inputs.settings.dtype} model is not supported"
        yield message, {"kv_cache_config.dtype": "auto"}
    if cause := _fp8_activations_obstacle(inputs):
        yield f"fp8_activations {cause}", {"fp8_activations": False}
    for message, _ in event_obstacles(inputs):
        yield message, {"kv_events": None}
    if recipe.kernels.backend == "numba" and inputs.settings.kernels.capability:
        yield f"kernels.backend=numba is for CPUs, and this is {recipe.cluster.gpu}", {"kernels.backend": "auto"}
    try:
        inputs.settings.choose_mla_decode()
    except HeadCountError:
        pass
    except NoKernelError as error:
        yield f"kernels.mla_decode: {error}, and this is {recipe.cluster.gpu}", {"kernels.mla_decode": "auto"}
    nvlink_domain = inputs.budget.gpu.nvlink_domain if inputs.budget.gpu else 1
    for collective in FLASHINFER_COLLECTIVES:
        if collective.is_named(inputs.settings) and (reason := collective.obstacle(inputs.settings, nvlink_domain)):
            key = f"kernels.{collective.key}"
            yield f"{key}={collective.name} is not supported here, as {reason}", {key: "auto"}


def _fp8_activations_obstacle(inputs: PreflightInput) -> str | None:
    """A CPU gains no speed either, but takes the key so that it can be rehearsed and its accuracy measured."""
    settings = inputs.settings
    if not settings.fp8_activations:
        return None
    if (name := settings.model.moe.expert_format.name) != "mxfp4":
        return f"is for MXFP4 experts, and this model's are {'not quantised' if name == 'plain' else name.upper()}"
    if settings.kernels.capability not in (None, *BLACKWELL):
        able = ", ".join(gpu.name for gpu in GPUS.values() if gpu.capability in BLACKWELL)
        return f"needs the block-scaled MMA of {able}; on {inputs.recipe.cluster.gpu} it would only cost accuracy"
    return None


def _drafting_obstacle(inputs: PreflightInput) -> tuple[str, Changes] | None:
    recipe, speculation, settings = inputs.recipe, inputs.recipe.speculative_config, inputs.settings
    no_drafting: Changes = {"speculative_config": None}
    if speculation is None:
        return None
    if speculation.decoding_type not in DRAFTERS:
        name = speculation.decoding_type[:40]
        return f"speculative_config.decoding_type {name} is not supported; SA and DSpark are", no_drafting
    if inputs.drafter_fault:
        return inputs.drafter_fault, no_drafting
    if settings.drafter and recipe.max_layers and (last := settings.drafter.target_layer_ids[-1]) >= recipe.max_layers:
        reads = f"the drafter's target_layer_ids reach layer {last}, counted from 0"
        return f"{reads}, which max_layers={recipe.max_layers} leaves out", no_drafting
    if settings.max_draft_len > (room := settings.max_num_tokens - 1):
        needs = f"speculative_config.max_draft_len={settings.max_draft_len} takes steps of {settings.max_draft_len + 1}"
        shorter: Changes = {"speculative_config.max_draft_len": room}
        return f"{needs} tokens, and max_num_tokens is {settings.max_num_tokens}", shorter if room else no_drafting
    return None


def event_obstacles(inputs: PreflightInput) -> Iterator[tuple[str, Changes]]:
    """Yields each reason why KV events could not be published, with the changes that would let them be, if any."""
    config, settings = inputs.recipe.kv_events, inputs.settings
    if config is None:
        return
    if not settings.enable_block_reuse:
        message = "kv_events has nothing to announce while kv_cache_config.enable_block_reuse is off"
        yield message, {"kv_cache_config.enable_block_reuse": True}
    try:
        event_block_size(cache_groups(settings), settings)
    except ValueError as error:
        layers = inputs.model.layer_types
        yield f"kv_events: {error}", {"max_layers": layers.index("mla") + 1} if "mla" in layers else {}
    for message in _port_faults(inputs, config):
        yield message, _other_ports(inputs, config)


def _port_faults(inputs: PreflightInput, config: KvEvents) -> Iterator[str]:
    replicas, server = num_replicas(inputs.whole or inputs.recipe), inputs.recipe.server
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


def _other_ports(inputs: PreflightInput, config: KvEvents) -> Changes:
    """Returns one run of ports, the publishers' and then the replays', from where it starts now if that will do."""
    replicas, endpoints = num_replicas(inputs.whole or inputs.recipe), config.endpoints()
    needed, http = len(endpoints) * replicas, inputs.recipe.server.port
    starts = endpoints["endpoint"].port, Endpoint.parse(KvEvents().endpoint).port, http + 1
    start = next(port for port in starts if port + needed - 1 <= MAX_PORT and not port <= http < port + needed)
    return {
        f"kv_events.{key}": str(replace(endpoint, port=start + index * replicas))
        for index, (key, endpoint) in enumerate(endpoints.items())
    }


def _unsupported(inputs: PreflightInput) -> Iterator[str]:
    return (message for message, _ in unsupported_settings(inputs))


def _checkpoint(inputs: PreflightInput) -> Iterator[str]:
    if inputs.recipe.load_format != "dummy":
        yield from filter(
            None, [inputs.checkpoint_fault, inputs.drafter_checkpoint_fault if inputs.settings.drafter else None]
        )


def _tuning(inputs: PreflightInput) -> Iterator[str]:
    if inputs.tuning_fault and inputs.recipe.kernels.tuning == inputs.faulty_tuning:
        yield f"kernels.tuning: {inputs.tuning_fault}"


def _topology(inputs: PreflightInput) -> Iterator[str]:
    recipe = inputs.recipe
    ranks, nodes, per_node = total_ranks(recipe), node_count(recipe), gpus_per_node(recipe)
    if ranks > MAX_RANKS:
        yield f"the instances have {ranks:,} ranks together, and a recipe may have {MAX_RANKS:,}"
    elif nodes * per_node < ranks:
        yield f"{ranks} ranks need {ranks} GPUs, and cluster.nodes={nodes} at {per_node} each has {nodes * per_node}"
    elif ranks % nodes:
        yield f"{ranks} ranks cannot be spread evenly over {nodes} nodes"
    elif stage := split_stage(recipe, ranks // nodes):
        yield (
            f"cluster.nodes={nodes} puts {ranks // nodes} ranks on a node, which splits a stage of "
            f"{stage} and sends its collectives over the network"
        )
    elif splits_an_instance(recipe, ranks // nodes):
        yield (
            f"cluster.nodes={nodes} puts {ranks // nodes} ranks on a node, and an instance must have whole nodes or "
            "lie within one"
        )


def _disaggregation(inputs: PreflightInput) -> Iterator[str]:
    return (message for message, _ in handover_obstacles(inputs))


def _partition(inputs: PreflightInput) -> Iterator[str]:
    return partition_faults(inputs.recipe, len(inputs.settings.model.layer_types))


def _divisibility(inputs: PreflightInput) -> Iterator[str]:
    recipe, parallel_config = inputs.recipe, inputs.settings.parallel_config
    ranks, replicas = parallel_config.tp_size, recipe.attention_dp_size or 1
    stage = f"{_whose(parallel_config)}{counted(ranks, 'rank')}"
    if replicas > 1 and not recipe.enable_attention_dp:
        yield f"attention_dp_size={replicas} asks for {replicas} replicas, and enable_attention_dp is off"
    if replicas > ranks:
        yield f"attention_dp_size={replicas} needs a rank for each replica, and tensor_parallel_size is {ranks}"
    elif ranks % replicas:
        yield f"attention_dp_size={replicas} does not divide {stage}"
    else:
        yield from _replica_faults(inputs.settings)
    groups = recipe.moe_expert_parallel_size or parallel_config.ep_size
    if groups * (recipe.moe_tensor_parallel_size or parallel_config.moe_tp_size) != ranks:
        sizes = {key: getattr(recipe, key) for key in ("moe_expert_parallel_size", "moe_tensor_parallel_size")}
        given = " and ".join(f"{key}={size}" for key, size in sizes.items() if size)
        yield f"{stage} cannot be arranged with {given}"
    elif (experts := inputs.settings.model.moe.num_experts) % groups:
        yield f"{experts} experts do not divide over {stage if groups == ranks else f'{groups} groups'}"


def _replica_faults(settings: EngineSettings) -> Iterator[str]:
    model, parallel_config, drafter = settings.model, settings.parallel_config, settings.drafter
    ranks = parallel_config.attn_tp_size
    whose = "a replica's " if parallel_config.dp_size > 1 else _whose(parallel_config)
    for heads in sorted({model.kda.num_heads, model.mla.num_attention_heads}):
        if heads % ranks:
            yield f"{heads} heads do not divide over {whose}{ranks} ranks"
    if drafter and (heads := drafter.mla.num_attention_heads) % ranks:
        yield f"the drafter's {heads} heads do not divide over {whose}{ranks} ranks"
    if ranks % parallel_config.dcp_size:
        replica = f"a replica has {counted(ranks, 'rank')}" + (" in each stage" if parallel_config.pp_size > 1 else "")
        if ranks == 1 and parallel_config.dp_size > 1:
            replica = "under DEP a replica is one rank"
        yield f"decode_context_parallel_size={parallel_config.dcp_size} must divide a replica's ranks, and {replica}"


def _whose(parallel_config: ParallelConfig) -> str:
    return "a stage's " if parallel_config.pp_size > 1 else ""


def _mla_heads(inputs: PreflightInput) -> Iterator[str]:
    settings, parallel_config = inputs.settings, inputs.settings.parallel_config
    try:
        settings.choose_mla_decode()
    except HeadCountError as objections:
        heads = parallel_config.decode_heads(settings.model.mla.num_attention_heads)
        name = parallel_config.name + (f" with DCP{parallel_config.dcp_size}" if parallel_config.dcp_size > 1 else "")
        chosen = settings.kernels.mla_decode
        refusing = "no kernel that auto may choose takes" if chosen == "auto" else f"{chosen} does not take"
        cache = " with an FP8 cache" if settings.fp8_cache else ""
        if chosen == "cake":  # It takes any head count.
            yield f"{objections}; set kv_cache_config.dtype=fp8, or choose another kernel"
            return
        yield f"{name} gives the MLA decode kernel {heads} heads, and {refusing} {heads} heads{cache}"
        yield str(objections)
        if MLA_DECODE_KERNELS["cake"].misfit(mla_decode_shape(settings)) is None:
            yield "kernels.mla_decode=cake takes them, given nvcc; so does triton"
    except NoKernelError:
        pass


def _memory(inputs: PreflightInput) -> Iterator[str]:
    """Only the stage that lacks the most is reported."""
    budget = inputs.budget
    for stage in sorted(budget.stages, key=lambda stage: -stage.shortfall(budget.sizes)):
        if lines := list(_rank_memory(stage, stage.shortfall(budget.sizes))):
            yield from lines
            return


def _rank_memory(budget: RankBudget, short: int) -> Iterator[str]:
    settings, pages = budget.settings, budget.room.pages
    capacity, needed = budget.capacity_bytes, budget.least_pool_bytes
    holder = f"{budget.gpu.name}'s {size_text(capacity)}" if budget.gpu else f"{size_text(capacity)} share of the host"
    rank = f"a {settings.parallel_config.name} rank"
    if settings.parallel_config.pp_size > 1:
        rank = f"a {settings.parallel_config.name} stage {settings.pp_rank} rank"
    cache = (
        f"{settings.max_batch_size} KDA states ({size_text(state_pool_bytes(settings))}) and one sequence of "
        f"{settings.max_seq_len:,} tokens ({size_text(needed - state_pool_bytes(settings))})"
    )
    cap = settings.kv_cache_max_tokens
    if budget.weights_bytes > capacity:
        yield f"{rank}'s weights take {size_text(budget.weights_bytes)}, more than the {holder}"
        yield f"with room for a step and the smallest cache, it is {size_text(short)} short"
    elif short > 0:
        yield f"{rank} is {size_text(short)} short of room in the {holder}"
        yield f"beside its weights and a step, it needs {cache}"
    elif cap and settings.rank_pages_for(cap) < budget.needed_pages:
        yield f"kv_cache_config.max_tokens={cap} cannot hold one sequence of max_seq_len={settings.max_seq_len}"
    elif pages < budget.needed_pages and budget.gpu:
        fraction = settings.free_gpu_memory_fraction
        allowed = size_text(fraction * budget.free_after_load)
        yield f"free_gpu_memory_fraction={fraction:g} gives {rank}'s pools {allowed}, and they need {size_text(needed)}"
        yield f"that is for {cache}"
    elif pages < budget.needed_pages:
        yield f"{rank}'s cache does not fit the {holder}"


def _host_memory(inputs: PreflightInput) -> Iterator[str]:
    budget, host, node_ranks = inputs.budget, inputs.host_memory, ranks_per_node(inputs.recipe)
    cache = next(item.bytes for item in host.items if item.name == "host cache")
    # A CPU rank's own memory is the host's, and has its own rule.
    if host.needed_bytes > host.capacity_bytes and (budget.gpu or 0 < host.needed_bytes - host.capacity_bytes <= cache):
        yield (
            f"a node of {node_ranks} ranks needs {size_text(host.needed_bytes)} of host memory, "
            f"and has {size_text(host.capacity_bytes)} ({host.capacity_source})"
        )
        if cache:
            yield f"host_cache_size is for each rank, all kinds of cache together: {size_text(cache)} on a node"


_OF_THE_WHOLE = ("checkpoint", "topology", "disaggregation", "host_memory")
_RULES: dict[str, _Rule] = {
    "unsupported": _unsupported,
    "checkpoint": _checkpoint,
    "tuning": _tuning,
    "partition": _partition,
    "divisibility": _divisibility,
    "topology": _topology,
    "disaggregation": _disaggregation,
    "memory": _memory,
    "mla_heads": _mla_heads,
    "host_memory": _host_memory,
}
