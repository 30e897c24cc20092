"""A candidate is so many copies of a design, with caches that are sized for their share of the workload."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kimi_launch.orchestrator.config.hardware import GIB
from kimi_launch.orchestrator.planner.choices import unless_set
from kimi_launch.orchestrator.planner.demand import Demand
from kimi_launch.orchestrator.planner.designs import BATCH_SIZES, HOST_CACHE_GIB, Design, Side
from kimi_launch.orchestrator.planner.estimate import estimate
from kimi_launch.orchestrator.preflight.input import PreflightInput
from kimi_launch.orchestrator.preflight.report import Changes
from kimi_launch.orchestrator.preflight.rules import find_problems
from kimi_launch.workers.spec.settings import Role

SPARE = 2  # Caches get this many times the mean need, since neither conversations nor their routing are even.
LEAST_BATCH_SIZE, PREFILL_BATCH_SIZE = 16, 32  # where they fit

_SNAPSHOTS = "kv_cache_config.mamba_state_config.num_snapshots"


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """This is a whole deployment that preflight accepts, and the one copy of its design that a trial simulates."""

    copies: int
    whole: PreflightInput
    part: PreflightInput


def candidate(
    base: PreflightInput, kept: Mapping[Role, Sequence[str]], design: Design, copies: int, demand: Demand
) -> Candidate | dict[str, str]:
    """Returns the candidate, or preflight's problems with it. `kept` has the keys that the user set for each role."""
    running = estimate(design, demand, 1 / copies).running
    changes, one_copy = dict[str, object](), dict[str, object]()
    for side in design.sides:
        prefix = "" if side.role == "both" else f"disaggregation.{side.role}."
        count = {"instances": copies * side.count} if copies * side.count > 1 else {}
        own = count | side.instance.changes | _caches(side, kept[side.role], demand, copies, running)
        changes |= {prefix + key: value for key, value in unless_set(own, kept[side.role]).items()}
        one_copy[f"{prefix}instances"] = side.count
    if len(design.sides) > 1 and not any("tensor_parallel_size" in kept[side.role] for side in design.sides):
        changes["tensor_parallel_size"] = None  # Each side has its own.
    base = replace(base, drafter=design.sides[-1].instance.inputs.drafter)
    whole = base.changed(base.hoisted(changes) if base.recipe.disaggregation else _hoisted(changes))
    if problems := find_problems(whole):
        return problems
    part = whole.changed(one_copy | {"cluster.nodes": None}) if copies > 1 else whole
    return Candidate(copies=copies, whole=whole, part=part)


def _hoisted(changes: Changes) -> Changes:
    """Writes the drafter of two sides once."""
    keys = [f"disaggregation.{role}.speculative_config" for role in ("prefill", "decode")]
    if not all(key in changes for key in keys):
        return changes
    return {key: value for key, value in changes.items() if key not in keys} | {"speculative_config": changes[keys[1]]}


def _caches(side: Side, kept: Sequence[str], demand: Demand, copies: int, running: float) -> Changes:
    """Returns the batch size, host tier and snapshots that a replica needs, within what it has room for."""
    instance, most = side.instance, side.instance.inputs.settings
    conversations = demand.conversations / copies / side.replicas
    wanted = SPARE * running if demand.requests_per_s else min(1.25 * conversations, SPARE * running)
    wanted = PREFILL_BATCH_SIZE if side.role == "prefill" else wanted
    sizes = (size for size in reversed(BATCH_SIZES) if size >= max(wanted, LEAST_BATCH_SIZE))
    changes: Changes = {"max_batch_size": min(next(sizes, BATCH_SIZES[0]), most.max_batch_size)}
    held = instance.inputs.changed(unless_set(changes, kept)).budget.capacity
    tokens = SPARE * demand.reused_tokens / copies / side.replicas
    if held.kv_tokens < tokens and most.host_cache_size:
        tiers = [size for size in reversed(HOST_CACHE_GIB) if size * GIB <= most.host_cache_size] or [0]
        # Snapshots take their part of the host tier too.
        size = next((size for size in tiers if instance.host_tokens(size * GIB) >= SPARE * tokens), tiers[-1])
        changes["kv_cache_config.host_cache_size"] = f"{size}GiB"
    elif held.checkpoint_slots < SPARE * conversations and most.enable_block_reuse and not demand.requests_per_s:
        changes[_SNAPSHOTS] = round(SPARE * conversations) + 1
    return changes
