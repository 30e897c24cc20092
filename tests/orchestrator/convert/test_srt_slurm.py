"""srt-slurm's files, in its older form and in its newer one."""

import pytest

from kimi_launch.orchestrator.recipe import RecipeError

AGGREGATED = """
name: pair
model: {path: k3, container: some.sqsh}
identity: {model: {repo: moonshotai/Kimi-K3}}
slurm: {time_limit: 2:00:00}
sbatch_directives: {exclusive: "", comment: two words}
resources: {gpu_type: GB200, gpus_per_node: 4, agg_nodes: 8, agg_workers: 2}
environment: {NCCL_DEBUG: WARN}
backend:
  type: vllm
  aggregated_environment: {VLLM_SOMETHING: "1"}
  vllm_config:
    aggregated:
      max-num-seqs: 8
      tensor-parallel-size: 4
      data-parallel-size: 4
      enable-expert-parallel: true
      no-enable-prefix-caching: true
      kv-transfer-config: '{"kv_connector": "SimpleCPUOffloadConnector", "kv_role": "kv_both",
        "kv_connector_extra_config": {"cpu_bytes_to_use": 8589934592}}'
      max-num-seqs: 24
benchmark: {type: manual}
"""
OLDER = """
model: {path: "hf:moonshotai/Kimi-K3"}
resources: {gpu_type: b300, gpus_per_node: 8, prefill_nodes: 1, prefill_workers: 1, decode_nodes: 2, decode_workers: 2}
backend:
  sglang_config:
    prefill: {pp_size: 8, context_length: 65536}
    decode: {tp-size: 8, ep-size: 8, dcp-size: 8, context-length: 65536, disable-radix-cache: false}
"""
NEWER = """
model: {path: moonshotai/Kimi-K3}
resources: {gpu_type: b300, gpus_per_node: 8}
engine: sglang
roles:
  prefill: {nodes: 1, workers: 1, args: {pp_size: 8, context_length: 65536}}
  decode:
    nodes: 2
    workers: 2
    args: {tp-size: 8, ep-size: 8, dcp-size: 8, context-length: 65536, disable-radix-cache: false}
"""


def test_workers_become_instances(converted):
    result = converted(AGGREGATED)
    assert result.keys == {
        "model": "moonshotai/Kimi-K3",
        "cluster": {"gpu": "gb200", "nodes": 8, "gpus_per_node": 4, "env": {"NCCL_DEBUG": "WARN"}},
        "instances": 2,
        "tensor_parallel_size": 16,
        "enable_attention_dp": True,
        "attention_dp_size": 4,
        "max_batch_size": 24,
        "kv_cache_config": {"enable_block_reuse": False, "host_cache_size": "2GiB"},
        "slurm": {"time": "2:00:00", "directives": ["--exclusive", "--comment='two words'"]},
    }
    for named in ("max-num-seqs is repeated", "VLLM_SOMETHING", "model.container", "benchmark"):
        assert named in result.notes


def test_both_forms_give_the_same_sides(converted):
    keys = converted(OLDER).keys
    assert keys == converted(NEWER).keys
    assert (keys["model"], keys["cluster"]["nodes"], keys["max_seq_len"]) == ("moonshotai/Kimi-K3", 3, 65536)
    assert keys["disaggregation"] == {
        "prefill": {"tensor_parallel_size": 1, "pipeline_parallel_size": 8},
        "decode": {
            "instances": 2,
            "tensor_parallel_size": 8,
            "decode_context_parallel_size": 8,
            "kv_cache_config": {"enable_block_reuse": True},
        },
    }


def test_a_gpu_that_we_lack_is_named(converted):
    result = converted(AGGREGATED.replace("GB200", "mi355x"))
    assert "gpu" not in result.keys["cluster"]
    assert "mi355x (that GPU is not supported)" in result.notes


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (AGGREGATED.replace("agg_nodes: 8", "agg_nodes: 4"), "has 8 GPUs, and its parallel sizes need 16"),
        (AGGREGATED.replace("type: vllm", "type: trtllm"), "is for 'trtllm'"),
        (AGGREGATED.replace("agg_workers: 2", "agg_workers: two"), "resources.agg_workers is 'two'"),
        (AGGREGATED.replace(", agg_workers: 2", ""), "has no workers"),
        (AGGREGATED + "sweep: {size: [1, 2]}", "several jobs"),
    ],
    ids=range(5),
)
def test_a_refusal_gives_its_reason(converted, text, reason):
    with pytest.raises(RecipeError, match=reason):
        converted(text)
