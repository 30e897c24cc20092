"""This module reads and checks the options of a Responses request."""

from typing import Any

from kimi_launch.orchestrator.chat.errors import InvalidRequest
from kimi_launch.orchestrator.server.fields import Count, refuse_unsupported
from kimi_launch.orchestrator.server.pipeline.request import CHAT_COMPLETIONS_ONLY, ChatOptions
from kimi_launch.orchestrator.server.served import ServedModel
from kimi_launch.orchestrator.server.validation import typed_fields

_UNSUPPORTED: dict[str, tuple[Any, ...]] = CHAT_COMPLETIONS_ONLY | {
    "background": (False,),
    "prompt": (),
    "thinking": (),
}


class ResponsesFields(ChatOptions, frozen=True, kw_only=True):
    """These are a Responses request's options. `protocol.ConversationFields` has those of its conversation."""

    max_output_tokens: Count | None = None
    include: tuple[str, ...] = ()
    metadata: dict[str, str] | None = None

    def token_limit(self) -> tuple[str, int | None]:
        if self.max_output_tokens is None:
            return super().token_limit()
        return "max_output_tokens", self.max_output_tokens


def read_fields(values: dict[str, Any], model: ServedModel) -> ResponsesFields:
    for name in ("previous_response_id", "conversation"):
        if name in values:
            raise InvalidRequest(name, "this server stores no responses; send the whole conversation in `input`")
    refuse_unsupported(values, _UNSUPPORTED)
    fields = typed_fields(values, ResponsesFields)
    if "message.output_text.logprobs" in fields.include:
        raise InvalidRequest("include", "this route gives no logprobs; use /v1/chat/completions")
    fields.require_one_choice()
    fields.check(model)
    return fields
