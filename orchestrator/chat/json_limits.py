"""This module limits the size and depth of a request's JSON.

Size is checked before parsing, because a parser holds the GIL throughout and so stalls every stream.
"""

from typing import Any

from kimi_launch.orchestrator.chat.errors import InvalidRequest

MAX_CONTAINERS = 100_000  # arrays and objects
MAX_MEMBERS = 2**18  # of objects; enough to bias every token of K3's vocabulary
MAX_VALUES = 2**22
MAX_DEPTH = 64  # of a schema or of arguments

_SCAN_BYTES = 2**17  # at a time, so that other threads get the GIL in between
_ALL_BUT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[{,:')


class JsonSize:
    """A `JsonSize` counts the brackets, colons and commas outside strings, over any number of documents."""

    def __init__(self) -> None:
        self._containers = self._members = self.values = 0

    def excess(self, document: bytes) -> str | None:
        """Adds a document, and describes the limit that has now been passed, if any."""
        carried = b""  # from the last slice: an open string's quote, and a backslash that escapes the next byte
        for first in range(0, len(document), _SCAN_BYTES):
            unescaped = (carried + document[first : first + _SCAN_BYTES]).replace(rb"\\", b"").replace(rb"\"", b"")
            runs = unescaped.translate(None, _ALL_BUT_STRUCTURE).replace(b'""', b"").split(b'"')
            carried = b'"' if len(runs) % 2 == 0 else b""
            if unescaped.endswith(b"\\"):
                carried += b"\\"
            outside = b"".join(runs[::2])
            self._containers += outside.count(b"[") + outside.count(b"{")
            self._members += outside.count(b":")
            self.values += outside.count(b",")
            for count, limit, noun in (
                (self._containers, MAX_CONTAINERS, "arrays and objects"),
                (self._members, MAX_MEMBERS, "members of objects"),
                (self.values, MAX_VALUES, "values"),
            ):
                if count > limit:
                    return f"more than {limit} {noun}"
        return None


def limit_depth(value: Any, param: str) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for some in children for child in some if isinstance(child, dict | list)]
        if not level:
            return
    raise InvalidRequest(param, f"it is nested more than {MAX_DEPTH} levels deep")
