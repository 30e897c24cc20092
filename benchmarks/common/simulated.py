"""Several benchmarks and tests play their scenarios on a simulated deployment with these."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TypeVar

from kimi_launch.orchestrator.preflight.input import PreflightInput
from kimi_launch.orchestrator.preflight.verdict import require_feasible
from kimi_launch.orchestrator.recipe import read_recipe
from kimi_launch.orchestrator.simulator.clock import run_simulated
from kimi_launch.orchestrator.simulator.deployment import SimulatedDeployment
from kimi_launch.orchestrator.workloads.service import Exchange
from kimi_launch.orchestrator.workloads.tokens import Blocks

T = TypeVar("T")

MILLION = 1_000_000
TEP16_DCP16 = (
    "tep16_gb200",
    "cluster.gpu=gb300",
    "decode_context_parallel_size=16",
    "max_batch_size=64",
    "max_num_tokens=8192",
    "max_seq_len=1048576",
    "kv_cache_config.host_cache_size=4GiB",
)
SMALL_POOL = (*TEP16_DCP16, "kv_cache_config.max_tokens=1048576")


@dataclass(slots=True)
class Timed(Exchange):
    """This exchange also records how many steps had ended when it was sent, and at each of its chunks."""

    count_steps: Callable[[], int] = int
    steps: list[int] = field(default_factory=list)

    def add_chunk(self, now_s: float, token_ids: list[int]) -> None:
        Exchange.add_chunk(self, now_s, token_ids)
        self.steps.append(self.count_steps())

    @property
    def steps_to_first_token(self) -> int:
        return self.steps[1] - self.steps[0]

    @property
    def missed_steps(self) -> int:
        return max(after - before - 1 for before, after in pairwise(self.steps[1:]))


class Client:
    """The client sends prompts that share nothing, unless it is given one."""

    def __init__(self, deployment: SimulatedDeployment) -> None:
        self.deployment = deployment
        self._blocks, self._next_block = Blocks(deployment.id_bound, seed=0), 0

    def text(self, tokens: int) -> list[int]:
        first, self._next_block = self._next_block, self._next_block + 1 + tokens // 512
        return self._blocks.starting_at(first, tokens)

    async def ask(self, prompt: int | list[int], max_tokens: int, session: str | None = None) -> Timed:
        ids, replica = self.text(prompt) if isinstance(prompt, int) else prompt, self.deployment.replicas[0]
        exchange = Timed(len(ids), asyncio.get_running_loop().time(), count_steps=lambda: replica.finished_steps)
        exchange.steps.append(replica.finished_steps)
        await self.deployment.send(exchange, ids, max_tokens, session)
        assert exchange.error is None, exchange.error
        return exchange

    def start(self, prompt: int | list[int], max_tokens: int) -> asyncio.Task[Timed]:
        return asyncio.create_task(self.ask(prompt, max_tokens))


def inputs_of(recipe: Sequence[str]) -> PreflightInput:
    return require_feasible(read_recipe(recipe[0], recipe[1:]))[0]


def on(recipe: Sequence[str], scenario: Callable[[Client], Awaitable[T]], acceptance: float | None = None) -> T:
    async def main() -> T:
        with closing(SimulatedDeployment(inputs_of(recipe), acceptance=acceptance)) as deployment:
            return await scenario(Client(deployment))

    return run_simulated(main())
