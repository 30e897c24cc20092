"""This module writes grammars in llguidance's Lark.

A caller's text enters a grammar only through `literal`, `regex` and `Rules.json`.
"""

import json
import re
from typing import Any

from llguidance import regex_to_lark

MAX_GRAMMAR_CHARS = 1 << 19
MAX_WHITESPACE = 40  # characters in a row, between two parts of a JSON value

ANY_TEXT = "/(?s:.*)/"

_JSON_OPTIONS = {
    "whitespace_pattern": rf"[\x20\x0A\x0D\x09]{{1,{MAX_WHITESPACE}}}",
    "json_allow_general_unicode_escapes": True,
}
_REGEX_BODY = re.compile(r"(?:\\[^\n]|[^/\\\n])*")


class UnsupportedError(Exception):
    """No grammar can be made of this. Whoever knows the request's field turns it into an `InvalidRequest`."""


class UnenforceableError(UnsupportedError):
    """A keyword of a schema cannot be enforced, though the schema may be valid and within the limits."""


def literal(text: str) -> str:
    return json.dumps(text)


def regex(pattern: str) -> str:
    body = regex_to_lark(f"(?:{pattern})", "dw")
    if not _REGEX_BODY.fullmatch(body):
        raise UnenforceableError(f"the pattern {pattern!r:.80} cannot be read")
    return f"/{body}/"


def token(*ids: int) -> str:
    return f"<[{','.join(map(str, ids))}]>"


def either(options: list[str]) -> str:
    return f"({' | '.join(options)})"


class Rules:
    """`Rules` collects definitions, each written once. Two sets with different prefixes can stand in one grammar."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._chars = 0

    def rule(self, body: str) -> str:
        return self._define(self._prefix, body)

    def terminal(self, body: str) -> str:
        """Defines one lexeme, which a token may cross anywhere."""
        return self._define(self._prefix.upper(), body)

    def json(self, schema: dict[str, Any]) -> str:
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': _JSON_OPTIONS}, separators=(',', ':'))}")

    def fresh_name(self) -> str:
        """Reserves a name for `stateful`, whose options may refer to the rule itself."""
        self._lines.append("")
        return f"{self._prefix}_{len(self._lines)}"

    def stateful(self, name: str, options: list[str]) -> None:
        """Defines a rule that is used as `name::bits`. Its options may test and pass on those 64 bits."""
        self._add(f"{name}::_: " + "\n  | ".join(options))

    def include(self, other: "Rules") -> None:
        """Adds the other set's definitions, if that leaves room for the rules that will use them."""
        self._add("\n".join(other._lines), limit=MAX_GRAMMAR_CHARS * 3 // 4)

    def grammar(self, start: str) -> str:
        # Forcing would allow one tokenisation of fixed text, which need not be the one that the model learnt.
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._lines])

    def _define(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            name = f"{prefix}_{len(self._lines) + 1}"
            self._add(f"{name}: {body}")
            self._names[prefix, body] = name
        return self._names[prefix, body]

    def _add(self, text: str, limit: int = MAX_GRAMMAR_CHARS) -> None:
        if self._chars + len(text) > limit:
            raise UnsupportedError(f"it makes the request's grammar longer than {limit:,} characters")
        self._chars += len(text)
        self._lines.append(text)
