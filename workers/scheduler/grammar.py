"""What the scheduler needs from a grammar engine. The launcher brings one, so that ranks need no such library."""

from collections.abc import Callable
from typing import Protocol

from kimi_launch.workers.messages import Constraint


class Matcher(Protocol):
    """One sequence's place in its grammar. It never raises: after a failure it accepts nothing."""

    def allowed(self) -> bytes:
        """A bit for each id of the model's vocabulary, the lowest bit of each byte first. At least one is set."""

    def accept(self, token_id: int) -> bool: ...

    def take_back(self, tokens: int) -> None:
        """Undo that many of the latest successful `accept`s, as for drafts."""

    def failure(self) -> str:
        """Why `accept` refused."""


MatcherFactory = Callable[[Constraint], Matcher]
