"""What a parser finds in the model's output, in order."""

from typing import Literal, NamedTuple, Protocol


class Event(NamedTuple):
    """`answer` says that all the reasoning so far, which it repeats, was meant as content.

    A call is `call` with its name, any number of `arguments` fragments, then `call_end` unless it was cut off.
    """

    kind: Literal["reasoning", "content", "answer", "call", "arguments", "call_end"]
    text: str = ""


class OutputParser(Protocol):
    """Takes one id at a time, so that its findings cannot depend on how the ids were grouped."""

    reasoning_tokens: int

    def add(self, token: int) -> list[Event]: ...

    def flush(self) -> list[Event]:
        """The output has ended."""
