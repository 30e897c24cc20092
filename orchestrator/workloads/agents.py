"""This module runs agents: conversations that share a system prompt, grow by tool results and pause for tools."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import KW_ONLY, asdict, dataclass

from kimi_launch.orchestrator.workloads.conversations import (
    DEFAULT_CONTEXT_TOKENS,
    Shape,
    default_tokens,
    turns,
)
from kimi_launch.orchestrator.workloads.run import Progress, Run, cancel_all, finished, growth
from kimi_launch.orchestrator.workloads.service import Exchange, Service
from kimi_launch.orchestrator.workloads.tokens import Blocks, in_whole_blocks

WARM_TURNS = 2  # for each agent, on average
ENOUGH_TOKENS = 100  # They tell an answer's speed, so the run does not wait for the rest.
FEW_REQUESTS = 10  # Fewer do not make a p90.
RETRY_S = 1.0  # An agent waits this much longer after a refusal or a failure.

_POLL_S = 0.25
_WARM_AT, _MEASURED_AT = 0.3, 0.95  # on the progress bar


@dataclass(frozen=True)
class Agents:
    """This workload is a closed loop of agents. A length that is None takes its default, shrunk to fit the context."""

    count: int
    _: KW_ONLY
    system_tokens: int | None = None
    own_tokens: int | None = None
    tool_tokens: int | None = None
    answer_tokens: int | None = None
    context_tokens: int = DEFAULT_CONTEXT_TOKENS
    pause_s: float = 5.0
    sigma: float = 1.0
    duration_s: float = 300.0
    max_warm_up_s: float = 1800.0
    seed: int = 0
    primed: bool = False  # All first prompts are cached before any agent begins, which warms the caches in fewer steps.

    def shape(self, max_seq_len: int) -> Shape:
        """Raises `LaunchError` if the lengths that were given leave no room for a turn."""
        context = min(self.context_tokens, max_seq_len)
        defaults = default_tokens(context)
        given = {name: tokens for name in defaults if (tokens := getattr(self, name)) is not None}
        return Shape(**defaults | given, context_tokens=context, pause_s=self.pause_s, sigma=self.sigma)

    async def run(self, service: Service, progress: Progress) -> Run:
        """Warms the caches, measures for `duration_s`, and keeps the load up until what it measured is known."""
        loop = asyncio.get_running_loop()
        shape = self.shape(service.max_seq_len)
        crowd = _Crowd(service, shape, self.count, self.seed, primed=self.primed)
        began_s = loop.time()
        start_s = end_s = before = after = None
        measured: list[Exchange] = []
        warm = complete = False
        with suppress(asyncio.CancelledError):
            warm = await crowd.until(crowd.warmth, self.max_warm_up_s, lambda done: progress(_WARM_AT * done))
            before, start_s = await service.counters(), loop.time()
            carried_over = [each for each in crowd.sent if _is_waiting(each)]
            measured = crowd.sent = []
            await crowd.until(
                lambda: 0, self.duration_s, lambda done: progress(_WARM_AT + (_MEASURED_AT - _WARM_AT) * done)
            )
            crowd.sent = []
            # In an overload the longest waits begin before the window, and leaving them out would hide it.
            measured[:0] = [each for each in carried_over if not warm or _is_waiting(each)]
            after, end_s = await service.counters(), loop.time()
            await crowd.until(
                lambda: sum(map(_is_known, measured)) / len(measured) if measured else 1,
                self.duration_s,
                lambda done: progress(_MEASURED_AT + (1 - _MEASURED_AT) * done),
            )
            complete = True
        stopped_s = loop.time()
        await cancel_all(crowd.tasks)
        if after is None:
            after = await service.counters()
        notes = self._shrinking_notes(shape)
        if start_s is None:
            notes.append("It was interrupted while the caches warmed up, so nothing was measured.")
        elif not warm:
            notes.append(
                f"The caches were not warm within --max-warm-up {self.max_warm_up_s:g}, so cold prompts are among "
                "those measured. Raise it, or try fewer agents."
            )
        if complete and len(measured) < FEW_REQUESTS:
            notes.append(f"The percentiles rest on under {FEW_REQUESTS} requests. Raise --duration.")
        start_s = stopped_s if start_s is None else start_s
        times = {"duration_s": self.duration_s, "warm_up_s": start_s - began_s, "warm": warm}
        run = Run(
            title=f"{self.count:,} agent{'s' * (self.count != 1)}",
            settings={"agents": self.count, **asdict(shape), **times, "seed": self.seed},
            exchanges=measured,
            start_s=start_s,
            end_s=stopped_s if end_s is None else end_s,
            stopped_s=stopped_s,
            counters=growth(after if before is None else before, after),
            complete=complete,
            notes=notes,
        )
        return finished(run)

    def _shrinking_notes(self, shape: Shape) -> list[str]:
        shrunk = [
            f"--{name.replace('_', '-')} {getattr(shape, name)}"
            for name, full_size in default_tokens(DEFAULT_CONTEXT_TOKENS).items()
            if getattr(self, name) is None and getattr(shape, name) != full_size
        ]
        return [f"To fit {shape.context_tokens:,} tokens, the agents shrank to {' '.join(shrunk)}."] if shrunk else []


class _Crowd:
    """A crowd is a workload's agents while they run. Each is a task, which starts at once."""

    def __init__(self, service: Service, shape: Shape, count: int, seed: int, *, primed: bool) -> None:
        self._service = service
        self._shape = shape
        self._seed = seed
        self._blocks = Blocks(service.id_bound, seed)
        self._system = self._blocks.starting_at(0, shape.system_tokens)
        self._firsts: dict[int, Exchange] = {}  # by agent
        self._ended = 0
        self._priming = asyncio.Barrier(count) if primed else None
        self.sent: list[Exchange] = []
        self.tasks = [asyncio.create_task(self._converse(agent)) for agent in range(count)]

    def warmth(self) -> float:
        """Returns 1 once no agent's first request is still waiting, and the agents have had `WARM_TURNS` each."""
        prefilled = sum(not _is_waiting(each) for each in self._firsts.values())
        return min(prefilled, self._ended / WARM_TURNS) / len(self.tasks)

    async def until(self, done: Callable[[], float], limit_s: float, progress: Progress) -> bool:
        """Waits for `done` to reach 1, and returns whether it did so within the limit."""
        loop = asyncio.get_running_loop()
        deadline_s = loop.time() + limit_s
        last = limit_s <= 0
        while (fraction := done()) < 1 and not last:
            if any(task.done() for task in self.tasks):  # Only a bug ends an agent, and this raises it.
                await cancel_all(self.tasks)
            left_s = deadline_s - loop.time()
            progress(min(1, max(0, fraction, 1 - left_s / limit_s)))
            last = left_s <= _POLL_S
            await asyncio.sleep(min(left_s, _POLL_S))
        progress(1)
        return fraction >= 1

    async def _converse(self, agent: int) -> None:
        loop = asyncio.get_running_loop()
        history: list[int] = []
        last_prompt = 0
        for turn in turns(self._shape, self._seed, agent):
            await asyncio.sleep(turn.pause_s)
            if turn.afresh:
                history = self._system.copy()
                last_prompt = known = len(history) if self._firsts else 0
            else:
                known = len(history)
            # These are the tool's tokens. They also stand in for what a failed answer lacks.
            history += self._blocks.starting_at(turn.first_block, turn.prompt_tokens - len(history))
            if self._priming and agent not in self._firsts:
                await self._service.send(Exchange(len(history), loop.time()), history.copy(), 1, f"agent-{agent}")
                await self._priming.wait()
                await asyncio.sleep(turn.pause_s)
            exchange = Exchange(
                len(history), loop.time(), reusable_tokens=in_whole_blocks(last_prompt), new_tokens=len(history) - known
            )
            self._firsts.setdefault(agent, exchange)
            self.sent.append(exchange)
            last_prompt = len(history)
            await self._service.send(exchange, history.copy(), turn.answer_tokens, f"agent-{agent}")
            history += exchange.output_ids[: turn.answer_tokens]
            exchange.ended_s, exchange.output_ids = loop.time(), []
            self._ended += 1
            if exchange.error is not None:
                await asyncio.sleep(RETRY_S)


def _is_waiting(exchange: Exchange) -> bool:
    return exchange.first_s is None and exchange.ended_s is None


def _is_known(exchange: Exchange) -> bool:
    return exchange.ended_s is not None or exchange.output_tokens >= ENOUGH_TOKENS
