"""This module translates the options of `sglang serve`.

SGLang's TP size counts all ranks of a stage, as ours does, and attention DP divides them. Without attention DP, its DP
size counts whole copies. Its limits on a batch are for all attention DP groups together.
"""

from kimi_launch.orchestrator.convert.options import Options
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


def translate(options: Options) -> Server:
    refuse_axes(options, "attn_cp_size", "attention_context_parallel_size", "moe_dp_size", "moe_data_parallel_size")
    refuse_axes(options, "dwdp_size")
    ranks, copies, replicas = options.size("tp_size"), options.size("dp_size"), options.size("attn_dp_size")
    if options.switch("enable_dp_attention") and replicas == 1:
        copies, replicas = 1, copies
    if copies > 1:
        options.notes.remark(f"SGLang's DP {copies} without attention DP makes whole copies, which are instances here")
    expert_groups = options.size("ep_size")
    if options.text("moe_a2a_backend") not in (None, "none"):
        expert_groups = ranks
        options.notes.remark("--moe-a2a-backend gives each rank whole experts; the dispatch itself is chosen by timing")
    keys = layout_keys(
        ranks=ranks,
        stages=options.size("pp_size"),
        replicas=replicas,
        expert_groups=expert_groups,
        dcp_size=options.size("dcp_size"),
    )
    keys |= common_keys(options) | _batch_keys(options, replicas) | _drafting_keys(options) | _host_keys(options)
    keys |= _graph_keys(options)
    if options.peek("disaggregation_transfer_backend") == "nixl":
        keys["disaggregation.transport"] = options.text("disaggregation_transfer_backend")
    options.leave_out(["disaggregation_transfer_backend"], "NIXL or torch.distributed moves the cache")
    server = Server(keys, role_of(options, "disaggregation_mode"), instances=copies)
    read_place(options, server, "node_rank")
    return server


def _batch_keys(options: Options, replicas: int) -> Keys:
    requests, tokens = options.count("max_running_requests"), options.count("chunked_prefill_size")
    if replicas > 1 and (requests or tokens):
        options.notes.remark(f"SGLang's limits on a batch are divided by {replicas}, since ours are for each replica")
    keys = {"max_seq_len": options.count("context_length"), "max_batch_size": requests and max(1, requests // replicas)}
    if tokens == -1:
        return present(keys | {"enable_chunked_prefill": False, "max_num_tokens": options.count("max_prefill_tokens")})
    return present(keys | {"max_num_tokens": tokens and tokens // replicas})


def _drafting_keys(options: Options) -> Keys:
    verified = options.count("speculative_num_draft_tokens")  # with the last token
    drafts = options.count("speculative_dspark_block_size") or (verified and verified - 1)
    method, model = options.text("speculative_algorithm"), options.text("speculative_draft_model_path")
    return drafting_keys(options, method, model, drafts)


def _host_keys(options: Options) -> Keys:
    if not options.switch("enable_hierarchical_cache"):
        return {}
    if gigabytes := options.count("hicache_size"):
        return {"kv_cache_config.host_cache_size": f"{gigabytes}GB"}
    options.notes.leave_out(["--enable-hierarchical-cache"], "the host tier needs kv_cache_config.host_cache_size")
    return {}


def _graph_keys(options: Options) -> Keys:
    switches = [options.switch("disable_cuda_graph"), options.switch("disable_decode_cuda_graph")]
    if options.peek("cuda_graph_backend_decode") == "disabled":
        switches.append(bool(options.take("cuda_graph_backend_decode")))
    largest, sizes = options.count("cuda_graph_max_bs_decode"), options.counts("cuda_graph_bs_decode")
    return graph_keys(is_eager=any(switches), largest=largest, sizes=sizes)
