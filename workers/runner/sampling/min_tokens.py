"""This module enforces `min_tokens`, with bitmasks like a grammar's that leave out a request's stop tokens."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np


class HeldBack(NamedTuple):
    """This says that a row may not sample a stop token."""

    mask: bytes
    num_tokens: int  # from this row's on, none of which may be one


class MinTokens:
    """This object knows below which length each slot's sequence may not stop.

    It goes by positions and not by tokens, so it serves a step that is planned ahead, or that verifies drafts.
    """

    def __init__(self, vocab: int) -> None:
        self._vocab = vocab
        self._held_back: dict[int, tuple[int, bytes]] = {}  # by slot: that length, and a bit for each other token

    def start(self, slot: int, min_length: int, stop_ids: frozenset[int]) -> None:
        self._held_back.pop(slot, None)
        if min_length and stop_ids:
            others = np.ones(self._vocab, bool)
            others[[token_id for token_id in stop_ids if token_id < self._vocab]] = False  # a config's may lie beyond
            if others.any():
                self._held_back[slot] = min_length, np.packbits(others, bitorder="little").tobytes()

    def masks(
        self, allowed: Mapping[int, bytes], rows: list[int], slots: np.ndarray, positions: np.ndarray
    ) -> dict[int, HeldBack]:
        """Returns a bitmask for each of `rows` that is too short to stop. `allowed` has the grammars' bitmasks."""
        masks = {}
        for row, slot, position in zip(rows, slots[rows].tolist(), positions[rows].tolist(), strict=True):
            min_length, others = self._held_back.get(slot, (0, b""))
            if position + 1 < min_length:
                mask = _narrowed(allowed[row], others) if row in allowed else others
                masks[row] = HeldBack(mask, min_length - position - 1)
        return masks


def _narrowed(grammar: bytes, others: bytes) -> bytes:
    """Returns what both masks allow. A grammar that allows nothing but stop tokens has its way."""
    both = np.frombuffer(grammar, np.uint8, len(others)) & np.frombuffer(others, np.uint8)
    return both.tobytes() if both.any() else grammar
