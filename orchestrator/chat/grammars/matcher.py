"""This module follows one sequence through its grammar, and gives the bitmask of the tokens that may come next."""

from collections.abc import Iterable

from llguidance import LLMatcher


def mask_of(ids: Iterable[int], vocab_size: int) -> bytes:
    mask = bytearray((vocab_size + 7) // 8)
    for token in ids:
        mask[token >> 3] |= 1 << (token & 7)
    return bytes(mask)


def has_token(mask: bytes, token: int) -> bool:
    return 0 <= token < 8 * len(mask) and bool(mask[token >> 3] >> (token & 7) & 1)


class GrammarMatcher:
    """A grammar matcher holds one sequence's position in its grammar.

    An output is a free stretch, what the grammar describes, then any number of end tokens.
    llguidance sees only the middle, so reasoning costs nothing and need not be valid UTF-8.
    A token that is merely refused leaves the matcher where it was.
    """

    def __init__(self, parser: LLMatcher, *, free: bytes | None, exits: frozenset[int], ends: bytes) -> None:
        """`free` is the mask of the free stretch. It includes `exits`, the ids with which the grammar begins."""
        self._parser = parser
        self._free = free
        self._exits = exits
        self._ends = ends
        self._parsed = 0  # tokens, without those of the prompt
        self._beyond = 0  # tokens after the grammar's last
        self._finished = False

    def free_tokens(self) -> int:
        """Every token needs a mask, since even the free stretch forbids most control tokens."""
        return 0

    def allowed(self) -> bytes:
        if self._finished or self._broken():
            return self._ends
        if self._free and not self._parsed:
            return self._free
        mask = self._parser.compute_bitmask()
        return self._ends if self._broken() else mask[: len(self._ends)]

    def accept(self, token_id: int) -> bool:
        if self._finished:
            if not has_token(self._ends, token_id):
                return False
            self._beyond += 1
            return True
        if self._broken() or not 0 <= token_id < 8 * len(self._ends):
            return False
        if self._free and not self._parsed and token_id not in self._exits:
            return has_token(self._free, token_id)
        if not self._parser.try_consume_tokens([token_id]):
            return False
        self._parsed += 1
        self._finished = self._parser.is_accepting()
        return True

    def take_back(self, tokens: int) -> None:
        beyond = min(tokens, self._beyond)
        self._beyond -= beyond
        if parsed := min(tokens - beyond, self._parsed):
            self._parser.rollback(parsed)
            self._parsed -= parsed
            self._finished = False

    def failure(self) -> str:
        if self._finished or not self._broken():
            return "the grammar does not allow this token"
        reason = self._parser.get_error().partition("\n")[0] or "no token can follow"
        return f"the output cannot be held to its schema from here: {reason:.200}"

    def _broken(self) -> bool:
        return self._parser.is_stopped()
