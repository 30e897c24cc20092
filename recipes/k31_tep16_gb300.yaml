# yaml-language-server: $schema=recipe.schema.json
# Kimi K3.1 on 16 GB300s of one NVL72 rack, for agents. All ranks work on every request, and DSpark drafts.
model: moonshotai/Kimi-K3.1-Pro
cluster: {gpu: gb300}
tensor_parallel_size: 16
max_batch_size: 32
max_num_tokens: 8192
kv_cache_config:
  host_cache_size: 64GiB  # on each rank: 256 GiB of a node's memory
speculative_config:
  decoding_type: DSpark  # the model's own
  max_draft_len: 7
