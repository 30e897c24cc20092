"""A design is the unit of which a deployment has copies: one instance, or a few that prefill and decode apart."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from kimi_launch.orchestrator.config.hardware import GIB
from kimi_launch.orchestrator.config.topology import gpus_per_node, world_size
from kimi_launch.orchestrator.planner import choices
from kimi_launch.orchestrator.planner.demand import Demand
from kimi_launch.orchestrator.planner.goal import Goal
from kimi_launch.orchestrator.planner.timings import Timings, timings_of
from kimi_launch.orchestrator.preflight.input import PreflightInput
from kimi_launch.orchestrator.preflight.plan import ENOUGH_SEQUENCES
from kimi_launch.orchestrator.preflight.reading import read_input
from kimi_launch.orchestrator.preflight.report import Changes
from kimi_launch.orchestrator.preflight.rules import find_problems
from kimi_launch.orchestrator.recipe import RecipeError
from kimi_launch.workers.spec.memory.kv_cache import unit_bytes
from kimi_launch.workers.spec.settings import Role

BATCH_SIZES = (256, 128, 64, 32, 16, 8, 4, 2, 1)
HOST_CACHE_GIB = (128, 64, 32, 16, 8)  # of a rank
RATIOS = ((1, 1), (1, 2), (1, 3), (1, 4), (2, 1))  # of instances that prefill to those that decode
HOST_MEMORY_SHARE = 0.8  # A plan leaves the rest of a node's memory to its system.


@dataclass(frozen=True, kw_only=True, eq=False)
class Instance:
    """This is one way to set up an instance, with the largest batch and host tier that it has room for."""

    changes: Changes  # its layout and drafting
    inputs: PreflightInput
    timings: Timings

    @property
    def gpus(self) -> int:
        return world_size(self.inputs.recipe)

    @property
    def replicas(self) -> int:
        return self.inputs.settings.parallel_config.dp_size

    def host_tokens(self, host_cache_size: int) -> float:
        """Returns the tokens of one replica that a host tier of this size would hold, without their snapshots."""
        settings = self.inputs.settings
        pages = host_cache_size * settings.parallel_config.attn_tp_size / max(unit_bytes(settings, "mla_attention"), 1)
        return pages * settings.tokens_per_block


@dataclass(frozen=True)
class Side:
    """A side is the instances of one role in a design."""

    role: Role
    instance: Instance
    count: int = 1

    @property
    def replicas(self) -> int:
        return self.count * self.instance.replicas


@dataclass(frozen=True)
class Design:
    """A design has one side, or a prefill side and a decode side."""

    sides: tuple[Side, ...]

    @property
    def gpus(self) -> int:
        return sum(side.count * side.instance.gpus for side in self.sides)

    @property
    def family(self) -> tuple[str, ...]:
        """Designs of a family differ only in DCP, drafting and the ratio of their sides."""
        return tuple(side.instance.inputs.settings.parallel_config.name for side in self.sides)


def layouts(base: PreflightInput, kept: Sequence[str], most_gpus: int) -> list[PreflightInput]:
    """Returns `base` in each layout and with each drafter, apart from DCP. None has been checked."""
    found: dict[tuple[object, ...], PreflightInput] = {}
    for drafting in choices.drafting(base):
        drafted = base.changed(choices.unless_set(drafting, kept))
        drafted = read_input(drafted.recipe)[0] if drafted.recipe != base.recipe else base
        for stages in choices.stages(base):
            try:
                staged = _changed(drafted, choices.unless_set(stages, kept))
            except RecipeError:  # The user's own sizes make too many ranks with these.
                continue
            gpus = world_size(staged.recipe)
            node = gpus_per_node(staged.recipe)
            is_users = not choices.unless_set(stages, kept)
            if gpus > most_gpus or (gpus % node and node % gpus and not is_users):
                continue
            for replicas in choices.replicas(staged.recipe.tensor_parallel_size):
                recipe = (each := _changed(staged, choices.unless_set(replicas, kept))).recipe
                sizes = (recipe.tensor_parallel_size, recipe.pipeline_parallel_size, recipe.attention_dp_size)
                found.setdefault((*sizes, recipe.enable_attention_dp, recipe.speculative_config), each)
    return list(found.values())


def instances(
    layout: PreflightInput, kept: Sequence[str], goal: Goal, demand: Demand
) -> list[Instance] | dict[str, str]:
    """Returns a layout's instances that preflight accepts, or else its problems.

    Those that hold few sequences of the longest length are left out if DCP lets another hold enough.
    """
    longest = layout.recipe.max_seq_len or demand.longest
    fitting, problems = dict[int, PreflightInput](), dict[str, str]()
    for dcp in reversed(choices.context_parallel(layout.settings.parallel_config.attn_tp_size)):
        least = _changed(layout, choices.unless_set(dcp | {"max_batch_size": 1}, kept))
        if not (problems := find_problems(least)):
            fitting.setdefault(least.recipe.decode_context_parallel_size, least)
        elif "mla_heads" not in problems and "divisibility" not in problems:
            break  # Less DCP needs more memory.
    if not fitting:
        return problems
    roomy = [each for each in fitting.values() if each.budget.capacity.kv_tokens >= ENOUGH_SEQUENCES * longest]
    largest = (_with_most_room(each, kept, demand) for each in roomy or list(fitting.values())[:1])
    return [
        Instance(changes=_chosen(each, kept), inputs=each, timings=timings_of(each, goal, demand)) for each in largest
    ]


def apart(prefills: Sequence[Instance], decodes: Sequence[Instance], counts: tuple[int, int]) -> Iterator[Design]:
    """Yields the designs with two sides. `counts` are the instances that the user has set on each, or 0."""
    common = math.gcd(*counts)
    ratios = [(counts[0] // common, counts[1] // common)] if all(counts) else RATIOS
    for prefill, decode, (prefilling, decoding) in product(prefills, decodes, ratios):
        yield Design((Side("prefill", prefill, prefilling), Side("decode", decode, decoding)))


def _changed(inputs: PreflightInput, changes: Changes) -> PreflightInput:
    return inputs.changed(changes) if changes else inputs


def _chosen(inputs: PreflightInput, kept: Sequence[str]) -> Changes:
    keys = {"pipeline_parallel_size", "enable_attention_dp", "attention_dp_size", "decode_context_parallel_size"}
    values = inputs.recipe.model_dump(include=keys | {"speculative_config"}, exclude_defaults=True)
    return choices.unless_set({"tensor_parallel_size": inputs.recipe.tensor_parallel_size} | values, kept)


def _with_most_room(inputs: PreflightInput, kept: Sequence[str], demand: Demand) -> PreflightInput:
    """Takes the largest batch that the pages could half fill, and then the largest host tier that the nodes allow."""
    sequences = inputs.budget.capacity.kv_tokens / (demand.prompt_tokens + demand.answer_tokens)
    for size in (size for size in BATCH_SIZES[:-1] if size <= 2 * sequences):
        larger = _changed(inputs, choices.unless_set({"max_batch_size": size}, kept))
        capacity = larger.budget.capacity
        if not find_problems(larger) and 2 * capacity.kv_tokens >= size * demand.prompt_tokens:
            inputs = larger
            break
    if not (inputs.budget.gpu and inputs.settings.enable_block_reuse):
        return inputs
    host = inputs.host_memory
    spare = (HOST_MEMORY_SHARE * host.capacity_bytes - host.needed_bytes) / gpus_per_node(inputs.recipe)
    tier = next(({"kv_cache_config.host_cache_size": f"{n}GiB"} for n in HOST_CACHE_GIB if n * GIB <= spare), {})
    return _changed(inputs, choices.unless_set(tier, kept))
