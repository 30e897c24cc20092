"""This module lists the settings that a plan may choose from, and leaves alone those that the user has set."""

import math
from collections.abc import Iterator, Sequence

from kimi_launch.orchestrator.config.topology import gpus_per_node
from kimi_launch.orchestrator.hub.drafters import DEFAULT_DRAFTERS
from kimi_launch.orchestrator.preflight.input import PreflightInput
from kimi_launch.orchestrator.preflight.layouts import SMALLEST_PUBLISHED_REPLICA, rank_counts
from kimi_launch.orchestrator.preflight.report import Changes

STAGES = (1, 2, 3, 4, 6, 8)
MOST_CPU_RANKS = 4  # of a stage; they share one machine's cores
DRAFT_LENGTHS = (7, 3)


def unless_set(changes: Changes, kept: Sequence[str]) -> Changes:
    """Returns those of the changes that touch no key which the user has set, nor a section around or within one."""
    return {
        key: value
        for key, value in changes.items()
        if not any(f"{key}.".startswith(f"{each}.") or each.startswith(f"{key}.") for each in kept)
    }


def stages(inputs: PreflightInput) -> Iterator[Changes]:
    """Yields each size of a stage with each number of stages. Only stages that fit an NVLink domain are chained."""
    gpu, node = inputs.budget.gpu, gpus_per_node(inputs.recipe)
    domain = MOST_CPU_RANKS if gpu is None else gpu.nvlink_domain if gpu.nvlink_domain > gpu.per_node else node
    partition = inputs.recipe.pp_partition
    for size in rank_counts(inputs, enable_attention_dp=True):
        if size & (size - 1) == 0 and (gpu or size <= domain):
            counts = STAGES if gpu and size <= domain else (1,)
            for count in (len(partition),) if partition else counts:
                yield {"tensor_parallel_size": size, "pipeline_parallel_size": count}


def replicas(ranks: int) -> Iterator[Changes]:
    """Yields TEP, DP x TP and DEP for a stage of so many ranks."""
    yield {}
    for size in (2 * SMALLEST_PUBLISHED_REPLICA, SMALLEST_PUBLISHED_REPLICA):
        if size < ranks and ranks % size == 0:
            yield {"enable_attention_dp": True, "attention_dp_size": ranks // size}
    if ranks > 1:
        yield {"enable_attention_dp": True}


def context_parallel(replica_ranks: int) -> list[Changes]:
    """Returns no DCP, DCP over up to eight ranks, and DCP over all."""
    sizes = sorted({math.gcd(8, replica_ranks), replica_ranks} - {1})
    return [{}, *({"decode_context_parallel_size": size} for size in sizes)]


def drafting(inputs: PreflightInput) -> Iterator[Changes]:
    """Yields no drafting, and the model's published drafter. What a suffix automaton gains depends on the text.

    Back-off is left out. A trial shows whether drafts pay at this load, and their pauses would make its speed erratic.
    """
    yield {}
    if inputs.budget.gpu and inputs.model.architecture in DEFAULT_DRAFTERS:
        for length in DRAFT_LENGTHS:
            yield {"speculative_config": {"decoding_type": "DSpark", "max_draft_len": length, "backoff": False}}
