"""This module lists the keys of TensorRT-LLM's `TorchLlmArgs` that are not ours, so that its files read as they are."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic import BaseModel

from kimi_launch.orchestrator.recipe.document import KeyPath


def _keys(names: str, *section: str) -> set[KeyPath]:
    return {(*section, name) for name in names.split()}


# These tune, log or instrument that engine, and change no answer.
IGNORED = (
    _keys("""
        allreduce_strategy attention_dp_config attn_backend backend batch_wait_max_tokens_ratio
        batch_wait_timeout_iters batch_wait_timeout_ms bounded_replay_on_generation build_config
        checkpoint_io_policy cp_config disable_flashinfer_sampling disable_mm_encoder enable_autotuner
        enable_early_first_token_response enable_encoder_decoder_mixed_cuda_graph enable_energy_metrics
        enable_in_graph_sampling enable_iter_perf_stats enable_iter_req_stats enable_layerwise_nvtx_marker
        enable_lm_head_tp_in_adp enable_locality_domains enable_low_latency_host_dispatch enable_min_latency
        enable_mla_skip_correction enable_resource_governor enable_speculative_beam_history_d2h
        enable_tokenization_cache enable_tqdm encoder_cuda_graph_config encoder_max_batch_size
        encoder_max_num_tokens fail_fast_on_attention_window_too_large garbage_collection_gen0_threshold
        gms_config guided_decoding_backend iter_perf_stats_interval iter_stats_max_iterations
        layer_wise_benchmarks_config max_input_len max_stats_len mla_skip_correction_threshold multimodal_config
        mx_config num_postprocess_workers num_serve_frontends nvfp4_gemm_config orchestrator_type
        otlp_traces_endpoint peft_cache_config per_request_spec_decode_stats perf_metrics_max_requests
        perf_metrics_output_dir postprocess_tokenizer_dir prefill_capture_num_tokens prefill_cuda_graph_backend
        print_iter_log prometheus_metrics_config ray_placement_config ray_worker_nsight_options reasoning_parser
        reorder_policy_config request_stats_max_iterations return_perf_metrics sampler_force_async_worker
        sampler_type scheduler_config stream_interval telemetry_config tokenizer_mode torch_compile_config
        trust_remote_code use_cute_dsl_bf16_bmm use_cute_dsl_bf16_gemm use_cute_dsl_blockscaling_bmm
        use_cute_dsl_blockscaling_mm use_fine_grained_sync
        """)
    | _keys(
        """
        attention_dp_events_gather_period_ms avg_seq_len block_reuse_config block_reuse_policy
        copy_on_partial_reuse disk_cache_path disk_prefetch_num_reqs enable_kv_pool_rebalance enable_partial_reuse
        enable_swa_scratch_reuse fp8_context_mla_kv_len_cap iteration_stats_interval kv_cache_event_hash_algo
        mamba_ssm_philox_rounds mamba_ssm_stochastic_rounding max_util_for_resume onboard_blocks pool_ratio
        secondary_offload_min_priority sink_token_length use_kv_cache_manager_v2 use_uvm
        """,
        "kv_cache_config",
    )
    | _keys(
        "additional_snapshot_offsets_from_end additional_snapshot_offsets_from_start enable_branch_snapshot",
        "kv_cache_config",
        "mamba_state_config",
    )
    | _keys("backend disable_finalize_fusion load_balancer use_low_precision_moe_combine", "moe_config")
    | _keys(
        """
        acceptance_rate_threshold acceptance_rate_window_size advanced_sampling_mode allow_advanced_sampling
        ancestral_draft_sampling attention_backend confidence_calibration_path confidence_cost_table_path
        confidence_min_predicted_gain confidence_sps_table_path confidence_sts_path draft_len_schedule
        enable_confidence_scheduling enable_fused_confidence_scheduler enable_penalty global_pool_size max_concurrency
        max_total_draft_tokens moe_backend use_rejection_sampling
        """,
        "speculative_config",
    )
)


class Feature(NamedTuple):
    """This is a feature of TensorRT-LLM that we lack."""

    name: str
    off: tuple[str, ...] = ()  # values that ask for nothing, besides null, false and an empty section


def _feature(names: str, feature: str, *off: str, section: KeyPath = ()) -> dict[KeyPath, Feature]:
    return dict.fromkeys(_keys(names, *section), Feature(feature, off))


_CACHE, _DRAFTER = ("kv_cache_config",), ("speculative_config",)

# These ask for something that we lack.
LACKING = (
    _feature("context_parallel_size", "context parallelism on extra GPUs", "1")
    | _feature("moe_cluster_parallel_size", "expert cluster parallelism", "1", "-1")
    | _feature("cache_transceiver_config", "its own cache transfer in place of our disaggregation section")
    | _feature("dwdp_config", "distributed-weight data parallelism")
    | _feature("enable_lora lora_config", "LoRA adapters")
    | _feature("max_beam_width", "beam search", "1")
    | _feature("tokenizer custom_tokenizer tokenizer_revision skip_tokenizer_init", "a choice of tokenizer")
    | _feature("revision hf_revision", "a model revision (download it, and give the folder)", "main")
    | _feature("model_kwargs", "changes to the model's config")
    | _feature("sparse_attention_config", "sparse attention")
    | _feature("kv_cache_compression_config", "cache compression")
    | _feature("force_dynamic_quantization quant_config calib_config", "quantisation while loading")
    | _feature("kv_connector_config", "an external KV store")
    | _feature("checkpoint_loader checkpoint_format", "another checkpoint format", "hf")
    | _feature("post_processor_hook batched_logits_processor ray_worker_extension_cls", "plug-in code")
    | _feature("gather_generation_logits enable_return_routed_experts", "returning the model's internals")
    | _feature("decoding_config", "the older decoding modes")
    | _feature("generation_config", "sampling defaults from the checkpoint", "trtllm")
    | _feature("encode_only mm_encoder_only", "encoder-only serving")
    | _feature("sleep_config", "sleeping and waking")
    | _feature("mode", "encoder graphs", "decode", section=("cuda_graph_config",))
    | _feature("max_attention_window", "attention windows", section=_CACHE)
    | _feature("disk_cache_size", "a cache on disk", "0", section=_CACHE)
    | _feature("cross_kv_cache_fraction", "a cross-attention cache", section=_CACHE)
    | _feature("event_buffer_max_size kv_events_config", "its own KV events (ours are kv_events)", "0", section=_CACHE)
    | _feature("mamba_ssm_cache_dtype", "a 16-bit KDA state", "auto", "float32", section=_CACHE)
    | _feature("max_gpu_total_bytes", "a cache cap in bytes (ours is max_tokens)", "0", section=_CACHE)
    | _feature("enable_global_pool", "drafts from other requests' text", section=_DRAFTER)
    | _feature("load_format", "a drafter with random weights", "auto", section=_DRAFTER)
    | _feature(
        "block_size markov_head_type markov_rank mask_token_id target_layer_ids",
        "changes to the drafter's config",
        section=_DRAFTER,
    )
)

# Other names for keys of ours.
RENAMED: dict[KeyPath, KeyPath] = {
    ("gpus_per_node",): ("cluster", "gpus_per_node"),
    ("env_overrides",): ("cluster", "env"),
    (*_DRAFTER, "speculative_model_dir"): (*_DRAFTER, "speculative_model"),
    (*_CACHE, "mamba_state_cache_interval"): (*_CACHE, "mamba_state_config", "periodic_snapshot_interval"),
}


def foreign_values(section: BaseModel, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yields those of a recipe's keys that are not in our schema, with their values."""
    for name, value in section:
        if name not in type(section).model_fields:
            yield (*path, name), value
        elif isinstance(value, BaseModel):
            yield from foreign_values(value, (*path, name))


def lacking_feature(path: KeyPath, value: Any) -> str | None:
    """Returns what this key asks for that we cannot do, if anything."""
    feature = LACKING.get(path)
    if feature is None or not value or str(value).lower() in ("false", "no", "off", *feature.off):
        return None
    return feature.name
