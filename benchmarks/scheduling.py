"""This simulates the situations in which a scheduler fails agents, at K3's size, and prints a figure for each.

Every figure is simulated. The tests hold those that are counts to their targets.
"""

import asyncio
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from benchmarks.common.harness import parser_for, progress
from benchmarks.common.simulated import MILLION, SMALL_POOL, TEP16_DCP16, Client, Timed, inputs_of, on
from kimi_launch.orchestrator.simulator.findings import prefill_balance
from kimi_launch.orchestrator.simulator.simulation import simulate
from kimi_launch.orchestrator.workloads.run import cancel_all, growth
from kimi_launch.orchestrator.workloads.trace import TraceReplay, read_trace


def steps_behind_a_long_prompt() -> int:
    """Returns the steps that end between a short request's arrival and its first token."""

    async def scenario(client: Client) -> int:
        client.start(MILLION, 1)
        while not client.deployment.replicas[0].finished_steps:
            await asyncio.sleep(0.1)
        return (await client.ask(20, 1)).steps_to_first_token

    return on(TEP16_DCP16, scenario)


def delay_of_a_long_prompt() -> float:
    """Returns how much later its first token comes when ten requests of 500 tokens in and 444 out arrive meanwhile."""

    async def first_token_s(client: Client, passing: int) -> float:
        long = client.start(MILLION, 1)
        for _ in range(passing):
            await asyncio.sleep(5)
            client.start(500, 444)
        return (await long).first_s or math.inf

    alone, passed = (on(TEP16_DCP16, partial(first_token_s, passing=count)) for count in (0, 10))
    return passed / alone - 1


def steps_missed_by_a_stream() -> int:
    """Returns the most that it misses in a row, while an older request is restored from the host and then prefills."""

    async def scenario(client: Client) -> int:
        document = client.text(200_000)
        await client.ask(document, 1)
        await client.ask(1_040_000, 1)  # This pushes the document to the host.
        older = client.start(document + client.text(800_000), 1)
        request_s = client.deployment.costs.request_s
        await asyncio.sleep(request_s(MILLION) - request_s(20) + 2e-10)  # The two reach the leader together.
        stream = await client.ask(20, 200)
        assert (await older).cached_tokens
        return stream.missed_steps

    return on(SMALL_POOL, scenario)


def steps_behind_a_prompt_without_room() -> int:
    """Returns a short request's wait, behind a prompt that cannot be admitted until a long answer has ended.

    It is sent as a step begins. One that is still on its way to the leader when a step ends waits a step more.
    """

    async def scenario(client: Client) -> int:
        client.start(200_000, 2000)
        await asyncio.sleep(25)
        blocked = client.start(900_000, 1)
        await asyncio.sleep(2)
        steps = (replica := client.deployment.replicas[0]).finished_steps
        while replica.finished_steps == steps:
            await asyncio.sleep(0.001)
        short = await client.ask(20, 1)
        await blocked
        return short.steps_to_first_token

    return on(SMALL_POOL, scenario)


def prefilled_over_new_tokens(conversations_a_replica: int) -> float:
    """Returns it for 500-token turns on `dep16_gb300`. Conversations of 12,000 tokens take turns, 64 at a time."""
    new_tokens, counted = 500, list[int]()

    async def take_turn(client: Client, history: list[int], session: str, *, counts: bool) -> None:
        exchange = await client.ask(history.copy(), 70, session)
        if counts:
            counted.append(exchange.prompt_tokens - exchange.cached_tokens)
        history += exchange.output_ids + client.text(new_tokens)

    async def scenario(client: Client) -> None:
        histories = [(str(number), client.text(12_000)) for number in range(16 * conversations_a_replica)]
        for turn in range(4):
            for first in range(0, len(histories), 64):
                some = histories[first : first + 64]
                await asyncio.gather(*(take_turn(client, ids, name, counts=turn > 1) for name, ids in some))

    on(["dep16_gb300"], scenario)
    return sum(counted) / len(counted) / new_tokens


def dep_prefill_balance(requests_per_s: float, seconds: float = 120) -> float:
    """Returns the ranks' mean tokens over the busiest one's, in steps with a prefill. Arrivals are Poisson."""

    async def arrive(client: Client, tasks: list[asyncio.Task[Timed]]) -> None:
        chance = Random(0)
        while True:
            await asyncio.sleep(chance.expovariate(requests_per_s))
            lengths = (min(round(chance.lognormvariate(math.log(median), 0.5)), 30_000) for median in (4000, 400))
            tasks.append(client.start(*lengths))

    async def scenario(client: Client) -> float:
        tasks: list[asyncio.Task[Any]] = []
        tasks.append(asyncio.create_task(arrive(client, tasks)))
        await asyncio.sleep(seconds / 2)
        before = await client.deployment.counters()
        await asyncio.sleep(seconds / 2)
        grown = growth(before, await client.deployment.counters())
        await cancel_all(tasks)
        return prefill_balance(grown) or 0.0

    return on(["dep16_gb300", "server.max_queued_requests=100000"], scenario)


def dep_drafting_speed(acceptance: float, draft_len: int = 7) -> float:
    """Returns the speed of 2 users on each rank with the suffix automaton, over that with no drafter."""

    async def user(client: Client, chance: Random) -> float:
        answers = [await client.ask(200, chance.randint(300, 900)) for _ in range(2)]
        return sum((each.last_s or 0) - (each.first_s or 0) for each in answers)

    async def seconds(client: Client) -> float:
        return sum(await asyncio.gather(*(user(client, Random(number)) for number in range(32))))

    drafting = ["dep16_sa_gb300", f"speculative_config.max_draft_len={draft_len}"]
    return on(["dep16_sa_gb300", "speculative_config=null"], seconds) / on(drafting, seconds, acceptance)


def hits_over_the_ideal(trace: Path) -> float:
    figures = simulate(inputs_of(TEP16_DCP16), TraceReplay(read_trace(trace), pace=0.2)).figures
    return (figures.hit_rate or 0) / (figures.ideal_hit_rate or 1)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--trace", type=Path, help="Also replay this at a fifth of its pace, on TEP16 with DCP16.")
    parser.add_argument("--only", default="", help="Run only the lines that have this text.")
    options = parser.parse_args()
    figures: dict[str, Callable[[], float]] = {
        "steps to a short request's first token, behind a million-token prompt": steps_behind_a_long_prompt,
        "the long prompt's delay, when ten short requests arrive meanwhile": delay_of_a_long_prompt,
        "steps that a running stream misses": steps_missed_by_a_stream,
        "steps to a short request's first token, behind a prompt without room": steps_behind_a_prompt_without_room,
        "prefilled over new tokens, 22 conversations a replica": lambda: prefilled_over_new_tokens(22),
        "prefilled over new tokens, 32 conversations a replica": lambda: prefilled_over_new_tokens(32),
        "DEP16's balance in steps with a prefill, 0.2 requests a second": lambda: dep_prefill_balance(0.2),
        "DEP16's balance in steps with a prefill, saturated": lambda: dep_prefill_balance(20),
        "DEP16's drafting over plain decoding, on unpredictable text": lambda: dep_drafting_speed(0.02),
        "DEP16's drafting over plain decoding, on repeated text": lambda: dep_drafting_speed(0.9),
    }
    if options.trace:
        figures["the trace's hits over the ideal"] = lambda: hits_over_the_ideal(options.trace)
    for name, figure in figures.items():
        if options.only in name:
            progress(name)
            value = figure()
            progress("")
            print(f"{value:9.3g}  simulated: {name}", flush=True)


if __name__ == "__main__":
    main()
