"""This module turns a parser's events into OpenAI's message, or into the deltas of a stream."""

import secrets
from collections.abc import Sequence

from kimi_launch.orchestrator.chat.events import Event, joined
from kimi_launch.orchestrator.server.streaming import Json


def whole_message(events: Sequence[Event]) -> Json:
    """Returns the assistant's message, without any call that was cut off."""
    reasoning = content = name = arguments = ""
    calls = []
    for kind, text in joined(events):
        match kind:
            case "reasoning":
                reasoning += text
            case "answer":
                reasoning, content = "", content + text
            case "content":
                content += text
            case "call":
                name, arguments = text, ""
            case "arguments":
                arguments += text
            case "call_end":
                calls.append(_call(name, arguments))
    message = {"role": "assistant", "content": content, "reasoning_content": reasoning or None}
    return message | {"tool_calls": calls} if calls else message


class DeltaBuilder:
    """A delta builder turns parser events into OpenAI's deltas for one streamed choice."""

    def __init__(self) -> None:
        self._due: list[Json] = [{"role": "assistant", "content": ""}]
        self._call_index = -1
        self._last_kind = ""

    def build(self, events: Sequence[Event]) -> list[Json]:
        deltas, self._due = self._due, []
        for kind, text in joined(events) if len(events) > 1 else events:
            self._last_kind = kind
            if kind == "call":
                self._call_index += 1
                deltas.append({"tool_calls": [{"index": self._call_index, **_call(text, "")}]})
            elif text:
                deltas.append(self.continuation(text))
        return deltas

    def continuation(self, text: str) -> Json:
        """Returns the delta that adds this text to the last event's reasoning, content or arguments."""
        if self._last_kind == "arguments":
            return {"tool_calls": [{"index": self._call_index, "function": {"arguments": text}}]}
        return {"reasoning_content" if self._last_kind == "reasoning" else "content": text}


def _call(name: str, arguments: str) -> Json:
    return {
        "id": f"call_{secrets.token_hex(12)}",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }
