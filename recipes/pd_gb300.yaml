# yaml-language-server: $schema=recipe.schema.json
# Kimi K3 on 64 GB300s, with prefill and decode apart, so that a long prompt does not hold up the streams.
model: moonshotai/Kimi-K3
cluster: {gpu: gb300}
max_num_tokens: 8192
kv_cache_config:
  host_cache_size: 64GiB  # on each rank: 256 GiB of a node's memory
disaggregation:
  prefill: {instances: 2, tensor_parallel_size: 8, pipeline_parallel_size: 2, decode_context_parallel_size: 8}
  decode: {instances: 2, tensor_parallel_size: 16, decode_context_parallel_size: 16, max_batch_size: 128}
speculative_config:
  decoding_type: DSpark  # the model's own
  max_draft_len: 7
