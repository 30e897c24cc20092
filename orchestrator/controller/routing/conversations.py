"""This module remembers which replica each recent conversation is on, in tables of bounded size."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

MAX_REMEMBERED = 2**15  # prompts, and as many sessions
ACTIVE_S = 900.0  # A conversation counts towards its replica's load for this long after a turn.


class Turn(NamedTuple):
    """A turn is a conversation's latest request."""

    replica: int
    last_block: int | None  # the hash of its prompt's last whole block


@dataclass(slots=True)
class Residents:
    """These are the totals of a replica's active conversations."""

    count: int = 0
    tokens: int = 0


class Conversations:
    """This class tells a conversation by its client's affinity hint, or by a prompt that extends an earlier one.

    A single prompt with no hint is no conversation yet. One hint may cover several, as an agent's and its subagents'.
    """

    def __init__(self, num_replicas: int) -> None:
        self.residents = [Residents() for _ in range(num_replicas)]
        # Each table has its oldest entry first. The last two go by `Turn.last_block`.
        self._sessions: OrderedDict[int, Turn] = OrderedDict()
        self._prompts: OrderedDict[int, int] = OrderedDict()  # gives the replica
        self._active: OrderedDict[int, tuple[int, int, float]] = OrderedDict()  # the replica, the tokens and the time

    def take_previous(self, session: int | None, blocks: list[int], now_s: float) -> Turn | None:
        """Returns the turn that a prompt with these block hashes follows, which then counts as active no more."""
        while self._active and next(iter(self._active.values()))[2] < now_s - ACTIVE_S:
            self._retire(next(iter(self._active)))
        if (block := next(filter(self._prompts.__contains__, reversed(blocks)), None)) is not None:
            previous: Turn | None = Turn(self._prompts.pop(block), block)
        else:
            previous = None if session is None else self._sessions.get(session)
        if previous and previous.last_block is not None:
            self._retire(previous.last_block)
        return previous

    def add(self, turn: Turn, session: int | None, tokens: int, now_s: float, *, follows: bool) -> None:
        if session is not None:
            self._sessions.pop(session, None)
            self._sessions[session] = turn
            if len(self._sessions) > MAX_REMEMBERED:
                self._sessions.popitem(last=False)
        if turn.last_block is None:
            return
        self._prompts[turn.last_block] = turn.replica
        if len(self._prompts) > MAX_REMEMBERED:
            self._retire(self._prompts.popitem(last=False)[0])
        if follows or session is not None:
            self._retire(turn.last_block)
            self._active[turn.last_block] = turn.replica, tokens, now_s
            self.residents[turn.replica].count += 1
            self.residents[turn.replica].tokens += tokens

    def _retire(self, last_block: int) -> None:
        if active := self._active.pop(last_block, None):
            replica, tokens, _ = active
            self.residents[replica].count -= 1
            self.residents[replica].tokens -= tokens
