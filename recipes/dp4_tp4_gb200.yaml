# yaml-language-server: $schema=recipe.schema.json
# Kimi K3 on 16 GB200s of one NVL72 rack, for many agents. Each node is a replica with its own requests.
model: moonshotai/Kimi-K3
cluster: {gpu: gb200}
tensor_parallel_size: 16
enable_attention_dp: true
attention_dp_size: 4
decode_context_parallel_size: 4
max_batch_size: 32  # on each replica
max_num_tokens: 8192
kv_cache_config:
  host_cache_size: 64GiB  # on each rank: 256 GiB of a node's memory
