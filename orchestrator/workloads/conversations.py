"""This module draws the lengths and pauses of an agent's conversations. They follow from the seed and nothing else."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count

import numpy as np

from kimi_launch.workers.spec.errors import LaunchError

DEFAULT_TOKENS = {"system_tokens": 15_000, "own_tokens": 5_000, "tool_tokens": 2_000, "answer_tokens": 444}
DEFAULT_CONTEXT_TOKENS = 260_000
FULL_SIZE_CONTEXT = 32_768  # A shorter context shrinks the default lengths in proportion.

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # Its multiples spread evenly over [0, 1), however many are taken.


@dataclass(frozen=True, kw_only=True)
class Shape:
    """A shape describes the conversations of all agents. Those of its lengths that vary are log-normal medians."""

    system_tokens: int
    own_tokens: int
    tool_tokens: int
    answer_tokens: int
    context_tokens: int
    pause_s: float
    sigma: float

    def __post_init__(self) -> None:
        if (
            needed := self.system_tokens + self.own_tokens + self.tool_tokens + self.answer_tokens
        ) > self.context_tokens:
            raise LaunchError(
                f"an agent's first turn takes {needed:,} tokens (--system-tokens {self.system_tokens}, --own-tokens "
                f"{self.own_tokens}, --tool-tokens {self.tool_tokens} and --answer-tokens {self.answer_tokens}), "
                f"and its context has {self.context_tokens:,}; lower those, or raise max_seq_len and --context-tokens"
            )


@dataclass(frozen=True, slots=True)
class Turn:
    """A turn is one request of an agent, and the pause before it."""

    pause_s: float
    prompt_tokens: int
    answer_tokens: int
    afresh: bool  # Its prompt shares only the system prompt with earlier ones.
    first_block: int  # It chooses the tokens that the turn adds.


def default_tokens(context_tokens: int) -> dict[str, int]:
    scale = min(1.0, context_tokens / FULL_SIZE_CONTEXT)
    return {name: max(1, int(tokens * scale)) for name, tokens in DEFAULT_TOKENS.items()}


def turns(shape: Shape, seed: int, agent: int) -> Iterator[Turn]:
    """Yields an agent's turns without end. It joins its first conversation part of the way through."""
    random = np.random.default_rng([seed, agent])
    life = list(_conversation(shape, random))
    first, *rest = life[int((0.5 + agent * _GOLDEN_RATIO) % 1 * len(life)) :]
    yield Turn(first.pause_s * random.random(), first.prompt_tokens, first.answer_tokens, True, first.first_block)
    yield from rest
    yield from chain.from_iterable(_conversation(shape, random) for _ in count())


def _conversation(shape: Shape, random: np.random.Generator) -> Iterator[Turn]:
    """Yields turns until one would not fit. The first is cut to fit instead."""
    length = shape.system_tokens + shape.own_tokens
    afresh = True
    while True:
        tool_factor, answer_factor, pause_factor = random.lognormal(0, shape.sigma, 3).tolist()
        tool = max(1, round(shape.tool_tokens * tool_factor))
        answer = max(1, round(shape.answer_tokens * answer_factor))
        if (room := shape.context_tokens - length) < tool + answer:
            if not afresh:
                return
            tool = max(1, room * tool // (tool + answer))
            answer = room - tool
        yield Turn(shape.pause_s * pause_factor, length + tool, answer, afresh, int(random.integers(1 << 40)))
        length += tool + answer
        afresh = False
