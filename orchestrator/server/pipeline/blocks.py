"""This module groups a choice's events into blocks: the Messages API's content blocks, and Responses' output items.

A whole reply is built from the same changes as a stream, so the two agree wherever the output is cut.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, NamedTuple

import msgspec

from kimi_launch.orchestrator.server.pipeline.choice import ChatChoice

BlockKind = Literal["reasoning", "content", "call"]


@dataclass(slots=True)
class Block:
    """A block is a run of reasoning, a run of content, or one tool call, whose text is its arguments as JSON."""

    kind: BlockKind
    tool: str = ""
    parts: list[str] = field(default_factory=list)
    cut_off: bool = False  # The token limit ended it.

    @property
    def text(self) -> str:
        return "".join(self.parts)

    def arguments_object(self) -> msgspec.Raw:
        """Returns a call's arguments where a protocol demands an object. Broken JSON goes in one as a string."""
        try:
            msgspec.json.decode(self.text, type=dict)
        except (msgspec.DecodeError, RecursionError):
            return msgspec.Raw(msgspec.json.encode({"INVALID_JSON": self.text}))
        return msgspec.Raw(msgspec.json.format(self.text, indent=0).encode())  # An event must fit on one line.


class Change(NamedTuple):
    """A change starts a block, adds `text` to it, or stops it. One block is open at a time."""

    step: Literal["start", "delta", "stop"]
    position: int
    block: Block
    text: str = ""


class BlockBuilder:
    """A block builder holds each call back until it is closed, since an agent would run one that was cut off."""

    def __init__(self, choice: ChatChoice) -> None:
        self.blocks: list[Block] = []
        self._choice = choice
        self._open: Block | None = None
        self._call = Block("call")

    def take(self) -> list[Change]:
        """Returns the changes that the choice's events have made since the last call."""
        changes: list[Change] = []
        for kind, run in groupby(self._choice.take(), lambda event: event.kind):
            texts = [event.text for event in run]
            match kind:
                case "reasoning":
                    changes += self._extend("reasoning", "".join(texts))
                case "content" | "answer":
                    changes += self._extend("content", "".join(texts))
                case "call":
                    changes += self._stop()
                    self._call = Block("call", texts[-1])
                case "arguments":
                    self._call.parts += texts
                case "call_end":
                    changes += self._stop()
                    self._call.parts = [self._call.text or "{}"]
                    changes += [self._start(self._call), self.delta(self._call.text), *self._stop()]
        if self._choice.finish_reason:
            if not self.blocks:
                changes.append(self._start(Block("content")))
            if self._open:
                self._open.cut_off = self._choice.finish_reason == "length"
            changes += self._stop()
        return changes

    def take_continuation(self) -> str | None:
        """Returns the text that the open block has gained, unless more has happened. Then only `take` will do."""
        if not (text := self._choice.take_continuation()):
            return text
        if self._open is None:
            self._call.parts.append(text)
            return ""
        self._open.parts.append(text)
        return text

    def delta(self, text: str) -> Change:
        return self._change("delta", text)

    def _extend(self, kind: BlockKind, text: str) -> Iterator[Change]:
        if not text:
            return
        if self._open is None or self._open.kind != kind:
            yield from self._stop()
            yield self._start(Block(kind))
        self.blocks[-1].parts.append(text)
        yield self.delta(text)

    def _start(self, block: Block) -> Change:
        self.blocks.append(block)
        self._open = block
        return self._change("start")

    def _stop(self) -> list[Change]:
        was_open, self._open = self._open, None
        return [self._change("stop")] if was_open else []

    def _change(self, step: Literal["start", "delta", "stop"], text: str = "") -> Change:
        return Change(step, len(self.blocks) - 1, self.blocks[-1], text)
