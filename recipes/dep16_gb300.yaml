# yaml-language-server: $schema=recipe.schema.json
# Kimi K3 on 16 GB300s of one NVL72 rack. Each rank has its own requests, for the most throughput.
model: moonshotai/Kimi-K3
cluster: {gpu: gb300}
tensor_parallel_size: 16
enable_attention_dp: true
max_batch_size: 32  # on each rank
max_num_tokens: 8192
max_seq_len: 131072
kv_cache_config:
  mamba_state_config: {num_snapshots: 64}  # two for each request; the default share is just short of that
