"""This module reads and checks the options of a chat completion request."""

from typing import Annotated, Any

from msgspec import Meta

from kimi_launch.orchestrator.chat.errors import InvalidRequest
from kimi_launch.orchestrator.server.fields import MAX_LOGPROBS, Count, refuse_unsupported
from kimi_launch.orchestrator.server.pipeline.request import ChatOptions
from kimi_launch.orchestrator.server.served import ServedModel
from kimi_launch.orchestrator.server.validation import typed_fields

_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "audio": (),
    "chat_template": (),
    "continue_final_message": (False,),
    "echo": (False,),
    "function_call": (),
    "functions": ([],),
    "image_data": ([],),
    "modalities": (["text"],),
    "web_search_options": (),
}


class ChatFields(ChatOptions, frozen=True, kw_only=True):
    """These are a chat request's options. `protocol.ConversationFields` has those of its conversation."""

    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] = 0

    def token_limit(self) -> tuple[str, int | None]:
        if self.max_completion_tokens is None:
            return super().token_limit()
        return "max_completion_tokens", self.max_completion_tokens

    def num_top_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


def read_fields(values: dict[str, Any], model: ServedModel) -> ChatFields:
    refuse_unsupported(values, _UNSUPPORTED)
    fields = typed_fields(values, ChatFields)
    fields.check(model)
    if fields.top_logprobs and not fields.logprobs:
        raise InvalidRequest("top_logprobs", "it needs `logprobs: true`")
    return fields
