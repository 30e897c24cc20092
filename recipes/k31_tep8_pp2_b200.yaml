# yaml-language-server: $schema=recipe.schema.json
# Kimi K3.1 on two nodes of 8 B200s, for agents. Each node is a pipeline stage, and DSpark drafts.
model: moonshotai/Kimi-K3.1-Pro
cluster: {gpu: b200}
tensor_parallel_size: 8
pipeline_parallel_size: 2
decode_context_parallel_size: 8
max_batch_size: 32
max_num_tokens: 8192
kv_cache_config:
  host_cache_size: 64GiB  # on each rank: 512 GiB of a node's memory
speculative_config:
  decoding_type: DSpark  # the model's own
  max_draft_len: 7
