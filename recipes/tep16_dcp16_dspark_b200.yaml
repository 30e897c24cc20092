# yaml-language-server: $schema=recipe.schema.json
# Kimi K3 on two nodes of 8 B200s, for long conversations: DSpark drafts, and each rank holds a sixteenth of the pages.
model: moonshotai/Kimi-K3
cluster: {gpu: b200}
tensor_parallel_size: 16
decode_context_parallel_size: 16
max_batch_size: 16
max_num_tokens: 8192
kv_cache_config:
  dtype: fp8
  host_cache_size: 2GiB  # on each rank: 32 GiB in all
kernels:
  mla_decode: triton  # DCP16 shows it all 96 heads, which auto refuses with an FP8 cache
speculative_config:
  decoding_type: DSpark  # the model's own
  max_draft_len: 7
