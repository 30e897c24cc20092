"""This simulates the situations in which a router fails agents, on `dep16_gb300`, and prints figures for each.

Every figure is simulated. The tests hold smaller runs of the same scenarios to their targets.
"""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.common.harness import parser_for
from benchmarks.common.simulated import Client, on
from kimi_launch.orchestrator.simulator.deployment import SimulatedDeployment
from kimi_launch.orchestrator.workloads.agents import Agents
from kimi_launch.orchestrator.workloads.figures import Figures, summarise
from kimi_launch.orchestrator.workloads.service import Exchange
from kimi_launch.workers.messages import EngineCoreInput

DEP16 = ("dep16_gb300",)
_OWN_TOKENS = 64  # So many after the system prompt tell one conversation from another.


class Placements:
    """This watches which replica each turn reaches. It tells conversations apart by their text, not by any hint."""

    def __init__(self, deployment: SimulatedDeployment, system_tokens: int) -> None:
        self.homes: dict[tuple[int, ...], int] = {}
        self.turns = Counter[int]()  # by replica
        self.later_turns = self.moves = 0
        self._own = slice(system_tokens, system_tokens + _OWN_TOKENS)
        for index, replica in enumerate(deployment.replicas):
            replica.put = self._watching(index, replica.put)  # type: ignore[method-assign]

    def _watching(self, replica: int, put: Any) -> Any:
        def watched(engine_input: EngineCoreInput) -> None:
            for request in engine_input.new_requests:
                conversation = tuple(request.prompt[self._own])
                self.turns[replica] += 1
                self.later_turns += conversation in self.homes
                self.moves += self.homes.get(conversation, replica) != replica
                self.homes[conversation] = replica
            put(engine_input)

        return watched


@dataclass(frozen=True)
class AgentFigures:
    moved: float  # the share of later turns that changed replica
    empty_replicas: int
    busiest: float  # its turns, over the mean
    figures: Figures

    def __str__(self) -> str:
        figures, first_token_s = self.figures, self.figures.first_token_s
        return (
            f"{self.moved:.1%} of turns move, {self.empty_replicas} replicas get none and the busiest "
            f"{self.busiest:.2f} times the mean; {figures.prefilled_over_new_tokens:.2f} times the new tokens are "
            f"prefilled; {figures.output_tokens_per_s:,.0f} tokens/s; first token p50 {first_token_s['p50']:.2f} s, "
            f"p90 {first_token_s['p90']:.2f} s"
        )


def recomputed_for_choices(n: int, tokens: int = 130_000, *, cached: bool = True, recipe: Sequence[str] = DEP16) -> int:
    """Returns the tokens that `n` answers to one document prefill, on an idle deployment."""

    async def scenario(client: Client) -> int:
        document = client.text(tokens)
        if cached:
            await client.ask(document, 1)
        answers = await asyncio.gather(*(client.ask(document, 20) for _ in range(n)))
        return sum(each.prompt_tokens - each.cached_tokens for each in answers)

    return on(recipe, scenario)


def most_conversations_on_a_replica(count: int, *, hints: bool, recipe: Sequence[str] = DEP16) -> int:
    """Returns it when they begin one after another on an idle deployment, with little but a system prompt."""

    async def scenario(client: Client) -> int:
        system = client.text(15_000)
        placements = Placements(client.deployment, len(system))
        for number in range(count):
            history = system + client.text(200)
            for _ in range(2):
                history += (await client.ask(history, 2, str(number) if hints else None)).output_ids + client.text(200)
        return max(Counter(placements.homes.values()).values())

    return on(recipe, scenario)


def agents(workload: Agents, *, hints: bool, recipe: Sequence[str] = DEP16) -> AgentFigures:
    async def scenario(client: Client) -> AgentFigures:
        deployment, send = client.deployment, client.deployment.send
        placements = Placements(deployment, workload.shape(deployment.max_seq_len).system_tokens)

        async def send_without_hint(exchange: Exchange, prompt: list[int], max_tokens: int, _: object = None) -> None:
            await send(exchange, prompt, max_tokens)

        if not hints:
            deployment.send = send_without_hint  # type: ignore[method-assign, assignment]
        run, replicas, turns = (
            await workload.run(deployment, lambda _: None),
            len(deployment.replicas),
            placements.turns,
        )
        return AgentFigures(
            moved=placements.moves / placements.later_turns,
            empty_replicas=replicas - len(turns),
            busiest=max(turns.values()) * replicas / turns.total(),
            figures=summarise(run, gpus=None),
        )

    return on(recipe, scenario)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--agents", type=int, nargs="*", default=[128])
    options = parser.parse_args()
    for cached in (True, False):
        tokens = recomputed_for_choices(8, cached=cached)
        print(f"{tokens:9,}  tokens prefilled for n = 8 on a {'cached' if cached else 'cold'} 130,000-token document")
    for hints in (True, False):
        label = "with hints" if hints else "without hints"
        print(f"{most_conversations_on_a_replica(64, hints=hints):9}  of 64 conversations on one replica, {label}")
        for count in options.agents:
            print(f"{count:9}  agents, {label}: {agents(Agents(count), hints=hints)}", flush=True)


if __name__ == "__main__":
    main()
