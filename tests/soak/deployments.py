"""The deployment under test, and the plain one that says what its answers should be."""

import os

from tests.support.deployments.ports import tcp
from tests.support.deployments.server import launched, served
from tests.support.golden import LAYOUTS, ROOT

MAX_SEQ_LEN = 768
STEP_TOKENS = 96
MOST_REPLICAS = 3

_ONE_THREAD = "cluster.env={OMP_NUM_THREADS: '1'}"  # a toy gains nothing from more, and on a busy machine they spin
_LATE_STEPS = {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests/support/late_steps"), os.getenv("PYTHONPATH", "")])}
_CRAMPED = [
    "max_batch_size=6",
    f"max_seq_len={MAX_SEQ_LEN}",
    f"max_num_tokens={STEP_TOKENS}",
    f"kv_cache_config={{max_tokens: {MAX_SEQ_LEN}, tokens_per_block: 16, host_cache_size: 3MiB}}",
    "kv_cache_config.mamba_state_config.periodic_snapshot_interval=128",
    "cuda_graph_config.enable_padding=true",
]
_BY_TOKEN = "min_sequence_parallel_tokens=32"
PROFILES = {
    "tep": ("demo_dspark", "decode_context_parallel_size=2", "moe_config.split_projections=true"),
    "dep": ("demo", "enable_attention_dp=true"),
    "pp": ("demo_dspark", "pipeline_parallel_size=2", "decode_context_parallel_size=2", _BY_TOKEN),
    "dp_tp": ("demo", *LAYOUTS["DP2xTP2"], "decode_context_parallel_size=2", _BY_TOKEN),
    "fleet": (
        "demo_dspark",
        "disaggregation={transport: nixl, min_remote_tokens: 24}",
        "disaggregation.prefill={tensor_parallel_size: 1, pipeline_parallel_size: 2}",
        "disaggregation.decode={instances: 2, decode_context_parallel_size: 2}",
    ),
}


def drafts(profile):
    return PROFILES[profile][0] == "demo_dspark"


def under_test(profile, access, events_port, replay_port, restarts, kernel_cache):
    recipe, *layout = PROFILES[profile]
    settings = [
        *layout,
        *_CRAMPED,
        _ONE_THREAD,
        "server.allow_priority=true",
        *access,
        f"kv_events.endpoint={tcp(events_port)}",
        f"kv_events.replay_endpoint={tcp(replay_port)}",
        "kv_events.buffer_steps=256",  # by default it would still be filling long after the warm-up
        f"supervision.max_restarts={restarts}",
        f"kernels.cache_dir={kernel_cache}",
    ]
    return launched(recipe, *(word for setting in settings for word in ("--set", setting)), env=_LATE_STEPS)


def plain(kernel_cache):
    return served(
        "demo",
        "tensor_parallel_size=1",
        f"max_seq_len={MAX_SEQ_LEN}",
        "kv_cache_config.enable_block_reuse=false",
        "cuda_graph_config=null",
        "disable_overlap_scheduler=true",
        f"kernels.cache_dir={kernel_cache}",
        _ONE_THREAD,
    )
