"""This module lists vLLM's and SGLang's options beside our keys. `convert` and the hints for unknown keys both read it.

A name is a flag without its dashes, with underscores, and with a dot before a field of a JSON value. One in capitals is
an environment variable. The facts are those of vLLM 0.36 and SGLang 1.0.
"""

from typing import Literal, NamedTuple

Engine = Literal["vllm", "sglang"]
ENGINE_NAMES: dict[Engine, str] = {"vllm": "vLLM", "sglang": "SGLang"}

# A "derived" value is worked out by that engine's module in `convert`. The others are copied.
Form = Literal["text", "count", "switch", "opposite", "list", "derived"]


class Flag(NamedTuple):
    """This is an option of vLLM's or SGLang's, or of both, with our key of the same meaning."""

    key: str
    vllm: str  # its names, of which the first is the main one
    sglang: str
    form: Form = "derived"
    caveat: str = ""  # how the values differ

    def names(self, engine: Engine) -> list[str]:
        return (self.vllm if engine == "vllm" else self.sglang).split()


_OPPOSITE = "Ours has the opposite sense"
_FOR_A_REPLICA = "Ours is for each replica, so SGLang's is divided by the attention DP size"
_IN_REQUESTS = "Ours counts requests, so vLLM's tokens are divided by one more than the drafts"
_SPEC, _CACHE, _TRANSFER = "speculative_config", "kv_cache_config", "kv_transfer_config"

FLAGS = (
    Flag("model", "model", "model_path model", "text"),
    Flag(
        "tensor_parallel_size",
        "tensor_parallel_size tp",
        "tp_size tensor_parallel_size tp",
        caveat="Ours counts all ranks of a stage, which is vLLM's TP size times its DP size",
    ),
    Flag("pipeline_parallel_size", "pipeline_parallel_size pp", "pp_size pipeline_parallel_size pp"),
    Flag("pp_partition", "VLLM_PP_LAYER_PARTITION", "SGLANG_PP_LAYER_PARTITION", "text"),
    Flag(
        "attention_dp_size",
        "data_parallel_size dp",
        "attn_dp_size attention_data_parallel_size",
        caveat="Ours needs `enable_attention_dp`, and divides the ranks of `tensor_parallel_size`",
    ),
    Flag("enable_attention_dp", "", "enable_dp_attention"),
    Flag(
        "instances",
        "",
        "dp_size data_parallel_size dp",
        caveat="With SGLang's `--enable-dp-attention` it is `attention_dp_size` instead",
    ),
    Flag(
        "moe_expert_parallel_size",
        "enable_expert_parallel ep",
        "ep_size expert_parallel_size ep",
        caveat="Ours counts groups of experts. It defaults to all ranks, and theirs to 1",
    ),
    Flag("moe_expert_parallel_size", "", "moe_a2a_backend", caveat="An all-to-all backend makes it all ranks"),
    Flag("decode_context_parallel_size", "decode_context_parallel_size dcp", "dcp_size decode_context_parallel_size"),
    Flag("cluster.nodes", "nnodes n", "nnodes", caveat="Ours counts the nodes of all instances"),
    Flag("max_seq_len", "max_model_len", "context_length"),
    Flag("max_batch_size", "max_num_seqs", "max_running_requests", caveat=_FOR_A_REPLICA),
    Flag("max_num_tokens", "max_num_batched_tokens", "chunked_prefill_size", caveat=_FOR_A_REPLICA),
    Flag("enable_chunked_prefill", "enable_chunked_prefill", "", "switch"),
    Flag("disable_overlap_scheduler", "async_scheduling", "", "opposite", _OPPOSITE),
    Flag("disable_overlap_scheduler", "", "disable_overlap_schedule", "switch"),
    Flag("dtype", "dtype", "dtype", caveat="There is no float16"),
    Flag("load_format", "load_format", "load_format", caveat="Only `dummy` carries over"),
    Flag(
        f"{_CACHE}.dtype", "kv_cache_dtype", "kv_cache_dtype", caveat="Each kind of FP8 becomes `fp8`, which is lossy"
    ),
    Flag(f"{_CACHE}.tokens_per_block", "block_size", "page_size", "count"),
    Flag(f"{_CACHE}.max_tokens", "", "max_total_tokens", "count"),
    Flag(f"{_CACHE}.enable_block_reuse", "enable_prefix_caching", "", "switch"),
    Flag(f"{_CACHE}.enable_block_reuse", "", "disable_radix_cache", "opposite", _OPPOSITE),
    Flag(
        f"{_CACHE}.host_cache_size",
        "kv_offloading_size",
        "hicache_size",
        caveat="Ours has a unit and is for each rank. vLLM's is GiB for a replica, and SGLang's is GB for a rank",
    ),
    Flag(
        f"{_CACHE}.host_cache_size",
        _TRANSFER + ".kv_connector_extra_config.cpu_bytes_to_use",
        "enable_hierarchical_cache enable_hicache",
        caveat="Ours is a size for each rank",
    ),
    Flag(
        f"{_CACHE}.mamba_state_config.periodic_snapshot_interval",
        "prefix_cache_retention_interval VLLM_PREFIX_CACHE_RETENTION_INTERVAL",
        "",
        "count",
    ),
    Flag("cuda_graph_config", "enforce_eager", "disable_cuda_graph", caveat="Ours is null for eager steps"),
    Flag(
        "cuda_graph_config.max_batch_size",
        "max_cudagraph_capture_size compilation_config.max_cudagraph_capture_size",
        "cuda_graph_max_bs_decode cuda_graph_max_bs",
        caveat=_IN_REQUESTS,
    ),
    Flag(
        "cuda_graph_config.batch_sizes",
        "cudagraph_capture_sizes compilation_config.cudagraph_capture_sizes",
        "cuda_graph_bs_decode cuda_graph_bs",
        caveat=_IN_REQUESTS,
    ),
    Flag("cuda_graph_config.enable_padding", "", "disable_cuda_graph_padding", "opposite", _OPPOSITE),
    Flag(
        f"{_SPEC}.decoding_type",
        f"{_SPEC}.method spec_method",
        "speculative_algorithm speculative_algo",
        caveat="DSpark stays, n-gram and suffix drafting become `SA`, and there is no other",
    ),
    Flag(
        f"{_SPEC}.speculative_model",
        f"{_SPEC}.model spec_model",
        "speculative_draft_model_path speculative_draft_model",
    ),
    Flag(
        f"{_SPEC}.max_draft_len",
        f"{_SPEC}.num_speculative_tokens spec_tokens num_speculative_tokens",
        "speculative_dspark_block_size",
    ),
    Flag(f"{_SPEC}.max_draft_len", "", "speculative_num_draft_tokens", caveat="Ours is one less"),
    Flag(
        "disaggregation",
        f"{_TRANSFER}.kv_role",
        "disaggregation_mode",
        caveat="One recipe holds both sides",
    ),
    Flag(
        "disaggregation.transport", f"{_TRANSFER}.kv_connector", "disaggregation_transfer_backend", caveat="Only NIXL"
    ),
    Flag("kv_events", "kv_events_config", "kv_events_config"),
    Flag("server.host", "host", "host", "text"),
    Flag("server.port", "port", "port", "count"),
    Flag("server.served_model_name", "served_model_name", "served_model_name", caveat="Further names become aliases"),
    Flag("server.api_key_file", "api_key VLLM_API_KEY", "api_key", caveat="Ours names a file, so no key is copied"),
    Flag("server.tls.cert_file", "ssl_certfile", "ssl_certfile", "text"),
    Flag("server.tls.key_file", "ssl_keyfile", "ssl_keyfile", "text"),
    Flag("server.cors_origins", "allowed_origins", "", "list"),
    Flag("server.image_hosts", "allowed_media_domains", "", "list"),
    Flag("server.max_queued_requests", "", "max_queued_requests", "count"),
    Flag("server.allow_priority", "scheduling_policy", "", caveat="Ours is true for the policy `priority`"),
    Flag("supervision.step_timeout_s", "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "watchdog_timeout", "text"),
)

# These have no key of the same meaning, and a user should know more than that.
_REASONS = {
    "gpu_memory_utilization mem_fraction_static": (
        "it is a share of the whole GPU, whereas kv_cache_config.free_gpu_memory_fraction is one of what the weights "
        "leave free"
    ),
    "quantization": "the checkpoint's config gives its format, and nothing is quantised unless a recipe asks",
    "otlp_traces_endpoint": "theirs is gRPC by default; put an HTTP address in server.otlp_traces_endpoint",
    "hicache_ratio": "give the host tier a size in kv_cache_config.host_cache_size",
    "mamba_ssm_dtype mamba_ssm_cache_dtype mamba_cache_dtype": "the KDA state is always float32",
    "revision tokenizer tokenizer_path chat_template hf_overrides json_model_override_args": (
        "the model's own files are used, so answers may differ; name a folder that has the files you want"
    ),
    "generation_config override_generation_config preferred_sampling_params default_chat_template_kwargs": (
        "requests must give these values themselves, or answers may differ"
    ),
    "enable_lora lora_modules lora_paths": "LoRA adapters are not supported, so the base model answers",
    "trust_remote_code enable_auto_tool_choice tool_call_parser reasoning_parser dyn_tool_call_parser "
    "dyn_reasoning_parser enable_metrics": "tool calls, reasoning and metrics always work, and no remote code is run",
    "master_addr master_port dist_init_addr data_parallel_address data_parallel_rpc_port data_parallel_size_local "
    "distributed_executor_backend data_parallel_backend": "one launch starts and connects the ranks of all nodes",
}
NO_EQUIVALENT = {name: reason for names, reason in _REASONS.items() for name in names.split()}


def flag_named(name: str) -> Flag | None:
    """Returns the option with this name. Where the engines disagree, the one whose main name it is wins."""
    named = [(flag.names(engine), flag) for flag in FLAGS for engine in ENGINE_NAMES if name in flag.names(engine)]
    return min(named, key=lambda pair: pair[0].index(name))[1] if named else None
