"""This module collects what a conversion must tell its user."""

import textwrap
from collections.abc import Iterable, Iterator

WIDTH = 120
LONGEST_NAME = 100


class Notes:
    """The notes hold remarks, and the names of what was left out, grouped by the reason."""

    def __init__(self) -> None:
        self._remarks: dict[str, None] = {}
        self._left_out: dict[str, dict[str, None]] = {}

    def remark(self, text: str) -> None:
        self._remarks[text] = None

    def leave_out(self, names: Iterable[str], reason: str = "") -> None:
        """Takes names only, since a value may be a secret."""
        for name in names:
            self._left_out.setdefault(reason, {})[name[:LONGEST_NAME]] = None

    def lines(self) -> Iterator[str]:
        texts = [f"note: {remark}" for remark in self._remarks]
        for reason, names in sorted(self._left_out.items(), key=lambda pair: not pair[0]):
            texts.append(f"left out: {', '.join(names)} ({reason})" if reason else f"no equivalent: {', '.join(names)}")
        for text in map(printable, texts):
            yield from textwrap.wrap(text, WIDTH, subsequent_indent="    ", break_on_hyphens=False)


def printable(text: str) -> str:
    """Keeps the input's control characters away from the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)
