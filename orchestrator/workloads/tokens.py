"""This module makes up the tokens of prompts."""

from collections.abc import Iterable

import numpy as np

BLOCK_TOKENS = 512  # as in Mooncake's traces

_STARTS = 1_048_573  # a prime, so that blocks which share their first token do not share the rest
_STRIDE = 648_047


class Blocks:
    """This class gives each number a block of random tokens, which follows from the seed.

    Any `id_bound` consecutive numbers begin with different tokens. Blocks are slices of one list, in which equal ids
    are one object, so that a prompt is quick to make and takes 8 bytes a token.
    """

    def __init__(self, id_bound: int, seed: int) -> None:
        random = np.random.default_rng(seed)
        ids = random.permutation(id_bound).astype(object)
        self._firsts: list[int] = ids.tolist()
        self._pool: list[int] = ids[random.integers(id_bound, size=_STARTS + BLOCK_TOKENS)].tolist()

    def join(self, numbers: Iterable[int], length: int) -> list[int]:
        """Returns the first `length` tokens of these blocks."""
        tokens: list[int] = []
        for number in numbers:
            start = number * _STRIDE % _STARTS
            tokens.append(self._firsts[number % len(self._firsts)])
            tokens += self._pool[start : start + BLOCK_TOKENS - 1]
        del tokens[length:]
        return tokens

    def starting_at(self, number: int, length: int) -> list[int]:
        return self.join(range(number, number + blocks_in(length)), length)


def blocks_in(tokens: int) -> int:
    """Returns how many blocks the tokens take, of which the last may be partial."""
    return -(-tokens // BLOCK_TOKENS)


def in_whole_blocks(tokens: int) -> int:
    return tokens - tokens % BLOCK_TOKENS
