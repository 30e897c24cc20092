"""This module ends a model's reasoning at its thinking budget, and leaves every other token as free as it was."""

import re
import sys
from collections.abc import Sequence
from typing import NamedTuple

from kimi_launch.orchestrator.chat.grammars.matcher import GrammarMatcher, has_token, mask_of

_TAG_NAME = re.compile(rb"\s*(\w*)")
_OPENS = {b"think": "think", b"response": "response", b"tools": "tools", b"call": "tools"}


class ThinkingBudget(NamedTuple):
    """A thinking budget limits the tokens in the think element. It travels in a constraint, as a JSON array."""

    tokens: int
    opened: bool  # The prompt ends inside the think element.
    tag_ids: Sequence[int]  # These begin an opening tag, begin a closing tag, and end either.
    ending: Sequence[int]  # These ids close the think element and open the response.


class _Position(NamedTuple):
    """A position is what K3's parser knows after some tokens, as far as that decides which of them are reasoning."""

    place: str  # It is think, response, tools or between, until the first content makes it answered for good.
    spent: int = 0
    opener: int | None = None  # of a tag that is being read
    inside_tag: bytes = b""
    forced: Sequence[int] = ()  # what is left of an ending that has begun

    @property
    def tag_name(self) -> bytes:
        return match[1] if (match := _TAG_NAME.match(self.inside_tag)) else b""


class BudgetMatcher:
    """A budget matcher counts reasoning tokens, and allows only the budget's ending once they are spent.

    At all other times it allows what the request's grammar does, or every token if there is no grammar.
    """

    def __init__(
        self, budget: ThinkingBudget, grammar: GrammarMatcher | None, *, texts: Sequence[bytes], every_token: bytes
    ) -> None:
        """`texts` has the bytes of each ordinary id, and `every_token` is the mask of the whole vocabulary."""
        self._budget = budget
        self._grammar = grammar
        self._texts = texts
        self._every_token = every_token
        self._positions = [_Position("think" if budget.opened else "between")]

    def free_tokens(self) -> int:
        """Returns how many of the next tokens need no mask, whatever they turn out to be."""
        at = self._positions[-1]
        if self._grammar or at.forced:
            return 0
        if at.place == "answered":
            return sys.maxsize
        left = self._budget.tokens - at.spent
        if at.place == "think":
            return left if at.opener is None else left + 1
        # Reasoning resumes only after a tag's name and its separator.
        return left + (1 if at.tag_name == b"think" else 2)

    def allowed(self) -> bytes:
        if forced := self._forced():
            return mask_of(forced[:1], 8 * len(self._every_token))
        return self._grammar.allowed() if self._grammar else self._every_token

    def accept(self, token_id: int) -> bool:
        forced = self._forced()
        if forced and token_id != forced[0]:
            return False
        if not (self._grammar.accept(token_id) if self._grammar else has_token(self._every_token, token_id)):
            return False
        position = self._after(self._positions[-1], token_id)
        self._positions.append(position._replace(forced=forced[1:]) if forced else position)
        return True

    def take_back(self, tokens: int) -> None:
        del self._positions[len(self._positions) - tokens :]
        if self._grammar:
            self._grammar.take_back(tokens)

    def failure(self) -> str:
        return self._grammar.failure() if self._grammar else "the thinking budget does not allow this token"

    def _forced(self) -> Sequence[int]:
        at, ending = self._positions[-1], self._budget.ending
        if at.forced or at.place != "think" or at.opener is not None or at.spent < self._budget.tokens:
            return at.forced
        # A grammar that opened the think element itself must first see the end of a character that has begun.
        return ending if self._grammar is None or has_token(self._grammar.allowed(), ending[0]) else ()

    def _after(self, at: _Position, token_id: int) -> _Position:
        opening, closing, separator = self._budget.tag_ids
        if at.place == "answered":
            return at
        if token_id in (opening, closing):
            return _Position(at.place, at.spent, token_id)
        text = self._texts[token_id] if token_id < len(self._texts) else b""
        if at.opener is None:
            if at.place == "think":
                return _Position("think", at.spent + 1)
            is_content = (at.place == "response" and text) or (at.place == "between" and text.strip())
            return _Position("answered") if is_content else at
        if token_id != separator:
            return at._replace(inside_tag=(at.inside_tag + text).lstrip()[:16])  # No name that matters is as long.
        name = at.tag_name
        return _Position(_OPENS.get(name, at.place) if at.opener == opening else _closed(at.place, name), at.spent)


def _closed(place: str, name: bytes) -> str:
    """Returns the place that a closing tag leads to."""
    if (place, name) == ("think", b"response"):
        return "answered"
    return "between" if name in (place.encode(), b"message") else place
