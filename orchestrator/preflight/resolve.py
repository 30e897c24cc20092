"""Fill in what a recipe leaves to be derived."""

import math
from pathlib import Path

from kimi_launch.orchestrator.preflight.hardware import GPUS
from kimi_launch.orchestrator.recipe import Recipe, RecipeError
from kimi_launch.workers.spec.config import ModelConfig
from kimi_launch.workers.spec.layout import Layout
from kimi_launch.workers.spec.settings import EngineSettings

CPU_MAX_SEQ_LEN = 32768  # unless the recipe asks for more


def gpu_name(recipe: Recipe) -> str:
    if recipe.cluster.gpu is None:
        raise RecipeError(f"the recipe names no GPU; set cluster.gpu or pass --gpu, to one of: {', '.join(GPUS)}, cpu")
    return recipe.cluster.gpu


def gpus_per_node(recipe: Recipe) -> int:
    """As many as the recipe says, or as that GPU's usual node has. A CPU node takes any number of ranks."""
    usual = GPUS[name].per_node if (name := gpu_name(recipe)) in GPUS else recipe.tensor_parallel_size
    return recipe.cluster.gpus_per_node or usual


def node_count(recipe: Recipe) -> int:
    """As many as the recipe says, or the fewest that share the ranks evenly."""
    ranks = recipe.tensor_parallel_size
    fewest = math.ceil(ranks / gpus_per_node(recipe))
    return recipe.cluster.nodes or next(nodes for nodes in range(fewest, ranks + 1) if ranks % nodes == 0)


def engine_settings(recipe: Recipe, model: ModelConfig, checkpoint: Path | None = None) -> EngineSettings:
    ranks, cache = recipe.tensor_parallel_size, recipe.kv_cache_config
    dtype = model.dtype if recipe.dtype == "auto" else recipe.dtype
    return EngineSettings(
        model=model.first_layers(recipe.max_layers),
        checkpoint=checkpoint,
        layout=Layout(ranks, recipe.moe_expert_parallel_size or ranks, recipe.enable_attention_dp),
        dtype="float32" if dtype == "float32" else "bfloat16",
        kernel_backend=recipe.kernels.backend,
        mla_decode=recipe.kernels.mla_decode,
        max_batch_size=recipe.max_batch_size,
        max_num_tokens=recipe.max_num_tokens,
        max_seq_len=recipe.max_seq_len or _default_max_seq_len(recipe, model),
        chunked_prefill=recipe.enable_chunked_prefill,
        max_expert_tokens=recipe.moe_config.max_num_tokens,
        page_size=cache.tokens_per_block,
        max_cache_tokens=cache.max_tokens,
        free_memory_fraction=cache.free_gpu_memory_fraction,
    )


def _default_max_seq_len(recipe: Recipe, model: ModelConfig) -> int:
    cap = recipe.kv_cache_config.max_tokens or (CPU_MAX_SEQ_LEN if gpu_name(recipe) == "cpu" else None)
    return min(model.max_positions, cap or model.max_positions)
