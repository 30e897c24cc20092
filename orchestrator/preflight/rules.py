"""The reasons for which a recipe cannot work."""

from collections.abc import Iterator

from kimi_launch.orchestrator.preflight.hardware import GIB, GPUS
from kimi_launch.orchestrator.preflight.report import Finding
from kimi_launch.orchestrator.preflight.resolve import gpus_per_node, node_count
from kimi_launch.orchestrator.recipe import Recipe
from kimi_launch.workers.spec.inventory import rank_weights_bytes
from kimi_launch.workers.spec.settings import EngineSettings


def problems(recipe: Recipe, settings: EngineSettings) -> Iterator[Finding]:
    yield from _unsupported(recipe, settings)
    yield from _topology(recipe)
    undivided = list(_divisibility(settings))
    yield from undivided or _memory(recipe, settings)


def warnings(recipe: Recipe, settings: EngineSettings) -> Iterator[Finding]:
    if settings.max_prompt_tokens < settings.max_seq_len:
        yield Finding(
            "long_prompts",
            f"with enable_chunked_prefill off, a prompt over max_num_tokens ({settings.max_num_tokens:,}) is refused",
        )


def _unsupported(recipe: Recipe, settings: EngineSettings) -> Iterator[Finding]:
    cache = recipe.kv_cache_config
    asked = {
        "decode_context_parallel_size=1": recipe.decode_context_parallel_size > 1,
        "fp8_weights=false": recipe.fp8_weights,
        "kv_cache_config.dtype=auto": cache.dtype not in ("auto", settings.dtype),
        "kv_cache_config.host_cache_size=0": cache.host_cache_size > 0,
        "speculative_config=null": recipe.speculative_config is not None,
        "kv_events=null": recipe.kv_events is not None,
        "kernels.mla_decode=auto": recipe.kernels.mla_decode in ("trtllm-gen", "cute-dsl"),
    }
    for way_out in filter(asked.get, asked):
        key = way_out.partition("=")[0]
        yield Finding("unsupported", f"the engine does not support this {key}; use --set {way_out}")


def _topology(recipe: Recipe) -> Iterator[Finding]:
    ranks, nodes, per_node = recipe.tensor_parallel_size, node_count(recipe), gpus_per_node(recipe)
    if ranks % nodes or ranks // nodes > per_node:
        yield Finding(
            "topology",
            f"{ranks} ranks cannot be spread evenly over {nodes} nodes of {per_node} GPUs; "
            "use --set cluster.nodes=null",
        )


def _divisibility(settings: EngineSettings) -> Iterator[Finding]:
    model, layout = settings.model, settings.layout
    for heads in sorted({model.kda.heads, model.mla.heads}):
        if heads % layout.replica_ranks:
            yield Finding(
                "divisibility",
                f"{heads} heads do not divide over {layout.ranks} ranks; "
                "use a tensor_parallel_size that divides them, or enable_attention_dp",
            )
    if model.moe.experts % layout.expert_groups or layout.ranks % layout.expert_groups:
        yield Finding(
            "divisibility",
            f"{model.moe.experts} experts do not divide into {layout.expert_groups} groups of {layout.ranks} ranks; "
            "use a moe_expert_parallel_size that divides both",
        )


def _memory(recipe: Recipe, settings: EngineSettings) -> Iterator[Finding]:
    weights = rank_weights_bytes(settings.model, settings.layout, settings.dtype)
    gpu = GPUS.get(recipe.cluster.gpu or "")
    if gpu and weights > gpu.memory_bytes:
        yield Finding(
            "memory",
            f"a {settings.layout.name} rank's weights take {weights / GIB:.1f} GiB, and a {gpu.name} has "
            f"{gpu.memory_gib:.1f} GiB; use more ranks, TEP in place of DEP, or a larger GPU",
        )
    cap = settings.max_cache_tokens
    if cap and settings.pages_for(cap) < settings.pages_for(settings.max_seq_len):
        yield Finding(
            "memory",
            f"kv_cache_config.max_tokens ({cap:,}) cannot hold one sequence of max_seq_len "
            f"({settings.max_seq_len:,}); use --set max_seq_len={cap}",
        )
