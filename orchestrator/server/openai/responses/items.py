"""This module writes a block as one of the Responses API's output items, and as the events that stream it."""

import secrets
from abc import ABC, abstractmethod

import msgspec

from kimi_launch.orchestrator.server.openai.responses.tools import CUSTOM_INPUT, Callee, Toolbox
from kimi_launch.orchestrator.server.pipeline.blocks import Block
from kimi_launch.orchestrator.server.streaming import Json


class OutputItem(ABC):
    """An output item gives its JSON at the start and at the end, and the events between. Their `type` has no prefix."""

    id_prefix: str

    def __init__(self, block: Block) -> None:
        self.id = f"{self.id_prefix}_{secrets.token_hex(12)}"
        self._block = block

    def json(self, *, done: bool) -> Json:
        status = "incomplete" if self._block.cut_off else "completed"
        return {"id": self.id, "status": status if done else "in_progress", **self._fields(done)}

    def start_events(self) -> list[Json]:
        return []

    def delta_events(self, text: str) -> list[Json]:
        return []

    def stop_events(self) -> list[Json]:
        return []

    @abstractmethod
    def _fields(self, done: bool) -> Json: ...


class _TextItem(OutputItem):
    """This item has one part, whose text is streamed."""

    part_type: str
    in_part: Json
    in_events: Json

    def start_events(self) -> list[Json]:
        return [{"type": "content_part.added", "content_index": 0, "part": self._part("")}]

    def delta_events(self, text: str) -> list[Json]:
        return [{"type": f"{self.part_type}.delta", "content_index": 0, "delta": text, **self.in_events}]

    def stop_events(self) -> list[Json]:
        text = self._block.text
        return [
            {"type": f"{self.part_type}.done", "content_index": 0, "text": text, **self.in_events},
            {"type": "content_part.done", "content_index": 0, "part": self._part(text)},
        ]

    def _content(self, done: bool) -> list[Json]:
        return [self._part(self._block.text)] if done else []

    def _part(self, text: str) -> Json:
        return {"type": self.part_type, "text": text, **self.in_part}


class _Reasoning(_TextItem):
    id_prefix, part_type, in_part, in_events = "rs", "reasoning_text", {}, {}

    def _fields(self, done: bool) -> Json:
        return {"type": "reasoning", "summary": [], "content": self._content(done)}


class _Message(_TextItem):
    id_prefix, part_type, in_part, in_events = "msg", "output_text", {"annotations": []}, {"logprobs": []}

    def _fields(self, done: bool) -> Json:
        return {"type": "message", "role": "assistant", "content": self._content(done)}


class _CallItem(OutputItem):
    """This item calls a tool that the client runs."""

    def __init__(self, block: Block, callee: Callee) -> None:
        super().__init__(block)
        self._call = {"type": callee.item_type, "call_id": f"call_{secrets.token_hex(12)}"}
        self._names = {"name": callee.name} | ({"namespace": callee.namespace} if callee.namespace else {})


class _FunctionCall(_CallItem):
    id_prefix = "fc"

    def delta_events(self, text: str) -> list[Json]:
        return [{"type": "function_call_arguments.delta", "delta": text}]

    def stop_events(self) -> list[Json]:
        return [{"type": "function_call_arguments.done", "name": self._names["name"], "arguments": self._block.text}]

    def _fields(self, done: bool) -> Json:
        return {**self._call, **self._names, "arguments": self._block.text if done else ""}


class _CustomToolCall(_CallItem):
    id_prefix = "ctc"

    def delta_events(self, text: str) -> list[Json]:
        return [{"type": "custom_tool_call_input.delta", "delta": self._input()}]

    def stop_events(self) -> list[Json]:
        return [{"type": "custom_tool_call_input.done", "input": self._input()}]

    def _fields(self, done: bool) -> Json:
        return {**self._call, **self._names, "input": self._input() if done else ""}

    def _input(self) -> str:
        """If the model gave other arguments than the one declared, the client gets them all, and can tell it so."""
        text = msgspec.json.decode(self._block.arguments_object()).get(CUSTOM_INPUT)
        return text if isinstance(text, str) else self._block.text


class _ToolSearchCall(_CallItem):
    id_prefix = "tsc"

    def _fields(self, done: bool) -> Json:
        return {**self._call, "execution": "client", "arguments": self._block.arguments_object() if done else {}}


def output_item(block: Block, toolbox: Toolbox) -> OutputItem:
    if block.kind != "call":
        return _Reasoning(block) if block.kind == "reasoning" else _Message(block)
    callee = toolbox.callee(block.tool)
    match callee.item_type:
        case "function_call":
            return _FunctionCall(block, callee)
        case "custom_tool_call":
            return _CustomToolCall(block, callee)
        case "tool_search_call":
            return _ToolSearchCall(block, callee)
