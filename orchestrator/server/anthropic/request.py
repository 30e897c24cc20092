"""This module reads a Messages request, to answer it or to count its tokens."""

from typing import Annotated, Any

from msgspec import Meta

from kimi_launch.orchestrator.chat.errors import InvalidRequest
from kimi_launch.orchestrator.server.anthropic.conversation import read_conversation
from kimi_launch.orchestrator.server.anthropic.errors import ThreadUnsupported
from kimi_launch.orchestrator.server.body import parse_object
from kimi_launch.orchestrator.server.fields import MAX_STOP_STRINGS, StopString, check_model, refuse_unsupported
from kimi_launch.orchestrator.server.pipeline.request import (
    CHAT_COMPLETIONS_ONLY,
    Chat,
    ChatOptions,
    count_prompt_tokens,
    prepare_chat,
)
from kimi_launch.orchestrator.server.served import ServedModel
from kimi_launch.orchestrator.server.streaming import Json
from kimi_launch.orchestrator.server.validation import typed, typed_fields

_UNSUPPORTED: dict[str, tuple[Any, ...]] = CHAT_COMPLETIONS_ONLY | {
    "compaction": (),
    "mcp_servers": ([],),
    "reasoning": (),
}


class MessagesFields(ChatOptions, frozen=True, kw_only=True):
    """These are a Messages request's options. `protocol.ConversationFields` has those of its conversation."""

    stop_sequences: Annotated[tuple[StopString, ...], Meta(max_length=MAX_STOP_STRINGS)] = ()

    @property
    def stop_strings(self) -> list[str]:
        return [*filter(None, self.stop_sequences), *super().stop_strings]


def read_request(body: bytes, model: ServedModel) -> Chat:
    values = _parse(body)
    fields = typed_fields(values, MessagesFields)
    if fields.max_tokens is None:
        raise InvalidRequest("max_tokens", "this field is required")
    fields.require_one_choice()
    fields.check(model)
    return prepare_chat(read_conversation(values), fields, model)


def count_tokens(body: bytes, model: ServedModel) -> Json:
    values = _parse(body)
    check_model(typed(values.get("model"), str | None, "model"), model)
    return {"input_tokens": count_prompt_tokens(read_conversation(values), model)}


def _parse(body: bytes) -> Json:
    values = parse_object(body)
    if "thread" in values:
        raise ThreadUnsupported
    refuse_unsupported(values, _UNSUPPORTED)
    return values
