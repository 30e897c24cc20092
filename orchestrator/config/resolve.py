"""This module fills in what a recipe leaves to be derived, and turns the recipe into `EngineSettings`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from kimi_launch.kernels.registry.support import KernelPolicy
from kimi_launch.orchestrator.config.hardware import GPUS
from kimi_launch.orchestrator.config.node_requirements import NodeRequirements
from kimi_launch.orchestrator.config.topology import gpu_name, nodes_per_instance, placed_sides
from kimi_launch.orchestrator.recipe import Recipe
from kimi_launch.orchestrator.recipe.schema import DRAFTERS, MAX_BATCH_SIZE, Speculation
from kimi_launch.orchestrator.recipe.sides import sides_of
from kimi_launch.orchestrator.utils.text import counted
from kimi_launch.workers.spec.drafter_config import DrafterConfig
from kimi_launch.workers.spec.model_config import ModelConfig
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.settings import EngineSettings, Role
from kimi_launch.workers.spec.weights.partition import balanced_partition

CPU_MAX_SEQ_LEN = 32768  # unless the recipe asks for more
GRAPH_PREFILL_TOKENS = (16, 32, *range(64, 577, 64))  # unless the recipe lists others


def parallel_config_of(recipe: Recipe) -> ParallelConfig:
    """Where preflight refuses the recipe's axes, it returns ones near them that can still be sized."""
    ranks = recipe.tensor_parallel_size
    groups = recipe.moe_expert_parallel_size or max(1, ranks // (recipe.moe_tensor_parallel_size or 1))
    replicas = (recipe.attention_dp_size or ranks) if recipe.enable_attention_dp else 1
    return ParallelConfig(
        tp_size=ranks,
        ep_size=min(groups, ranks),
        dp_size=next(size for size in range(replicas, 0, -1) if ranks % size == 0),
        dcp_size=recipe.decode_context_parallel_size,
        pp_size=recipe.pipeline_parallel_size,
    )


def layout_name(recipe: Recipe, *, with_dcp: bool = False) -> str:
    """Returns a name such as TEP16, 4 x TEP16, or TEP8xPP2 prefill + 2 x DEP16 decode."""
    return " + ".join(
        f"{side.instances} x " * (side.instances > 1)
        + parallel_config_of(side).name
        + dcp_suffix(side.decode_context_parallel_size) * with_dcp
        + f" {role}" * (role != "both")
        for role, side in sides_of(recipe).items()
    )


def dcp_suffix(size: int) -> str:
    """Returns what follows a layout's name where its DCP is shown, as in TEP16/DCP16."""
    return f"/DCP{size}" if size > 1 else ""


def num_replicas(recipe: Recipe) -> int:
    """Counts the replicas of all instances."""
    return sum(side.instances * parallel_config_of(side).dp_size for side in sides_of(recipe).values())


def node_requirements_of(recipe: Recipe) -> NodeRequirements:
    sides = placed_sides(recipe).values()
    kernels = [side.kernels for side in sides]
    return NodeRequirements(
        on_gpu=gpu_name(recipe) != "cpu",
        # FlashInfer's kernels run between Triton kernels of ours.
        uses_triton=any(each.backend != "torch" or each.mla_decode not in ("auto", "torch") for each in kernels),
        graphs_across_nodes=any(nodes_per_instance(side) > 1 and _cuda_graph_batch_sizes(side) for side in sides),
        cache_dir=recipe.kernels.cache_dir,
        cluster_env=recipe.cluster.env,
    )


def engine_settings(recipe: Recipe, model: ModelConfig, drafter: DrafterConfig | None = None) -> EngineSettings:
    cache, gpu, speculation = recipe.kv_cache_config, GPUS.get(gpu_name(recipe)), recipe.speculative_config
    dtype = model.dtype if recipe.dtype == "auto" else recipe.dtype
    kernels, graphs, moe = recipe.kernels, recipe.cuda_graph_config, recipe.moe_config
    settings = EngineSettings(
        model=model.first_layers(recipe.max_layers),
        checkpoint=None,
        parallel_config=parallel_config_of(recipe),
        dtype="float32" if dtype == "float32" else "bfloat16",
        kernels=KernelPolicy(
            kernels.backend,
            kernels.mla_decode,
            gpu.capability if gpu else None,
            kernels.on_mismatch,
            tuple(kernels.torch_operators),
        ),
        max_batch_size=recipe.max_batch_size,
        max_num_tokens=recipe.max_num_tokens,
        max_seq_len=recipe.max_seq_len or _default_max_seq_len(recipe, model),
        enable_chunked_prefill=recipe.enable_chunked_prefill,
        max_mixed_prefill_tokens=recipe.max_mixed_prefill_tokens,
        max_prefill_wait_steps=recipe.max_prefill_wait_steps,
        min_sequence_parallel_tokens=recipe.min_sequence_parallel_tokens,
        moe_max_num_tokens=moe.max_num_tokens if "max_num_tokens" in moe.model_fields_set else None,
        moe_split_projections=moe.split_projections,
        tokens_per_block=cache.tokens_per_block,
        kv_cache_max_tokens=cache.max_tokens,
        free_gpu_memory_fraction=cache.free_gpu_memory_fraction,
        fp8_cache=cache.dtype == "fp8",
        enable_block_reuse=cache.enable_block_reuse,
        periodic_snapshot_interval=cache.mamba_state_config.periodic_snapshot_interval,
        num_snapshots=cache.mamba_state_config.num_snapshots,
        cache_events=_cache_events(recipe),
        host_cache_size=int(cache.host_cache_size) if cache.enable_block_reuse else 0,
        cuda_graph_batch_sizes=_cuda_graph_batch_sizes(recipe),
        cuda_graph_enable_padding=graphs is None or graphs.enable_padding is not False,
        cuda_graph_prefill_tokens=_cuda_graph_prefill_tokens(recipe),
        cpu_graphs=graphs is not None,
        disable_overlap_scheduler=recipe.disable_overlap_scheduler,
        self_check=kernels.self_check,
        tuning=Path(kernels.tuning) if kernels.tuning else None,
        symmetric_all_reduce=kernels.all_reduce != "nccl",
        flashinfer_all_reduce=None if kernels.all_reduce == "auto" else kernels.all_reduce == "flashinfer",
        flashinfer_dispatch=None if kernels.moe_dispatch == "auto" else kernels.moe_dispatch == "flashinfer",
        fp8_weights=recipe.fp8_weights,
        fp8_activations=recipe.fp8_activations,
    )
    if speculation and speculation.decoding_type in DRAFTERS:
        settings = _with_drafting(settings, speculation, drafter)
    return _with_stages(settings, recipe)


def as_side(settings: EngineSettings, role: Role, whole: Recipe) -> EngineSettings:
    """Returns the settings for one side of the whole recipe's `disaggregation`."""
    assert whole.disaggregation is not None
    return replace(
        settings,
        role=role,
        kv_transport=whole.disaggregation.transport,
        # A replica that waits for a load takes no step, and must not count as hung.
        kv_transfer_timeout_s=min(whole.disaggregation.transfer_timeout_s, whole.supervision.step_timeout_s / 2),
        cache_events=_cache_events(whole),
    )


def partition_faults(recipe: Recipe, num_layers: int) -> Iterator[str]:
    """Yields the reasons why the layers cannot be cut into stages as the recipe asks."""
    stages, partition = recipe.pipeline_parallel_size, recipe.pp_partition
    layers = f"max_layers leaves {num_layers}" if recipe.max_layers == num_layers else f"the model has {num_layers}"
    if stages > num_layers:
        yield f"pipeline_parallel_size={stages} needs a layer for each stage, and {layers}"
    if partition is None:
        return
    if len(partition) != stages:
        yield f"pp_partition has {counted(len(partition), 'stage')}, and pipeline_parallel_size is {stages}"
    if (fewest := min(partition)) < 1:
        yield f"pp_partition gives stage {partition.index(fewest)} {fewest} layers, and each needs at least one"
    if sum(partition) != num_layers:
        yield f"pp_partition adds up to {counted(sum(partition), 'layer')}, and {layers}"


def _with_stages(settings: EngineSettings, recipe: Recipe) -> EngineSettings:
    """A partition that preflight refuses gives way to the default one, so that no impossible stage is ever sized."""
    num_layers = len(settings.model.layer_types)
    stages = min(recipe.pipeline_parallel_size, num_layers)
    settings = replace(settings, parallel_config=replace(settings.parallel_config, pp_size=stages))
    if stages == 1:
        return settings
    if recipe.pp_partition and not any(partition_faults(recipe, num_layers)):
        return replace(settings, pp_partition=tuple(recipe.pp_partition))
    return replace(settings, pp_partition=balanced_partition(settings))


def _with_drafting(settings: EngineSettings, speculation: Speculation, drafter: DrafterConfig | None) -> EngineSettings:
    return replace(
        settings,
        max_draft_len=speculation.max_draft_len or 0,
        drafter=_as_asked(drafter, speculation) if drafter and speculation.decoding_type == "DSpark" else None,
        max_matching_ngram_size=speculation.max_matching_ngram_size,
        draft_backoff=speculation.backoff,
    )


def _cache_events(recipe: Recipe) -> Literal["none", "hashes", "full"]:
    """Outside subscribers need whole events. Our own router needs only hashes, and only if it has a choice."""
    if recipe.kv_events:
        return "full"
    return "hashes" if num_replicas(recipe) > 1 else "none"


def _as_asked(drafter: DrafterConfig, speculation: Speculation) -> DrafterConfig:
    """Returns the drafter's config with the recipe's window and way of reading the target's layers."""
    window = drafter.mla.sliding_window if speculation.sliding_window is None else speculation.sliding_window or None
    return replace(drafter, mla=replace(drafter.mla, sliding_window=window), taps=speculation.taps)


def _cuda_graph_batch_sizes(recipe: Recipe) -> tuple[int, ...]:
    """Returns the sizes listed, or sizes that double. Where graphs gain nothing or cost much, they are opt-in."""
    graphs, kernels = recipe.cuda_graph_config, recipe.kernels
    # Torch's MLA decode reads the whole width of a page table, and a graph's is as wide as max_seq_len.
    in_torch = (kernels.backend if kernels.mla_decode == "auto" else kernels.mla_decode) == "torch"
    if graphs is None or ((gpu_name(recipe) == "cpu" or in_torch) and not graphs.enable_padding):
        return ()
    asked = graphs.max_batch_size or max(graphs.batch_sizes, default=MAX_BATCH_SIZE)
    largest = min(asked, recipe.max_batch_size, recipe.max_num_tokens)
    sizes = graphs.batch_sizes or [2**power for power in range(largest.bit_length())]
    return (*sorted({size for size in sizes if size < largest}), largest)


def _cuda_graph_prefill_tokens(recipe: Recipe) -> tuple[int, ...]:
    graphs = recipe.cuda_graph_config
    if graphs is None or not _cuda_graph_batch_sizes(recipe):
        return ()
    sizes = GRAPH_PREFILL_TOKENS if graphs.prefill_tokens is None else graphs.prefill_tokens
    return tuple(sorted({min(size, recipe.max_num_tokens) for size in sizes}))


def _default_max_seq_len(recipe: Recipe, model: ModelConfig) -> int:
    cap = recipe.kv_cache_config.max_tokens or (CPU_MAX_SEQ_LEN if gpu_name(recipe) == "cpu" else None)
    return max(2, min(model.max_position_embeddings, cap or model.max_position_embeddings))
