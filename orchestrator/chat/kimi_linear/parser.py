"""This module reads Kimi-Linear's output, which is content and tool calls in Kimi K2's markers."""

import re
from enum import Enum, auto

from kimi_launch.orchestrator.chat.events import Event
from kimi_launch.orchestrator.tokenizer.detokenizer import Detokenizer
from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary

_HEADER = re.compile(r"(?:functions\.)?(.*?)(?::[0-9]+)?", re.DOTALL)  # functions.NAME:INDEX


class _Marker(Enum):
    SECTION_BEGIN = "<|tool_calls_section_begin|>"
    SECTION_END = "<|tool_calls_section_end|>"
    CALL_BEGIN = "<|tool_call_begin|>"
    ARGUMENTS_BEGIN = "<|tool_call_argument_begin|>"
    CALL_END = "<|tool_call_end|>"


class _Place(Enum):
    CONTENT = auto()
    HEADER = auto()
    ARGUMENTS = auto()
    IGNORED = auto()  # between calls, or inside one that is not returned


class KimiLinearParser:
    """This is Kimi-Linear's tool parser, for one sequence.

    A marker that makes no sense where it stands is dropped, like every other special id.
    """

    def __init__(self, vocabulary: Vocabulary, *, calls: bool = True) -> None:
        self.reasoning_tokens = 0
        ids = vocabulary.special_ids
        self._markers = {ids[marker.value]: marker for marker in _Marker if marker.value in ids}
        self._text = Detokenizer(vocabulary)
        self._returns_calls = calls
        self._place = _Place.CONTENT
        self._in_section = False
        self._header: list[str] = []
        self._has_arguments = False

    def add(self, token: int) -> list[Event]:
        if (marker := self._markers.get(token)) is None:
            return self._take(self._text.add(token))
        return self.flush() + self._follow(marker)

    def flush(self) -> list[Event]:
        return self._take(self._text.flush())

    def _take(self, text: str) -> list[Event]:
        if self._place is _Place.HEADER:
            self._header.append(text)
        elif self._place is _Place.ARGUMENTS and (text := text if self._has_arguments else text.lstrip()):
            self._has_arguments = True
            return [Event("arguments", text)]
        elif self._place is _Place.CONTENT and text:
            return [Event("content", text)]
        return []

    def _follow(self, marker: _Marker) -> list[Event]:
        if marker is _Marker.CALL_BEGIN:
            self._place, self._header, self._has_arguments = _Place.HEADER, [], False
            return []
        if marker is _Marker.ARGUMENTS_BEGIN:
            return self._announce()
        events = []
        if marker is _Marker.CALL_END:
            events = self._announce()
            if self._place is _Place.ARGUMENTS:
                events += [*([] if self._has_arguments else [Event("arguments", "{}")]), Event("call_end")]
        else:
            self._in_section = marker is _Marker.SECTION_BEGIN
        self._place = _Place.IGNORED if self._in_section else _Place.CONTENT
        return events

    def _announce(self) -> list[Event]:
        if self._place is not _Place.HEADER:
            return []
        header = _HEADER.fullmatch("".join(self._header).strip())
        if not (self._returns_calls and header and header[1]):
            self._place = _Place.IGNORED
            return []
        self._place = _Place.ARGUMENTS
        return [Event("call", header[1])]
