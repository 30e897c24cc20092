"""This module turns K3's markup for a tool call into the JSON text of its arguments."""

import json

import msgspec

from kimi_launch.orchestrator.chat.events import Event


class CallWriter:
    """A call writer emits one call's arguments as fragments of a JSON object.

    Strings go out as they come, and other values wait until they are whole.
    """

    def __init__(self) -> None:
        self._members = 0
        self._verbatim = False  # a `json` element has supplied the arguments, braces and all
        self.reading: str | None = None  # string, other or json; None between elements
        self._held: list[str] = []

    def open_argument(self, key: str, kind: str) -> list[Event]:
        events = self.close_value()
        if self._verbatim:
            return events
        self.reading = "string" if kind == "string" else "other"
        opening = (", " if self._members else "{") + _quoted(key) + (': "' if kind == "string" else ": ")
        self._members += 1
        return events + _fragment(opening)

    def open_json(self) -> list[Event]:
        events = self.close_value()
        if not (self._members or self._verbatim):
            self.reading = "json"
        return events

    def add(self, text: str) -> list[Event]:
        if self.reading == "string":
            return _fragment(_quoted(text)[1:-1])
        if self.reading == "json":
            self._verbatim = True
            return _fragment(text)
        if self.reading:
            self._held.append(text)
        return []

    def close_value(self) -> list[Event]:
        reading, text = self.reading, "".join(self._held)
        self.reading, self._held = None, []
        if reading == "other":
            return _fragment(text if _is_json(text) else _quoted(text))
        return _fragment('"') if reading == "string" else []

    def close(self) -> list[Event]:
        ending = [] if self._verbatim else _fragment("}" if self._members else "{}")
        return [*ending, Event("call_end")]


def _fragment(text: str) -> list[Event]:
    return [Event("arguments", text)]


def _quoted(text: str) -> str:
    return msgspec.json.encode(text).decode()


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_int=float, parse_constant=int)  # `int` refuses NaN and Infinity, as clients would
    except (ValueError, RecursionError):
        return False
    return True
