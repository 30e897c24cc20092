"""This module chooses the settings at which the doctor tries the kernels."""

from dataclasses import replace
from typing import Any

from kimi_launch.kernels.registry.attention_kernels import MlaDecodeBackend
from kimi_launch.kernels.registry.candidate import Capability
from kimi_launch.kernels.registry.support import Backend
from kimi_launch.workers.spec.drafter_config import parse_drafter_config
from kimi_launch.workers.spec.miniature import miniature_config, miniature_drafter_config
from kimi_launch.workers.spec.model_config import parse_config
from kimi_launch.workers.spec.settings import EngineSettings

DEFAULT_RECIPE = "tep16_b200"  # with `default_changes`, which bring in the remaining operators of K3


def default_changes(*, of_k3: bool) -> list[str]:
    """DSpark has kernels of its own, but its drafter suits no other model."""
    drafting = "DSpark, speculative_model: Inferact/Kimi-K3-DSpark" if of_k3 else "SA"
    return [f"speculative_config={{decoding_type: {drafting}, max_draft_len: 3}}", "fp8_weights=true"]


def as_one_stage(settings: EngineSettings) -> EngineSettings:
    """Returns one stage with all the layers. Its ranks have the kernels and the shapes of every real stage's.

    No peer is here to show whether a launch would split the MoE's projections, so they are split unless it may not.
    """
    return replace(
        settings,
        parallel_config=replace(settings.parallel_config, pp_size=1),
        pp_partition=(),
        moe_split_projections=settings.moe_split_projections is not False,
    )


def on_gpu(settings: EngineSettings, capability: Capability) -> EngineSettings:
    """Returns the settings with the kernels that this GPU would get, whichever GPU the recipe names."""
    return replace(settings, kernels=replace(settings.kernels, capability=capability))


def interpreted(settings: EngineSettings) -> EngineSettings:
    """Returns a miniature in the same layout, with Triton's kernels wherever the recipe does not ask for torch's.

    It is FP32 because Triton 3.6 cannot interpret MXFP4 experts in BF16.
    """
    model, drafter, asked = settings.model, settings.drafter, settings.kernels
    backend: Backend = "torch" if asked.backend == "torch" else "triton"
    mla_decode: MlaDecodeBackend = "torch" if asked.mla_decode == "torch" else "triton"
    if asked.mla_decode == "auto":
        mla_decode = "torch" if backend == "torch" else "triton"
    # Larger steps would take minutes, and no tile depends on a step's size in FP32.
    tokens = min(settings.max_num_tokens, 32)
    return replace(
        settings,
        model=parse_config(miniature_config(model, settings.parallel_config)),
        drafter=drafter and parse_drafter_config(miniature_drafter_config(drafter, model)),
        dtype="float32",
        max_num_tokens=tokens,
        cuda_graph_prefill_tokens=tuple(rows for rows in settings.cuda_graph_prefill_tokens if rows <= tokens),
        max_seq_len=min(settings.max_seq_len, 1024),
        kernels=replace(asked, backend=backend, mla_decode=mla_decode, capability=None),
        tuning=None,
    )


def summary(settings: EngineSettings) -> dict[str, Any]:
    """Returns enough to run the same check again, with no path or address. The keys are public."""
    parallel_config = settings.parallel_config
    return {
        "architecture": settings.model.architecture,
        "hidden_size": settings.model.hidden_size,
        "layout": {
            "ranks": parallel_config.world_size,
            "stages": parallel_config.pp_size,
            "expert_groups": parallel_config.ep_size,
            "attention_dp": parallel_config.dp_size > 1,
            "replicas": parallel_config.dp_size,
            "context_ranks": parallel_config.dcp_size,
        },
        "sparse_attention": settings.model.dsa is not None,
        "dtype": settings.dtype,
        "fp8_cache": settings.fp8_cache,
        "fp8_weights": settings.fp8_weights,
        "fp8_activations": settings.fp8_activations,
        "page_size": settings.tokens_per_block,
        "draft_tokens": settings.max_draft_len,
        "dspark": settings.drafter is not None,
        "backend": settings.kernels.backend,
        "mla_decode": settings.kernels.mla_decode,
        "on_mismatch": settings.kernels.on_mismatch,
        "tuned": settings.tuning is not None,
    }
