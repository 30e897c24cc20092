"""This module translates the options of `vllm serve`.

vLLM's TP size counts the ranks of one replica, so a stage has TP x DP ranks. Its experts span them all: whole with
`--enable-expert-parallel`, and else each cut by width.
"""

from kimi_launch.orchestrator.convert.options import Options, bad_value
from kimi_launch.orchestrator.convert.server import (
    Keys,
    Server,
    common_keys,
    drafting_keys,
    graph_keys,
    layout_keys,
    present,
    read_place,
    refuse_axes,
    role_of,
)

_TRANSFER = "kv_transfer_config"
_EXTRA = f"{_TRANSFER}.kv_connector_extra_config"
_HANDOVER_CONNECTORS = ("Nixl", "MooncakeConnector", "P2pNccl", "MoRIIO")
_HOST_CONNECTORS = ("OffloadingConnector", "SimpleCPUOffloadConnector")


def translate(options: Options) -> Server:
    refuse_axes(options, "prefill_context_parallel_size")
    replica_ranks, replicas = options.size("tensor_parallel_size"), options.size("data_parallel_size")
    ranks, stages = replica_ranks * replicas, options.size("pipeline_parallel_size")
    keys = layout_keys(
        ranks=ranks,
        stages=stages,
        replicas=replicas,
        expert_groups=ranks if options.switch("enable_expert_parallel") else 1,
        dcp_size=options.size("decode_context_parallel_size"),
    )
    if replicas > 1:
        options.notes.remark(f"vLLM's TP {replica_ranks} x DP {replicas} is tensor_parallel_size: {ranks} here")
    keys |= common_keys(options) | _batch_keys(options) | _drafting_keys(options)
    keys |= _graph_keys(options, 1 + max(0, keys.get("speculative_config.max_draft_len", 0)))
    # Dynamo's workers name their side with a flag of their own.
    roles = role_of(options, "disaggregation_mode"), role_of(options, f"{_TRANSFER}.kv_role")
    server = Server(keys, roles[1] if roles[0] == "both" else roles[0])
    _read_connectors(options, server, replica_ranks * stages)
    read_place(options, server, "node_rank", "data_parallel_start_rank", "data_parallel_rank")
    if options.switch("headless"):
        server.is_head = False
    return server


def _batch_keys(options: Options) -> Keys:
    if options.peek("max_model_len") in ("auto", "-1"):
        options.leave_out(["max_model_len"], "the context is the model's, and `check` says what fits")
    keys = {
        "max_seq_len": options.count("max_model_len"),
        "max_batch_size": options.count("max_num_seqs"),
        "max_num_tokens": options.count("max_num_batched_tokens"),
        "server.allow_priority": options.text("scheduling_policy") == "priority" or None,
    }
    return present(keys)


def _drafting_keys(options: Options) -> Keys:
    method, model = options.text("speculative_config.method"), options.text("speculative_config.model")
    if method is None and model:  # vLLM then goes by the drafter's name.
        method = next((name for name in ("dspark", "ngram") if name in model.lower()), None)
    return drafting_keys(options, method, model, options.count("speculative_config.num_speculative_tokens"))


def _graph_keys(options: Options, tokens_per_request: int) -> Keys:
    largest = options.count("max_cudagraph_capture_size")
    sizes = [max(1, tokens // tokens_per_request) for tokens in options.counts("cudagraph_capture_sizes")]
    is_eager = bool(options.switch("enforce_eager"))
    if str(options.peek("compilation_config.cudagraph_mode")) == "NONE":
        is_eager = bool(options.take("compilation_config.cudagraph_mode"))
    return graph_keys(is_eager=is_eager, largest=largest and max(1, largest // tokens_per_request), sizes=sizes)


def _read_connectors(options: Options, server: Server, replica_ranks: int) -> None:
    """Reads the host tier and the handover from the KV connector, or from those inside a `MultiConnector`."""
    connectors = [options.text(f"{_TRANSFER}.kv_connector") or ""]
    if connectors == ["MultiConnector"]:
        listed = options.peek(f"{_EXTRA}.connectors")
        inner = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
        connectors = [str(each.get("kv_connector")) for each in inner]
        for each in inner:
            if each.get("kv_connector") in _HOST_CONNECTORS:
                options.read_mapping({_EXTRA: each.get("kv_connector_extra_config") or {}})
            elif server.role == "both" and str(each.get("kv_connector")).startswith(_HANDOVER_CONNECTORS):
                options.read_mapping({f"{_TRANSFER}.kv_role": each.get("kv_role") or "kv_both"})
                server.role = role_of(options, f"{_TRANSFER}.kv_role")
    if host_bytes := _host_bytes(options, replica_ranks):
        server.keys["kv_cache_config.host_cache_size"] = f"{host_bytes / 2**30:g}GiB"
    for name in filter(None, connectors):
        if name.startswith(_HANDOVER_CONNECTORS) and server.role == "both":
            server.role = None
        if name.startswith("Nixl"):
            server.keys["disaggregation.transport"] = "nixl"
        elif name.startswith(_HANDOVER_CONNECTORS):
            options.notes.leave_out([name], "NIXL or torch.distributed moves the cache")
        elif not (name in _HOST_CONNECTORS and host_bytes):
            options.notes.leave_out([name], "kv_cache_config.host_cache_size gives each rank a host tier instead")


def _host_bytes(options: Options, replica_ranks: int) -> float:
    total: float = options.count(f"{_EXTRA}.cpu_bytes_to_use") or 0
    if gibibytes := options.text("kv_offloading_size"):
        if not gibibytes.replace(".", "", 1).isdecimal():
            raise bad_value("kv_offloading_size", gibibytes, "a number of GiB")
        total = float(gibibytes) * 2**30
    return options.count(f"{_EXTRA}.cpu_bytes_to_use_per_rank") or total / replica_ranks
