"""This module works out what a job asks Slurm for."""

import math
from itertools import accumulate

from kimi_launch.orchestrator.config.hardware import GPUS
from kimi_launch.orchestrator.config.topology import (
    gpu_name,
    gpus_per_node,
    instance_sizes,
    node_count,
    ranks_per_node,
    stage_sizes,
)
from kimi_launch.orchestrator.preflight.report import HostMemory, Report
from kimi_launch.orchestrator.recipe import Recipe
from kimi_launch.orchestrator.recipe.slurm_fields import parse_directive
from kimi_launch.orchestrator.slurm.requeueing import signal_option

Options = dict[str, str | None]  # sbatch's long options, without their dashes; None for a bare flag

CPUS_PER_GPU_RANK = 4  # its step loop, and NCCL's and Ray's threads
SERVICE_CPUS = 8  # Ray, the HTTP server and a client
USABLE_MEMORY = 0.9  # Slurm offers less than a node has
ALL_MEMORY = "0"  # as sbatch spells all of a node's

# sbatch refuses these pairs, so a recipe's directive (the key) takes the place of ours.
_REPLACES = {
    "cpus-per-gpu": "cpus-per-task",
    "gpus": "gpus-per-node",
    "mem-per-cpu": "mem",
    "mem-per-gpu": "mem",
    "oversubscribe": "exclusive",
}


def job_options(recipe: Recipe, report: Report, segment: int | None) -> Options:
    options = _derived(recipe, report)
    if segment:
        options["segment"] = str(segment)
    if recipe.slurm.requeue:
        options |= {"requeue": None, "signal": signal_option(recipe)}
    extra = dict(map(parse_directive, recipe.slurm.directives))
    for name in extra.keys() & _REPLACES.keys():
        options.pop(_REPLACES[name], None)
    if any(resource.startswith("gpu") for resource in (extra.get("gres") or "").split(",")):
        options.pop("gpus-per-node", None)
    if "mem" in options and ("exclusive", None) in (options | extra).items():
        # No other job can use the rest of the node, so a lower limit could only get this one killed.
        options["mem"] = ALL_MEMORY
    named = named_options(recipe)
    # The recipe's go last, so that one that lacks its value cannot swallow one of ours.
    return options | named | {name: value for name, value in extra.items() if name not in named}


def named_options(recipe: Recipe) -> Options:
    """Returns the options that have a recipe key and a flag of their own."""
    return recipe.slurm.model_dump(include={"account", "partition", "qos", "time"}, exclude_none=True)


def segment_size(recipe: Recipe) -> int | None:
    """Returns how many nodes to keep within one rack's NVLink domain, or None where NVLink ends at the node.

    It is the most that keeps every instance whole, or else every stage.
    """
    gpu, nodes = GPUS.get(gpu_name(recipe)), node_count(recipe)
    if gpu is None or gpu.nvlink_domain <= gpu.per_node or nodes == 1:
        return None
    instances, stages = instance_sizes(recipe), stage_sizes(recipe)

    def merit(size: int) -> tuple[bool, bool, int]:
        ranks = size * ranks_per_node(recipe)
        return _fill_segments(instances, ranks), _fill_segments(stages, ranks), size

    return max((size for size in range(1, gpu.nvlink_domain // gpu.per_node + 1) if nodes % size == 0), key=merit)


def _fill_segments(groups: list[int], segment_ranks: int) -> bool:
    """Tells whether groups of so many ranks, one after another, end wherever a segment does."""
    return set(range(0, sum(groups), segment_ranks)) <= set(accumulate(groups, initial=0))


def _derived(recipe: Recipe, report: Report) -> Options:
    assert report.host_memory is not None
    ranks, on_gpu = ranks_per_node(recipe), report.gpu in GPUS
    memory = _with_margin(report.host_memory) if on_gpu else report.host_memory.needed_bytes
    options: Options = {
        "job-name": "kimi-launch",
        "open-mode": "append",  # or a requeued job would erase the log of its earlier run
        "nodes": str(report.nodes),
        "ntasks-per-node": "1",
        "cpus-per-task": str(ranks * CPUS_PER_GPU_RANK + SERVICE_CPUS if on_gpu else max(ranks, 2)),
        "mem": f"{math.ceil(memory / 2**20)}M",
    }
    if on_gpu:
        options["gpus-per-node"] = str(ranks)
        if ranks >= gpus_per_node(recipe):
            options["exclusive"] = None  # so that each rank has cores on its own GPU's NUMA node
    return options


def _with_margin(host: HostMemory) -> float:
    """Counts twice what preflight only estimates, since Slurm kills a job that passes its limit."""
    estimated = sum(item.bytes for item in host.items if not item.exact)
    return max(host.needed_bytes, min(host.needed_bytes + estimated, host.capacity_bytes * USABLE_MEMORY))
