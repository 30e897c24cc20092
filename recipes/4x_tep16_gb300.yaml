# yaml-language-server: $schema=recipe.schema.json
# Kimi K3 on 64 GB300s, for agents: four copies of 16 behind one address, each of which fails and restarts alone.
model: moonshotai/Kimi-K3
cluster: {gpu: gb300}
instances: 4
tensor_parallel_size: 16
decode_context_parallel_size: 16
max_batch_size: 128  # in each instance
max_num_tokens: 8192
kv_cache_config:
  host_cache_size: 64GiB  # on each rank: 256 GiB of a node's memory
speculative_config:
  decoding_type: DSpark  # the model's own
  max_draft_len: 7
