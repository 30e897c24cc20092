"""The scheduler needs this of a grammar engine. The launcher brings one, so that ranks need no such library."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from kimi_launch.workers.messages import Constraint


class Matcher(Protocol):
    """A matcher tracks one request's place in its grammar. It never raises: after a failure it accepts nothing."""

    def free_tokens(self) -> int:
        """Returns how many of the next tokens need no mask, whatever they turn out to be."""

    def allowed(self) -> bytes:
        """Returns a bit for each id of the vocabulary, the lowest bit of each byte first. At least one is set."""

    def accept(self, token_id: int) -> bool: ...

    def take_back(self, tokens: int) -> None:
        """Rolls back that many of the latest successful `accept`s, as for drafts."""

    def failure(self) -> str:
        """Says why `accept` refused."""


MatcherFactory = Callable[[Constraint], Matcher]


class GrammarCompiler:
    """The compiler makes matchers in a thread, one after another, so that no step waits for one."""

    def __init__(self, matchers: MatcherFactory | None) -> None:
        self._matchers = matchers
        self._thread = ThreadPoolExecutor(1, "grammar")

    def submit(self, constraint: Constraint, output_ids: list[int]) -> Future[Matcher]:
        """The matcher will have accepted the output that a resumed request has already."""
        assert self._matchers, "this engine was made without grammars"
        return self._thread.submit(_compile, self._matchers, constraint, output_ids)


def _compile(matchers: MatcherFactory, constraint: Constraint, output_ids: list[int]) -> Matcher:
    matcher = matchers(constraint)
    for token_id in output_ids:
        matcher.accept(token_id)
    return matcher


def is_allowed(mask: bytes, token_id: int) -> bool:
    """Reads one token's bit in a mask from `Matcher.allowed`."""
    byte, bit = divmod(token_id, 8)
    return bool(mask[byte] & (1 << bit))
