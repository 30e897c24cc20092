"""This module races agents, in turns a minute, with the same cache memory on both sides.

The conversations are those of `kimi-launch bench --agents`, scaled down and without pauses. A round is a fixed number
of turns, not a fixed time, so that both servers are given the same work.
"""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, repeat
from pathlib import Path
from typing import Any

from common.harness import progress
from common.light_client import Stream
from common.model_181m import CONFIG
from kimi_launch.orchestrator.workloads.conversations import Shape, turns
from kimi_launch.orchestrator.workloads.service import Exchange
from kimi_launch.orchestrator.workloads.tokens import Blocks
from races import agreement
from races.rounds import Result, take_turns
from races.servers import BATCH, LlamaCpp, Server, deployment

NAME = "16 agents, turns a minute"
AGENTS = BATCH
TURNS_A_ROUND = 4  # of each agent
# The lengths keep the default agent's proportions between system and own tokens, and between tools and answers.
SHAPE = Shape(
    system_tokens=480, own_tokens=160, tool_tokens=72, answer_tokens=16, context_tokens=1536, pause_s=0.0, sigma=1.0
)

# Each side holds every agent's full context, its running state, and this many copies of a state. Neither has a host
# cache. With fewer copies, llama.cpp would evict the one at the end of the system prompt.
SNAPSHOTS_AN_AGENT = 4
_OUR_CACHE = {
    "max_tokens": AGENTS * SHAPE.context_tokens,
    "tokens_per_block": 16,  # A turn computes its last page again, so pages shrink with the turns.
    "mamba_state_config": {"num_snapshots": AGENTS * SNAPSHOTS_AN_AGENT},
}
_LLAMA_CACHE = f"--ctx-checkpoints {SNAPSHOTS_AN_AGENT} --cache-ram 0"
_LLAMA_OPTIONS = "--flash-attn on"  # It is no faster with that off, and slower with --kv-unified.
_LLAMA_CHECKPOINT_OFFSET = 4  # llama.cpp copies the state this many tokens before a prompt's end.


class Conversations:
    """These are the agents' conversations with one server. They go on from one round to the next."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._blocks = Blocks(CONFIG["vocab_size"], seed=0)
        self._system = self._blocks.starting_at(0, SHAPE.system_tokens)
        self._turns = [turns(SHAPE, 0, agent) for agent in range(AGENTS)]
        self._histories: list[list[int]] = [[] for _ in range(AGENTS)]
        self._exchanges: list[Exchange] = []

    def warm_up(self) -> None:
        """Caches the system prompt for each agent, and then its first turn.

        In a chat, llama.cpp keeps a state where the system prompt ends. Token ids do not show it that place, so a
        first prompt ends there.
        """
        primer = self._blocks.starting_at(0, SHAPE.system_tokens + _LLAMA_CHECKPOINT_OFFSET)
        for agent in range(AGENTS):
            self._ask(agent, primer, 1)
        self._run(1)
        self._exchanges.clear()

    def turns_a_minute(self, _round: int) -> float:
        began = time.perf_counter()
        self._run(TURNS_A_ROUND)
        return AGENTS * TURNS_A_ROUND * 60 / (time.perf_counter() - began)

    def prefilled_over_new_tokens(self) -> float:
        """Returns 1 for a perfect cache."""
        prefilled = sum(each.prompt_tokens - each.cached_tokens for each in self._exchanges)
        return prefilled / sum(each.new_tokens for each in self._exchanges)

    def _run(self, count: int) -> None:
        with ThreadPoolExecutor(AGENTS) as pool:
            list(pool.map(self._converse, range(AGENTS), repeat(count)))

    def _converse(self, agent: int, count: int) -> None:
        for turn in islice(self._turns[agent], count):
            known = self._system if turn.afresh else self._histories[agent]
            prompt = known + self._blocks.starting_at(turn.first_block, turn.prompt_tokens - len(known))
            exchange = self._ask(agent, prompt, turn.answer_tokens)
            exchange.new_tokens = len(prompt) - len(known)
            self._exchanges.append(exchange)
            self._histories[agent] = prompt + exchange.output_ids

    def _ask(self, agent: int, prompt: list[int], tokens: int) -> Exchange:
        body = {
            "prompt": prompt,
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
            "stream_options": {"include_usage": True},
            "id_slot": agent,  # Without it, llama.cpp gives an agent any slot that shares the system prompt.
        }
        exchange = Exchange(len(prompt), time.perf_counter())
        stream = Stream(self._server.address, "/v1/completions", body, self._server.api_key)
        stream.send()
        while stream.read():
            pass
        events = stream.events()
        exchange.output_ids = [token for event in events for choice in event["choices"] for token in _ids_in(choice)]
        exchange.cached_tokens = events[-1]["usage"]["prompt_tokens_details"]["cached_tokens"]
        if len(exchange.output_ids) != tokens:
            raise RuntimeError(f"an answer had {len(exchange.output_ids)} tokens in place of {tokens}")
        return exchange


def _ids_in(choice: dict[str, Any]) -> list[int]:
    """llama.cpp gives only text, but each word of its made-up vocabulary spells its id."""
    return choice.get("token_ids") or [int(digits) for digits in re.findall(r"w(\d+)", choice["text"])]


def race(checkpoint: Path, llama: LlamaCpp, rounds: int) -> Result:
    with (
        llama.serve(SHAPE.context_tokens, f"{_LLAMA_CACHE} {_LLAMA_OPTIONS}") as their_server,
        deployment(checkpoint, SHAPE.context_tokens, _OUR_CACHE) as our_server,
    ):
        agreement.check(our_server, [their_server])
        ours, theirs = Conversations(our_server), Conversations(their_server)
        for name, each in (("kimi-launch", ours), ("llama.cpp", theirs)):
            progress(f"{NAME}: warming up {name}")
            each.warm_up()

        def their_speed(number: int) -> float:
            with our_server.paused():
                return theirs.turns_a_minute(number)

        speeds = take_turns(NAME, ours.turns_a_minute, their_speed, rounds)
    note = (
        f"for each new token of an agent, kimi-launch prefilled {ours.prefilled_over_new_tokens():.2f} "
        f"and llama.cpp {theirs.prefilled_over_new_tokens():.2f}"
    )
    return Result(NAME, *speeds, _LLAMA_OPTIONS, note)
