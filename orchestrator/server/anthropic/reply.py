"""This module writes a Messages reply, whole or as events."""

import base64
import hashlib
import secrets
from collections.abc import Iterator

from kimi_launch.orchestrator.server.anthropic.errors import error_body
from kimi_launch.orchestrator.server.anthropic.request import read_request
from kimi_launch.orchestrator.server.json_pieces import SLOT, template
from kimi_launch.orchestrator.server.pipeline.blocks import Block, BlockBuilder, Change
from kimi_launch.orchestrator.server.pipeline.choice import ChatChoice
from kimi_launch.orchestrator.server.served import ServedModel
from kimi_launch.orchestrator.server.streaming import Json, encode_json, named_event


class MessagesReply:
    """A Messages reply parses one request, owns its choice, and writes its JSON."""

    def __init__(self, body: bytes, model: ServedModel) -> None:
        self._chat = chat = read_request(body, model)
        self._choice = ChatChoice(chat, chat.requests[0])
        self._builder = BlockBuilder(self._choice)
        self._heading = {"id": _new_id("msg"), "type": "message", "role": "assistant", "model": model.name}
        self._started = False
        self._template: bytes | None = None  # of the event that would continue the open block
        self.choices = [self._choice]
        self.streamed = chat.options.stream

    def whole(self) -> Json:
        self._builder.take()
        content = [_whole_block(block) for block in self._builder.blocks]
        return {**self._heading, "content": content, **self._stop(), "usage": self._usage()}

    def opening(self) -> bytes:
        """Sends nothing, since `message_start` has the cache reads, which are known with the first output."""
        return b""

    def advance(self, index: int) -> bytes:
        if (text := self._builder.take_continuation()) is None:
            self._template = None
            events = (event for change in self._builder.take() for event in _block_events(change))
            return self._start() + b"".join(map(named_event, events))
        if not text:
            return b""
        if self._template is None:
            (event,) = _block_events(self._builder.delta(SLOT))
            self._template = template(named_event(event))
        return self._template % encode_json(text)

    def keep_alive(self) -> bytes:
        return self._start() + named_event({"type": "ping"})

    def closing(self) -> bytes:
        ending = named_event({"type": "message_delta", "delta": self._stop(), "usage": self._usage()})
        return ending + named_event({"type": "message_stop"})

    def failure(self, error: Exception, request_id: str) -> bytes:
        return named_event(error_body(error, request_id))

    def _start(self) -> bytes:
        if self._started:
            return b""
        self._started = True
        usage = self._input_usage() | {"output_tokens": 0}
        message: Json = {**self._heading, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return named_event({"type": "message_start", "message": message})

    def _stop(self) -> Json:
        if self._choice.finish_reason == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if any(block.kind == "call" for block in self._builder.blocks):
            return {"stop_reason": "tool_use", "stop_sequence": None}
        sequence = self._choice.stop_string
        return {"stop_reason": "stop_sequence" if sequence else "end_turn", "stop_sequence": sequence}

    def _input_usage(self) -> Json:
        cached = self._choice.cached_tokens
        fresh = self._chat.prompt_tokens - cached
        return {"input_tokens": fresh, "cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}

    def _usage(self) -> Json:
        details = {"thinking_tokens": self._choice.reasoning_tokens}
        return self._input_usage() | {"output_tokens": self._choice.completion_tokens, "output_tokens_details": details}


def _empty_block(block: Block) -> Json:
    match block.kind:
        case "reasoning":
            return {"type": "thinking", "thinking": "", "signature": ""}
        case "content":
            return {"type": "text", "text": ""}
        case "call":
            return {"type": "tool_use", "id": _new_id("toolu"), "name": block.tool, "input": {}}


def _whole_block(block: Block) -> Json:
    match block.kind:
        case "reasoning":
            return _empty_block(block) | {"thinking": block.text, "signature": _signature(block)}
        case "content":
            return _empty_block(block) | {"text": block.text}
        case "call":
            return _empty_block(block) | {"input": block.arguments_object()}


def _block_events(change: Change) -> Iterator[Json]:
    block, index = change.block, change.position
    match change.step:
        case "start":
            yield {"type": "content_block_start", "index": index, "content_block": _empty_block(block)}
        case "delta":
            yield {"type": "content_block_delta", "index": index, "delta": _delta(block, change.text)}
        case "stop":
            if block.kind == "reasoning":
                signature = {"type": "signature_delta", "signature": _signature(block)}
                yield {"type": "content_block_delta", "index": index, "delta": signature}
            yield {"type": "content_block_stop", "index": index}


def _delta(block: Block, text: str) -> Json:
    match block.kind:
        case "reasoning":
            return {"type": "thinking_delta", "thinking": text}
        case "content":
            return {"type": "text_delta", "text": text}
        case "call":
            return {"type": "input_json_delta", "partial_json": encode_json(block.arguments_object()).decode()}


def _signature(block: Block) -> str:
    """Some clients drop thinking that has no signature. Nothing checks this one."""
    return base64.b64encode(hashlib.sha256(block.text.encode()).digest()).decode()


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
