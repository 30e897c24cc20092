"""This module ranks a search's trials, and writes them as a table and as JSON."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass

from kimi_launch.orchestrator.planner.goal import FIRST_TOKEN_MARGIN, SPEED_MARGIN, Goal, Limits
from kimi_launch.orchestrator.planner.trial import Trial
from kimi_launch.orchestrator.utils.text import columns, counted
from kimi_launch.orchestrator.workloads.agents import Agents

FORMAT_VERSION = 1

_HEADINGS = (
    ("", "", "", "", "", "first token", "a user, p10", "a GPU", "cache"),
    ("layout", "meets", "GPUs", "nodes", "drafts", "p90, s", "tokens/s", "tokens/s", "hits"),
)


def ranked(trials: Iterable[Trial], goal: Goal) -> list[Trial]:
    """Puts those that meet the limits first, and the rest by how near they are.

    The first are ordered by their speed, and before that by their GPUs if the goal is the fewest.
    """

    def place(trial: Trial) -> tuple[float, ...]:
        if trial.meets_limits:
            gpus = 0 if goal.gpus else trial.gpus
            return 0, gpus, -(trial.tokens_per_s_per_user_p10 or 0), trial.first_token_s_p90 or 0
        return 1, -float(f"{min(trial.headrooms(goal)):.2g}"), trial.gpus  # A smaller gain is not worth more GPUs.

    return sorted(trials, key=place)


@dataclass(frozen=True, kw_only=True)
class WorkloadPlan:
    """This plan lists the deployments that were simulated for a goal, the best first."""

    model: str
    gpu: str
    context: int
    goal: Goal
    estimated: int  # the designs that preflight accepts
    trials: list[Trial]
    obstacle: str | None  # why there is no trial
    untried_gpus: int | None = None  # the fewest of a design that still promises to beat the best

    @property
    def best(self) -> Trial | None:
        return next((each for each in self.trials if each.meets_limits), None)

    @property
    def workload_name(self) -> str:
        workload = self.goal.workload
        if isinstance(workload, Agents):
            return counted(workload.count, "agent")
        return f"{counted(len(workload.trace.requests), 'request')} of {workload.trace.name}"

    @property
    def title(self) -> str:
        return f"{self.model} on {self.gpu}: {self.workload_name}, sequences of up to {self.context:,} tokens"

    def to_json(self) -> str:
        summary = {
            "format_version": FORMAT_VERSION,
            "kind": "plan",
            "times": "simulated",
            "model": self.model,
            "gpu": self.gpu,
            "gpus": self.best.gpus if self.best else self.goal.gpus,
            "context": self.context,
            "workload": self.workload_name,
            "limits": asdict(self.goal.limits),
            "best": self.best.layout if self.best else None,
            "verdict": " ".join(self._verdict()),
            "estimated": self.estimated,
            "layouts": [asdict(each) for each in self.trials],
        }
        return json.dumps(summary, indent=2)

    def table(self) -> Iterator[str]:
        yield self.title
        if self.trials:
            yield from columns([*_HEADINGS, *map(self._row, self.trials)])
            yield f"All figures are simulated. Of {counted(self.estimated, 'design')} that fit, these promised most."
        if not all(each.in_full for each in self.trials) and self.goal.limits != Limits():
            factors = f"{FIRST_TOKEN_MARGIN:g} times as soon and {SPEED_MARGIN:g} times as fast"
            yield f"A brief run of a part stands for the whole, so it must answer {factors} as asked."
        yield from self._verdict()
        for trial in self.trials[:1]:
            if trial.lossy:
                yield f"lossy: {', '.join(trial.lossy)}, as you set"
            yield from trial.notes
            yield from (f"warning: {message}" for message in trial.warnings.values())

    def _row(self, trial: Trial) -> tuple[str, ...]:
        def shown(value: float | None, form: str) -> str:
            return "-" if value is None else format(value, form)

        return (
            trial.layout + " (lossy)" * bool(trial.lossy),
            self._standing(trial),
            f"{trial.gpus:,}",
            f"{trial.nodes:,}",
            str(trial.max_draft_len),
            shown(trial.first_token_s_p90, ",.2f"),
            shown(trial.tokens_per_s_per_user_p10, ",.1f"),
            shown(trial.output_tokens_per_s_per_gpu, ",.1f"),
            shown(trial.hit_rate, ".0%"),
        )

    def _standing(self, trial: Trial) -> str:
        if trial.meets_limits:
            return "best" if trial is self.best else "yes"
        return "no" if self._misses(trial) else "unsure"

    def _verdict(self) -> Iterator[str]:
        if not self.trials:
            yield f"{'Nothing meets the limits' if self.estimated else 'Nothing fits'}: {self.obstacle}."
        elif best := self.best:
            yield f"The best is {best.layout} on {counted(best.gpus, 'GPU')}."
            if self.goal.gpus and best.gpus < self.goal.gpus:
                yield f"It leaves {self.goal.gpus - best.gpus} of the {self.goal.gpus} unused, as no design fills them."
            if best.max_draft_len:
                yield "It drafts, so its speed rests on how often drafts are accepted: see --acceptance."
            if gpus := self.untried_gpus:
                effort = f"--effort {3 * self.goal.effort}"
                yield f"By estimate, {gpus} GPUs might do. To simulate more designs, and larger ones, give {effort}."
            return
        else:
            nearest = self.trials[0]
            misses = " and ".join(self._misses(nearest)) or "it keeps them, but without the margin"
            where = f"{nearest.layout} on {counted(nearest.gpus, 'GPU')}"
            yield f"Nothing meets the limits. The nearest is {where}: {misses}."
            yield f"Its bottleneck: {nearest.bottleneck}"
        if self.goal.gpus:
            yield "Leave out --gpus to find how many it takes."
        else:
            yield "Try a faster or larger GPU, looser limits, or fewer keys in --set."

    def _misses(self, trial: Trial) -> list[str]:
        limits, wait_s, speed = self.goal.limits, trial.first_token_s_p90, trial.tokens_per_s_per_user_p10
        misses = [f"{counted(trial.not_served, 'request')} got no answer"] if trial.not_served else []
        if wait_s is None:
            return misses or ["no request was measured, so raise --duration"]
        if limits.first_token_s and wait_s > limits.first_token_s:
            misses.append(f"a tenth of the first tokens take over {wait_s:,.2f} s, for {limits.first_token_s:g} asked")
        if limits.tokens_per_s and speed is not None and speed < limits.tokens_per_s:
            misses.append(f"a tenth of the answers get under {speed:,.1f} tokens/s, for {limits.tokens_per_s:g} asked")
        return misses
