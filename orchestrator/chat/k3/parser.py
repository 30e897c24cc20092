"""This module reads K3's output by its ids, so that text which spells a marker stays text.

The model sometimes skips a tag. Any tag that can only come later therefore ends what is open.
"""

import re
from typing import Literal

from kimi_launch.orchestrator.chat.events import Event
from kimi_launch.orchestrator.chat.k3.calls import CallWriter
from kimi_launch.orchestrator.chat.markup import Control, unescape
from kimi_launch.orchestrator.tokenizer.detokenizer import Detokenizer
from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary

_TAG_NAME = re.compile(r"\s*(\w*)")
_ATTRIBUTE = re.compile(r'\s(\w+)="([^"]*)"')

Place = Literal["think", "response", "tools", "between"]


class K3Parser:
    """This is K3's reasoning parser and tool parser, for one sequence."""

    __slots__ = (
        "_answered",
        "_call",
        "_inside_tag",
        "_openers",
        "_place",
        "_reasoning",
        "_separator",
        "_space",
        "_tag",
        "_text",
        "reasoning_tokens",
    )

    def __init__(self, vocabulary: Vocabulary, opened: Literal["think", "response"] | None) -> None:
        ids = vocabulary.special_ids
        self.reasoning_tokens = 0
        self._openers = {ids[Control.OPEN.value]: Control.OPEN, ids[Control.CLOSE.value]: Control.CLOSE}
        self._separator = ids[Control.SEP.value]
        self._text = Detokenizer(vocabulary)  # gives nothing for a special id
        self._place: Place = opened or "between"
        self._tag: Control | None = None  # the opener of a tag that is being read
        self._inside_tag: list[str] = []
        self._answered = False  # once it has, a think element is no longer told from the answer
        self._reasoning = bytearray()  # A list would keep an object for each token.
        self._space = ""  # outside any element: content only if text follows
        self._call: CallWriter | None = None

    def add(self, token: int) -> list[Event]:
        if token in self._openers:
            events = self.flush()
            self._tag = self._openers[token]
            return events
        if self._tag is None:
            if self._place == "think":
                self.reasoning_tokens += 1
            return self._body(self._text.add(token))
        if token != self._separator:
            self._inside_tag.append(self._text.add(token))
            return []
        opener, inside = self._tag, "".join(self._inside_tag) + self._text.flush()
        self._tag, self._inside_tag, self._space = None, [], ""
        name = match[1] if (match := _TAG_NAME.match(inside)) else ""
        if opener is Control.CLOSE:
            return self._close(name)
        return self._open(name, {key: unescape(value) for key, value in _ATTRIBUTE.findall(inside)})

    def flush(self) -> list[Event]:
        """An unfinished tag is dropped."""
        rest, in_tag = self._text.flush(), self._tag is not None
        self._tag, self._inside_tag = None, []
        return [] if in_tag else self._body(rest)

    def _body(self, text: str) -> list[Event]:
        if not text:
            return []
        if self._place == "think":
            self._reasoning += text.encode()
            return [Event("reasoning", text)]
        if self._place == "tools":
            return self._call.add(text) if self._call else []
        if self._place != "response":
            if text.isspace():
                self._space += text
                return []
            self._place, text, self._space = "response", self._space + text, ""
        self._answered = True
        return [Event("content", text)]

    def _open(self, name: str, attributes: dict[str, str]) -> list[Event]:
        match name:
            case "think" if not self._answered:
                return self._move("think")
            case "response":
                return self._move("response")
            case "tools":
                return self._move("tools")
            case "call":
                events = self._move("tools")
                if tool := attributes.get("tool"):
                    self._call = CallWriter()
                    events.append(Event("call", tool))
                return events
            case "argument" if self._call:
                if "key" not in attributes:
                    return self._call.close_value()
                return self._call.open_argument(attributes["key"], attributes.get("type", "string"))
            case "json" if self._call:
                return self._call.open_json()
        return []

    def _close(self, name: str) -> list[Event]:
        match name, self._place:
            case "response", "think":
                self._place, self.reasoning_tokens, self._answered = "between", 0, True
                return [Event("answer", self._reasoning.decode())]
            case ("think", "think") | ("response", "response") | ("tools", "tools") | ("message", _):
                return self._move("between")
            case "call", "tools" if self._call:
                return self._call.close_value() + self._move("tools")
            case ("argument" | "json", _) if self._call:
                return self._call.close_value()
        return []

    def _move(self, place: Place) -> list[Event]:
        """A call that is left in the middle of a value stays unclosed, for the value may be only half there."""
        call, self._call, self._place = self._call, None, place
        return call.close() if call and not call.reading else []
