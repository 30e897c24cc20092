"""Settings for the parts of the controller that follow the cache."""

from kimi_launch.workers.spec.model_config import read_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.settings import EngineSettings
from tests.support.golden import MODELS

BLOCK = 4  # as in kv_events.json


def dep_settings(replicas, dcp_size=1, **changes):
    ranks = replicas * dcp_size
    return EngineSettings(
        model=read_config(MODELS["mini-k3"]),
        checkpoint=None,
        parallel_config=ParallelConfig(ranks, ranks, dp_size=replicas, dcp_size=dcp_size),
        dtype="float32",
        max_batch_size=4,
        max_num_tokens=64,
        max_seq_len=256,
        tokens_per_block=BLOCK,
        **changes,
    )
