"""This module defines the events that a dialect's parser finds in the model's output."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Literal, NamedTuple, Protocol

FRAGMENTS = ("reasoning", "content", "arguments")  # Consecutive events of one such kind are parts of one text.


class Event(NamedTuple):
    """An event is the next piece of reasoning, content or a tool call in the model's output.

    `answer` says that all the reasoning so far, which it repeats, was meant as content. A call is `call` with its name,
    any number of `arguments` fragments, then `call_end` unless it was cut off.
    """

    kind: Literal["reasoning", "content", "answer", "call", "arguments", "call_end"]
    text: str = ""


def joined(events: Iterable[Event]) -> Iterator[Event]:
    """Makes one event of each run of fragments of the same text."""
    for kind, run in groupby(events, lambda event: event.kind):
        if kind in FRAGMENTS:
            yield Event(kind, "".join(event.text for event in run))
        else:
            yield from run


class OutputParser(Protocol):
    """An output parser takes one id at a time, so that its events cannot depend on how the ids were grouped."""

    reasoning_tokens: int

    def add(self, token: int) -> list[Event]: ...

    def flush(self) -> list[Event]:
        """Returns the events that were held back, now that the output has ended."""
