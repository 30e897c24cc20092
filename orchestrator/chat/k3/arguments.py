"""This module splits a tool call's arguments as K3 writes them, into one typed pair for each top-level member."""

import json
import re
from typing import Any, NamedTuple

from kimi_launch.orchestrator.chat.conversation import Json

_SPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder(strict=False, parse_int=float)  # `int` refuses thousands of digits
_TYPES = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}


class Argument(NamedTuple):
    """An argument is one top-level member of a call's JSON object."""

    key: str
    type: str
    text: str  # a string's value; of anything else, its JSON exactly as it was written


def split_arguments(arguments: str | Json) -> list[Argument] | None:
    """Returns None for text that does not begin with a JSON object."""
    if not isinstance(arguments, str):
        return [_argument(key, value, json.dumps(value, ensure_ascii=False)) for key, value in arguments.items()]
    try:
        return _members(arguments) if arguments else []
    except (ValueError, RecursionError):
        return None


def _argument(key: str, value: Any, source: str) -> Argument:
    return Argument(key, _TYPES.get(source[0], "number"), value if isinstance(value, str) else source)


def _members(text: str) -> list[Argument]:
    """Reads member by member, since loading the object would lose repeated keys and each value's spelling."""

    def skip_space(at: int) -> int:
        return match.end() if (match := _SPACE.match(text, at)) else at

    def after(mark: str, at: int) -> int:
        if not text.startswith(mark, at):
            raise ValueError(f"expected {mark}")
        return skip_space(at + 1)

    members: list[Argument] = []
    at = after("{", skip_space(0))
    while not text.startswith("}", at):
        key, end = _DECODER.raw_decode(text, after(",", at) if members else at)
        if not isinstance(key, str):
            raise ValueError("expected a key")
        start = after(":", skip_space(end))
        value, end = _DECODER.raw_decode(text, start)
        members.append(_argument(key, value, text[start:end]))
        at = skip_space(end)
    return members
