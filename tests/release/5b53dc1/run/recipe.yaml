model: nano-k3
cluster:
  gpu: cpu
  nodes: null
  gpus_per_node: null
  host_memory: null
  env: {}
tensor_parallel_size: 2
moe_expert_parallel_size: null
moe_tensor_parallel_size: null
enable_attention_dp: false
decode_context_parallel_size: 1
dtype: float32
fp8_weights: false
load_format: auto
max_layers: null
max_batch_size: 16
max_num_tokens: 8192
max_seq_len: 1024
enable_chunked_prefill: true
disable_overlap_scheduler: false
cuda_graph_config:
  max_batch_size: null
  batch_sizes: []
  enable_padding: null
moe_config:
  max_num_tokens: 16384
kv_cache_config:
  dtype: auto
  free_gpu_memory_fraction: 0.9
  max_tokens: null
  tokens_per_block: 64
  enable_block_reuse: true
  host_cache_size: 8388608
  mamba_state_config:
    periodic_snapshot_interval: 32768
speculative_config:
  decoding_type: DSpark
  max_draft_len: 7
  backoff: true
  max_matching_ngram_size: null
  speculative_model: nano-k3-dspark
  sliding_window: 128
  taps: prefix
kernels:
  backend: auto
  mla_decode: auto
  all_reduce: auto
  tuning: null
  self_check: true
kv_events: null
server:
  host: 127.0.0.1
  port: 0
  api_key_file: null
  served_model_name: kimi-k3
  max_queued_requests: 1024
  image_hosts: []
supervision:
  startup_timeout_s: 900.0
  step_timeout_s: 120.0
  max_restarts: 3
  drain_timeout_s: 20.0
  node_timeout_s: 30.0
slurm:
  account: null
  partition: null
  qos: null
  time: null
  setup: null
  container: null
  directives: []
