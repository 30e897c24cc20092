"""The search space holds every design that preflight accepts and that keeps the user's settings."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

import numpy as np

from kimi_launch.orchestrator.config.topology import world_size
from kimi_launch.orchestrator.planner import designs
from kimi_launch.orchestrator.planner.choices import unless_set
from kimi_launch.orchestrator.planner.demand import Demand
from kimi_launch.orchestrator.planner.designs import Design, Instance, Side
from kimi_launch.orchestrator.planner.goal import Goal
from kimi_launch.orchestrator.preflight.input import PreflightInput
from kimi_launch.orchestrator.recipe import read_recipe
from kimi_launch.orchestrator.recipe.reading import dotted_keys
from kimi_launch.orchestrator.recipe.schema import MAX_RANKS
from kimi_launch.orchestrator.recipe.sides import SIDES, sides_of
from kimi_launch.workers.spec.settings import Role

MOST_INSTANCE_GPUS = 64  # unless the user's own keys make more
KEPT_FOR_A_SIDE = 4  # of the instances with each drafter


class Space:
    """This lists the designs for a recipe that has only the user's keys. `named` is from `keys_set_by`."""

    def __init__(self, base: PreflightInput, named: Sequence[str], goal: Goal, demand: Demand, pool: Executor) -> None:
        self._goal, self._demand, self._pool = goal, demand, pool
        self.problems: dict[str, str] = {}  # of the largest layout that preflight refuses
        sides = sides_of(base.recipe)
        self._recipes = sides if base.recipe.disaggregation else dict.fromkeys(("both", *SIDES), base.recipe)
        self.kept: dict[Role, list[str]] = {
            role: [
                *dotted_keys(recipe.model_dump(exclude_unset=True, exclude={"tensor_parallel_size"})),
                *(key.removeprefix(f"disaggregation.{role}.") for key in named),
            ]
            for role, recipe in self._recipes.items()
        }
        found = {role: self._instances(base, role) for role in sides}
        self.designs = [Design((Side("both", each),)) for each in found.get("both", [])]
        if base.recipe.disaggregation:
            self.designs += self._apart(found["prefill"], found["decode"])
        elif base.budget.gpu and len(unless_set({"disaggregation": 0, "instances": 0}, self.kept["both"])) == 2:
            self.designs += self._apart(found["both"], found["both"])

    def copies(self, design: Design) -> range:
        """Returns the numbers of copies that the GPUs and the user's `instances` allow."""
        gpus = self._goal.gpus
        most = gpus // design.gpus if gpus else min(MAX_RANKS // design.gpus, self._demand.conversations)
        least = max(most, 1) if gpus else 1
        for side in design.sides:
            if count := self._count(side.role):
                least = max(least, -(-count // side.count))
                most = min(most if gpus else MAX_RANKS, count // side.count)
        return range(least, most + 1)

    def _count(self, role: Role) -> int:
        return self._recipes[role].instances if "instances" in self.kept[role] else 0

    def _instances(self, base: PreflightInput, role: Role) -> list[Instance]:
        one = replace(base, recipe=read_recipe(self._recipes[role], values={"instances": 1, "cluster.nodes": None}))
        most = max(MOST_INSTANCE_GPUS, world_size(one.recipe))
        layouts = designs.layouts(one, self.kept[role], min(most, self._goal.gpus or most))
        layouts = layouts or [one]
        check = partial(designs.instances, kept=self.kept[role], goal=self._goal, demand=self._demand)
        found = list(self._pool.map(check, layouts, chunksize=4))
        refused = [(layout, each) for layout, each in zip(layouts, found, strict=True) if isinstance(each, dict)]
        if refused:
            _, self.problems = max(
                refused, key=lambda pair: ("divisibility" not in pair[1], world_size(pair[0].recipe))
            )
        return [instance for each in found if isinstance(each, list) for instance in each]

    def _apart(self, prefills: list[Instance], decodes: list[Instance]) -> list[Design]:
        """Pairs the instances that prefill most cheaply with those that decode most cheaply, for each drafter."""
        demand, speed = self._demand, self._goal.limits.with_margin().tokens_per_s or 1

        def prompt_cost(each: Instance) -> tuple[bool, float]:
            return each.replicas > 1, each.gpus * each.timings.prefill_work_s(demand.new_tokens) / each.replicas

        def token_cost(each: Instance) -> tuple[float, float]:
            times, room = each.timings, each.inputs.budget.capacity.kv_tokens / demand.prompt_tokens
            fast_enough = np.interp(times.tokens_a_step / speed, times.round_s, times.streams, left=0)
            streams = min(float(fast_enough), room)
            token_s = times.seconds_a_round(streams) / times.tokens_a_step
            return -streams * each.replicas / each.gpus / token_s, token_s

        found: list[Design] = []
        for drafting in dict.fromkeys(each.inputs.recipe.speculative_config for each in decodes):
            alike = [each for each in prefills if each.inputs.recipe.speculative_config == drafting] or prefills
            decoding = [each for each in decodes if each.inputs.recipe.speculative_config == drafting]
            found += designs.apart(
                sorted(alike, key=prompt_cost)[:KEPT_FOR_A_SIDE],
                sorted(decoding, key=token_cost)[:KEPT_FOR_A_SIDE],
                (self._count("prefill"), self._count("decode")),
            )
        return found
