"""This module writes a Responses reply, whole or as events."""

import itertools
import secrets
import time
from collections.abc import Iterable, Iterator

from msgspec import Raw
from starlette.responses import Response

from kimi_launch.orchestrator.chat.errors import ContextOverflow
from kimi_launch.orchestrator.monitoring.request_record import RequestRecord
from kimi_launch.orchestrator.server.body import parse_object
from kimi_launch.orchestrator.server.errors import as_api_error
from kimi_launch.orchestrator.server.json_pieces import SLOT, template
from kimi_launch.orchestrator.server.openai.responses.conversation import read_conversation
from kimi_launch.orchestrator.server.openai.responses.items import OutputItem, output_item
from kimi_launch.orchestrator.server.openai.responses.request import ResponsesFields, read_fields
from kimi_launch.orchestrator.server.openai.responses.tools import Toolbox
from kimi_launch.orchestrator.server.pipeline.blocks import BlockBuilder, Change
from kimi_launch.orchestrator.server.pipeline.choice import ChatChoice
from kimi_launch.orchestrator.server.pipeline.request import Chat, prepare_chat
from kimi_launch.orchestrator.server.records import note_failure
from kimi_launch.orchestrator.server.served import ServedModel
from kimi_launch.orchestrator.server.streaming import STREAM_HEADERS, Json, encode_json, named_event


def prepare_response(body: bytes, model: ServedModel, record: RequestRecord) -> "ResponsesReply | Response":
    """Codex learns of a full context only from a stream's `response.failed`, so a stream gets that and not a 400."""
    values, toolbox = parse_object(body), Toolbox()
    fields = read_fields(values, model)
    conversation = read_conversation(values, toolbox)
    writer = ResponseWriter(values, fields, model.name)
    try:
        return ResponsesReply(prepare_chat(conversation, fields, model), toolbox, writer)
    except ContextOverflow as overflow:
        if not fields.stream:
            raise
        record.stream = True
        note_failure(record, overflow)
        return Response(writer.opening() + writer.failure(overflow, record.request_id), headers=STREAM_HEADERS)


def _numbered(event: Json, number: int | str) -> bytes:
    return named_event(event | {"type": f"response.{event['type']}", "sequence_number": number})


class ResponseWriter:
    """A response writer writes the response object of one request, and numbers the events of its stream."""

    def __init__(self, values: Json, fields: ResponsesFields, model: str) -> None:
        self._numbers = itertools.count()
        self._heading = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "instructions": Raw(encode_json(values.get("instructions"))),
            "tools": Raw(encode_json(values.get("tools", []))),
            "tool_choice": Raw(encode_json(values.get("tool_choice", "auto"))),
            "parallel_tool_calls": values.get("parallel_tool_calls", True),
            "max_output_tokens": fields.token_limit()[1],
            "temperature": fields.temperature,
            "top_p": fields.top_p,
            "metadata": Raw(encode_json(fields.metadata or {})),
            "store": False,
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
        }

    def response(self, status: str, **fields: object) -> Json:
        return {**self._heading, "status": status, **fields}

    def events(self, events: Iterable[Json]) -> bytes:
        return b"".join([_numbered(event, next(self._numbers)) for event in events])

    def event_from(self, text_template: bytes, text: str) -> bytes:
        """Fills a template whose slots are the text and the event's number."""
        return text_template % (encode_json(text), b"%d" % next(self._numbers))

    def opening(self) -> bytes:
        return self.events([{"type": "created", "response": self.response("in_progress")}]) + self.in_progress()

    def in_progress(self) -> bytes:
        return self.events([{"type": "in_progress", "response": self.response("in_progress")}])

    def failure(self, error: Exception, request_id: str) -> bytes:
        """Codex retries every code but those of a full context and a bad prompt."""
        code = "context_length_exceeded" if isinstance(error, ContextOverflow) else "server_error"
        fields = {"code": code, "message": str(as_api_error(error)), "request_id": request_id}
        return self.events([{"type": "failed", "response": self.response("failed", error=fields)}])


class ResponsesReply:
    """A Responses reply owns one request's choice, and turns its blocks into output items."""

    def __init__(self, chat: Chat, toolbox: Toolbox, writer: ResponseWriter) -> None:
        self._prompt_tokens = chat.prompt_tokens
        self._toolbox = toolbox
        self._writer = writer
        self._choice = ChatChoice(chat, chat.requests[0])
        self._builder = BlockBuilder(self._choice)
        self._items: list[OutputItem] = []
        self._template: bytes | None = None  # of the event that would continue the open item
        self.choices = [self._choice]
        self.streamed = chat.options.stream

    def whole(self) -> Json:
        self._builder.take()
        self._items = [output_item(block, self._toolbox) for block in self._builder.blocks]
        return self._finished()

    def opening(self) -> bytes:
        return self._writer.opening()

    def advance(self, index: int) -> bytes:
        if (text := self._builder.take_continuation()) is None:
            self._template = None
            return self._writer.events(event for change in self._builder.take() for event in self._item_events(change))
        if not text:
            return b""
        if self._template is None:
            (event,) = self._item_events(self._builder.delta(SLOT))
            self._template = template(_numbered(event, SLOT))
        return self._writer.event_from(self._template, text)

    def keep_alive(self) -> bytes:
        """Sends an event, since Codex's idle timer does not see comments."""
        return self._writer.in_progress()

    def closing(self) -> bytes:
        response = self._finished()
        return self._writer.events([{"type": response["status"], "response": response}])

    def failure(self, error: Exception, request_id: str) -> bytes:
        return self._writer.failure(error, request_id)

    def _item_events(self, change: Change) -> Iterator[Json]:
        if change.step == "start":
            self._items.append(output_item(change.block, self._toolbox))
        item, place = self._items[-1], {"output_index": change.position}
        inside = place | {"item_id": item.id}
        match change.step:
            case "start":
                yield {"type": "output_item.added", **place, "item": item.json(done=False)}
                yield from (event | inside for event in item.start_events())
            case "delta":
                yield from (event | inside for event in item.delta_events(change.text))
            case "stop":
                yield from (event | inside for event in item.stop_events())
                yield {"type": "output_item.done", **place, "item": item.json(done=True)}

    def _finished(self) -> Json:
        choice, output = self._choice, [item.json(done=True) for item in self._items]
        usage = {
            "input_tokens": self._prompt_tokens,
            "input_tokens_details": {"cached_tokens": choice.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": choice.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
            "total_tokens": self._prompt_tokens + choice.completion_tokens,
        }
        if choice.finish_reason != "length":
            return self._writer.response("completed", output=output, usage=usage)
        details = {"reason": "max_output_tokens"}
        return self._writer.response("incomplete", output=output, usage=usage, incomplete_details=details)
