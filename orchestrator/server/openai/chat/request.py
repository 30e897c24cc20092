"""This module checks a chat request and turns it into the engine's requests."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from msgspec import Meta

from kimi_launch.orchestrator.chat.conversation import Conversation
from kimi_launch.orchestrator.chat.errors import InvalidRequest
from kimi_launch.orchestrator.server.body import parse_object
from kimi_launch.orchestrator.server.generation import request_ids
from kimi_launch.orchestrator.server.openai.chat.conversation import read_conversation
from kimi_launch.orchestrator.server.openai.fields import (
    MAX_LOGPROBS,
    Count,
    GenerationFields,
    check_prompt,
    refuse_unsupported,
)
from kimi_launch.orchestrator.server.served import ServedModel
from kimi_launch.orchestrator.server.validation import typed_fields
from kimi_launch.workers.messages import Request

DEFAULT_MAX_TOKENS = 131072  # and top_p 0.95, as on Moonshot's API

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


class ChatFields(GenerationFields, frozen=True, kw_only=True):
    """These are a chat request's options. `protocol.ConversationFields` has those of its conversation."""

    top_p: Annotated[float, Meta(gt=0, le=1)] = 0.95
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] = 0

    def token_limit(self) -> tuple[str, int | None]:
        if self.max_completion_tokens is None:
            return super().token_limit()
        return "max_completion_tokens", self.max_completion_tokens


@dataclass(frozen=True)
class Chat:
    """A chat is a request that has been checked and tokenised."""

    fields: ChatFields
    conversation: Conversation
    requests: list[Request]  # one for each choice
    prompt_tokens: int  # as usage counts them


def parse_chat(body: bytes, model: ServedModel) -> Chat:
    """Makes the cheap checks first, and reads the images last."""
    values = parse_object(body)
    refuse_unsupported(values, _UNSUPPORTED)
    fields = typed_fields(values, ChatFields)
    fields.check(model)
    if fields.top_logprobs and not fields.logprobs:
        raise InvalidRequest("top_logprobs", "it needs `logprobs: true`")
    conversation, dialect = read_conversation(values), model.require_dialect()
    constraint = dialect.constraint(conversation)
    prompt = model.prompt("messages").add(dialect.render(conversation))
    token_ids = prompt.token_ids
    check_prompt(token_ids, model, "messages")
    fields.check_fan_out(1, len(token_ids), prompt.images)
    first = Request(
        id=0,
        prompt=token_ids,
        max_tokens=fields.token_budget(len(token_ids), model, default=DEFAULT_MAX_TOKENS),
        sampling=fields.sampling(model, logprobs=fields.top_logprobs if fields.logprobs else None),
        stop_ids=fields.stop_ids(model),
        cache_salt=fields.cache_salt,
        images=tuple(prompt.images),
        constraint=constraint,
    )
    requests = [
        replace(first, id=next(request_ids), sampling=replace(first.sampling, choice=choice))
        for choice in range(fields.n)
    ]
    uncounted = model.prompt("messages").add(dialect.uncounted(conversation))
    return Chat(fields, conversation, requests, len(token_ids) - len(uncounted.token_ids))
