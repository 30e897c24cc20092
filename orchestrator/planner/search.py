"""The search simulates the most promising designs in rounds, and corrects their estimates by what each round shows.

What it simulates follows from its inputs alone, so the number of cores changes only how long it takes.
"""

import math
import os
import signal
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass, replace
from multiprocessing import active_children

from kimi_launch.orchestrator.config.topology import gpu_name
from kimi_launch.orchestrator.planner.candidates import Candidate, candidate
from kimi_launch.orchestrator.planner.demand import Demand, demand_of
from kimi_launch.orchestrator.planner.designs import Design
from kimi_launch.orchestrator.planner.estimate import Estimate, capacity, estimate
from kimi_launch.orchestrator.planner.goal import Goal, Limits
from kimi_launch.orchestrator.planner.report import WorkloadPlan, ranked
from kimi_launch.orchestrator.planner.space import Space
from kimi_launch.orchestrator.planner.trial import REQUESTS_MEASURED, Trial, run_trial, workload_for
from kimi_launch.orchestrator.preflight.input import PreflightInput
from kimi_launch.orchestrator.utils.processes import die_with_parent
from kimi_launch.orchestrator.utils.text import counted
from kimi_launch.workers.spec.errors import LaunchError

WIDTH = 4  # the most trials in a round
ROUNDS, MOST_ROUNDS = 3, 6  # The later ones run only while nothing has met the limits, and each comes nearer.
NEARER = 1.02
# A trial's cost is counted in requests, and warming an agent's cache up costs as much as several. The budget is for the
# rounds one after another, each shared between two cores.
BUDGET, REQUESTS_AN_AGENT = 2000, 7
CAUTION = 0.92  # While nothing has met the limits, each round asks this much of the load that the last would have.
MOST_AGENTS_OVERLOADED = 256  # A copy with more is simulated only if its estimate comes within half of the limits.
LONGEST_WAIT_S = 60.0  # It stands in there for a limit on the first token, if none is given.


@dataclass(frozen=True)
class _Outcome:
    design: Design
    copies: int
    trial: Trial
    capacity: float  # the share of the workload that one copy seems able to serve


def search(
    base: PreflightInput, goal: Goal, named: Sequence[str] = (), progress: Callable[[str], None] = lambda _: None
) -> WorkloadPlan:
    """Plans for a recipe that has only the user's keys. `named` is from `keys_set_by`, and `progress` takes lines."""
    context = base.settings.max_seq_len
    demand = demand_of(goal.workload, context)
    if demand.longest > context:
        raise LaunchError(
            f"the longest request has {demand.longest:,} tokens with its answer, and the context is {context:,}; "
            "raise --context, or leave that request out"
        )
    with _process_pool() as pool:
        progress("checking the layouts")
        space = Space(base, named, goal, demand, pool)
        searcher = _Searcher(base, goal, demand, space)
        progress(f"estimated {len(searcher.designs):,} designs that fit")
        for number in range(1, 1 + MOST_ROUNDS * goal.effort):
            before = searcher.most_headroom
            searcher.run_round(pool, progress)
            if number >= ROUNDS * goal.effort and (searcher.fewest_gpus or searcher.most_headroom <= NEARER * before):
                break
    return WorkloadPlan(
        model=base.recipe.model,
        gpu=gpu_name(base.recipe),
        context=context,
        goal=goal,
        estimated=len(searcher.designs),
        trials=ranked([each.trial for each in searcher.outcomes], goal),
        obstacle=None if searcher.outcomes else searcher.obstacle(),
        untried_gpus=searcher.untried_gpus(),
    )


@contextmanager
def _process_pool() -> Iterator[Executor]:
    """Gives a worker for each usable core. They end at once if the search is interrupted."""
    workers, others = min(len(os.sched_getaffinity(0)), WIDTH), set(active_children())
    with ProcessPoolExecutor(workers, initializer=_start_worker) as pool:
        try:
            yield pool
        except BrokenProcessPool:
            advice = "plan for fewer agents or --trace-lines, or give it fewer cores with `taskset`"
            raise LaunchError(f"a simulation's process was killed, most likely for memory; {advice}") from None
        except BaseException:
            for worker in set(active_children()) - others:
                worker.kill()
            raise


def _start_worker() -> None:
    """A worker leaves Ctrl-C to its parent, and does not keep the parent's handler for the pool's own SIGTERM."""
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _span(costs: list[int]) -> int:
    """Returns the cost of the busier of two cores, if each takes the costliest trial that is left."""
    cores = [0, 0]
    for cost in sorted(costs, reverse=True):
        cores[cores.index(min(cores))] += cost
    return max(cores)


class _Searcher:
    def __init__(self, base: PreflightInput, goal: Goal, demand: Demand, space: Space) -> None:
        self._base, self._goal, self._demand, self._space = base, goal, demand, space
        self._limits = goal.limits.with_margin()
        designs = [each for each in space.designs if space.copies(each)]
        exact = [each for each in designs if goal.gpus and goal.gpus % each.gpus == 0]
        self.designs = exact or designs
        self._estimated = {} if goal.gpus else {each: self._estimated_capacity(each) for each in self.designs}
        self._refused: set[tuple[Design, int]] = set()
        self._problems = space.problems
        self._spent = self._rounds = 0
        self.outcomes: list[_Outcome] = []

    @property
    def fewest_gpus(self) -> int | None:
        return min((each.trial.gpus for each in self.outcomes if each.trial.meets_limits), default=None)

    @property
    def most_headroom(self) -> float:
        return max((min(each.trial.headrooms(self._goal)) for each in self.outcomes), default=0.0)

    def run_round(self, pool: Executor, progress: Callable[[str], None]) -> None:
        chosen = sorted(self._choose(), key=lambda each: -self._cost(each[0], each[1].copies))
        if not chosen:
            return
        progress(f"simulating {len(chosen)} {'more' if self.outcomes else 'of them'}")
        self._spent += _span([self._cost(design, each.copies) for design, each in chosen])
        self._rounds += 1
        futures = []
        for design, each in chosen:
            speed = self._estimate(design, each.copies).tokens_per_s
            workload = workload_for(self._goal, self._demand, each.copies, speed)
            futures.append(pool.submit(run_trial, each, workload, self._goal))
        for future in as_completed(futures):
            trial = future.result()
            verdict = "meets the limits" if trial.meets_limits else "falls short"
            verdict = "is done" if self._limits == Limits() else verdict
            progress(f"  {trial.layout} with {trial.max_draft_len} drafts on {counted(trial.gpus, 'GPU')} {verdict}")
        for (design, each), future in zip(chosen, futures, strict=True):
            trial = future.result()
            in_use = min(self._demand.conversations / each.copies, 1)  # A copy with no conversation stands idle.
            trial = replace(trial, output_tokens_per_s_per_gpu=in_use * trial.output_tokens_per_s_per_gpu)
            self.outcomes.append(_Outcome(design, each.copies, trial, self._shown_capacity(design, each.copies, trial)))

    def obstacle(self) -> str:
        """Says why nothing was simulated."""
        if proposals := self._proposals():
            design, copies = proposals[0]
            found = self._estimate(design, copies)
            return (
                f"by estimate, even {' + '.join(design.family)} on {copies * design.gpus} GPUs is far overloaded, with "
                f"first tokens after {found.first_token_s:,.0f} s and {found.tokens_per_s:,.1f} tokens/s for a user"
            )
        if self._problems:
            return "; ".join(message.splitlines()[0] for message in self._problems.values())
        return "the keys that were set allow no deployment on these GPUs"

    def untried_gpus(self) -> int | None:
        if self._goal.gpus or not self.fewest_gpus:
            return None
        hopeful = (pair for pair in self._proposals() if pair[1] * self._capacity(pair[0]) >= 1)
        return min((design.gpus * copies for design, copies in hopeful), default=None)

    def _choose(self) -> list[tuple[Design, Candidate]]:
        """Returns a round's candidates. Until something meets the limits, a round may pass the budget."""
        budget = BUDGET * self._goal.effort
        proposals = [each for each in self._proposals() if not self._is_hopeless(*each)]
        if self.fewest_gpus:
            return list(self._within(min(budget - self._spent, budget / 2), proposals))
        least = min((self._cost(*each) for each in proposals[: WIDTH**2]), default=0)
        return list(self._within(max(budget / (4 if self._rounds else 2), least), proposals))

    def _within(self, span: float, proposals: list[tuple[Design, int]]) -> Iterator[tuple[Design, Candidate]]:
        """Yields the first proposals that fit the span: one of a family, and one with two sides if there are others."""
        families, costs = set[tuple[str, ...]](), list[int]()
        is_mixed = len({len(design.sides) for design, _ in proposals}) > 1
        for design, copies in proposals:
            if len(costs) == WIDTH:
                return
            is_second_apart = is_mixed and len(design.sides) > 1 and any(len(each) > 1 for each in families)
            if design.family in families or is_second_apart or _span([*costs, self._cost(design, copies)]) > span:
                continue
            found = candidate(self._base, self._space.kept, design, copies, self._demand)
            if isinstance(found, dict):
                self._refused.add((design, copies))
                self._problems = found
                continue
            families.add(design.family)
            costs.append(self._cost(design, copies))
            yield design, found

    def _proposals(self) -> list[tuple[Design, int]]:
        """Returns each design that is worth a trial, with its number of copies, the most promising first."""
        done = self._refused | {(each.design, each.copies) for each in self.outcomes}
        promises: dict[tuple[Design, int], tuple[float, ...]] = {}
        for design in self.designs:
            allowed = self._space.copies(design)
            if self._goal.gpus:
                found = self._estimate(design, allowed[0])
                promises[design, allowed[0]] = (-min(found.headroom(self._limits), 1), -found.tokens_per_s)
                continue
            own = [each for each in self.outcomes if each.design == design]
            failed = max((each.copies for each in own if not each.trial.meets_limits), default=0)
            share = self._capacity(design) * (1 if self.fewest_gpus else CAUTION**self._rounds)
            copies = min(max(math.ceil(1 / share - 1e-9), failed + 1, allowed[0]), allowed[-1])
            if copies > failed and copies * design.gpus < (self.fewest_gpus or math.inf):
                load = 1 / (copies * share)
                promises[design, copies] = (max(load, 1), copies * design.gpus, load)
        return sorted((each for each in promises if each not in done), key=promises.__getitem__)

    def _capacity(self, design: Design) -> float:
        """Returns a design's estimated capacity, corrected by the trials of the designs that are most like it."""

        def likeness(other: Design) -> tuple[bool, ...]:
            pairs = list(zip(design.sides, other.sides, strict=False))
            layouts = (each.instance.inputs.settings.parallel_config for pair in pairs for each in pair)
            same_dcp = len({layout.dcp_size > 1 for layout in layouts}) == 1
            return other == design, len(other.sides) == len(design.sides), same_dcp, other.family == design.family

        closest = max((likeness(each.design) for each in self.outcomes), default=None)
        errors = [
            each.capacity / self._estimated[each.design] for each in self.outcomes if likeness(each.design) == closest
        ]
        return self._estimated[design] * (statistics.geometric_mean(errors) if errors else 1)

    def _estimated_capacity(self, design: Design) -> float:
        return capacity(design, self._demand, self._limits, 1 / self._space.copies(design)[-1])

    def _shown_capacity(self, design: Design, copies: int, trial: Trial) -> float:
        """Scales a trial's share by its headroom. Speed falls about as the load grows, and a queue grows far faster."""
        first_token, speed = trial.headrooms(self._goal)
        is_queueing = (trial.first_token_s_p90 or 0) > 2 * self._estimate(design, 100 * copies).first_token_s
        scale = min(
            first_token ** (0.2 if is_queueing and first_token < 1 else 0.5), speed ** (1.5 if speed < 1 else 1)
        )
        share = math.ceil(self._demand.conversations / copies) / self._demand.conversations
        return share * min(max(scale, 0.25), 2)

    def _estimate(self, design: Design, copies: int) -> Estimate:
        return estimate(design, self._demand, 1 / copies)

    def _agents(self, copies: int) -> int:
        return 0 if self._demand.requests_per_s else math.ceil(self._demand.conversations / copies)

    def _cost(self, design: Design, copies: int) -> int:
        """Each replica of an instance plans every step, so several cost more than one."""
        replicas = design.sides[-1].instance.replicas
        return round(REQUESTS_MEASURED * math.pow(replicas, 0.25)) + REQUESTS_AN_AGENT * self._agents(copies)

    def _is_hopeless(self, design: Design, copies: int) -> bool:
        limits = self._limits
        if self._goal.gpus and not limits.first_token_s:  # An overload shows in the wait, and hardly in the speed.
            limits = replace(limits, first_token_s=LONGEST_WAIT_S)
        headroom = self._estimate(design, copies).headroom(limits)
        return self._agents(copies) > MOST_AGENTS_OVERLOADED and headroom < 0.5
