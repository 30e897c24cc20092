"""This random Kimi-Linear of 181M parameters is large enough to time, and small enough for two cores."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple

from kimi_launch.workers.model.loader.random_weights import write_random_checkpoint
from kimi_launch.workers.spec.model_config import read_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.settings import EngineSettings

CONFIG: dict[str, Any] = {
    "architectures": ["KimiLinearForCausalLM"],
    "model_type": "kimi_linear",
    "dtype": "bfloat16",
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
    "vocab_size": 8192,
    "hidden_size": 768,
    "num_hidden_layers": 8,
    "max_position_embeddings": 1048576,
    "rms_norm_eps": 1e-5,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "linear_attn_config": {
        "full_attn_layers": [4, 8],
        "kda_layers": [1, 2, 3, 5, 6, 7],
        "num_heads": 8,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
    },
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "q_lora_rank": None,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "mla_use_nope": True,
    "first_k_dense_replace": 1,
    "intermediate_size": 2048,
    "num_experts": 32,
    "num_experts_per_token": 4,
    "num_shared_experts": 1,
    "moe_intermediate_size": 256,
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "routed_scaling_factor": 2.446,
    "num_expert_group": 1,
    "topk_group": 1,
}


class Workload(NamedTuple):
    name: str
    batch: int
    prompt_tokens: int
    new_tokens: int  # 1: prefill is what is timed

    def prompts(self, rng: random.Random) -> list[list[int]]:
        return [rng.choices(range(3, CONFIG["vocab_size"]), k=self.prompt_tokens) for _ in range(self.batch)]


WORKLOADS = (
    Workload("prefill, 512 tokens", 1, 512, 1),
    Workload("decode, batch 16", 16, 32, 64),
    Workload("decode, batch 1", 1, 32, 128),
)


@contextmanager
def random_checkpoint() -> Iterator[Path]:
    with TemporaryDirectory() as folder:
        write_random_checkpoint(CONFIG, Path(folder))
        yield Path(folder)


def engine_settings(folder: Path, dtype: Literal["bfloat16", "float32"], layout: ParallelConfig) -> EngineSettings:
    return EngineSettings(
        model=read_config(folder),
        checkpoint=folder,
        parallel_config=layout,
        dtype=dtype,
        max_batch_size=16,
        max_num_tokens=2048,
        max_seq_len=2048,
    )
