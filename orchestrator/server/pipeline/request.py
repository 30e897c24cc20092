"""This module turns a conversation and its options into the engine's requests."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from msgspec import Meta

from kimi_launch.orchestrator.chat.conversation import Conversation
from kimi_launch.orchestrator.chat.errors import InvalidRequest
from kimi_launch.orchestrator.server.affinity import session_of
from kimi_launch.orchestrator.server.fields import (
    GenerationFields,
    check_prompt,
    check_scored_tokens,
    max_scored_tokens,
)
from kimi_launch.orchestrator.server.generation import request_ids
from kimi_launch.orchestrator.server.served import ServedModel
from kimi_launch.workers.messages import Request

DEFAULT_MAX_TOKENS = 131072  # and top_p 0.95, as on Moonshot's API

# The other protocols refuse these fields of chat completions, unless their value asks for nothing.
CHAT_COMPLETIONS_ONLY: dict[str, tuple[Any, ...]] = {
    "chat_template_kwargs": ({},),
    "logprobs": (False,),
    "max_completion_tokens": (),
    "reasoning_effort": (),
    "response_format": ({"type": "text"},),
    "thinking_token_budget": (-1,),
    "top_logprobs": (0,),
}


class ChatOptions(GenerationFields, frozen=True, kw_only=True):
    """These are the options of a chat in any protocol. A protocol's subclass adds the names that it has for them."""

    top_p: Annotated[float, Meta(gt=0, le=1)] = 0.95

    def token_budget(self, prompt_tokens: int, model: ServedModel, *, default: int) -> int:
        """Cuts the limit to the room that is left, since agents ask for tens of thousands of tokens on every turn."""
        _, asked = self.token_limit()
        return min(default if asked is None else asked, model.max_seq_len - prompt_tokens)

    def num_top_logprobs(self) -> int | None:
        """Returns None if the reply has no logprobs."""
        return None

    def require_one_choice(self) -> None:
        if self.n > 1:
            raise InvalidRequest("n", "this protocol has room for one answer; use /v1/chat/completions")


@dataclass(frozen=True)
class Chat:
    """A chat is a request that has been checked and tokenised."""

    model: ServedModel
    options: ChatOptions
    conversation: Conversation
    requests: list[Request]  # one for each choice
    prompt_tokens: int  # as usage counts them


def prepare_chat(conversation: Conversation, options: ChatOptions, model: ServedModel) -> Chat:
    """Makes the cheap checks first, and reads the images last."""
    dialect, param = model.require_dialect(), conversation.param
    _, limit = options.token_limit()
    if limit is not None and (conversation.thinking_budget or 0) >= limit:  # It could never be reached.
        conversation = replace(conversation, thinking_budget=None)
    constraint = dialect.constraint(conversation)
    prompt = model.prompt(param).add(dialect.render(conversation))
    token_ids = prompt.token_ids
    check_prompt(token_ids, model, param)
    options.check_fan_out(1, len(token_ids), prompt.images)
    max_tokens = options.token_budget(len(token_ids), model, default=DEFAULT_MAX_TOKENS)
    if (alternatives := options.num_top_logprobs()) is not None:
        if limit is None:  # The default gives way, but not below what was asked for.
            max_tokens = min(max_tokens, max(max_scored_tokens(alternatives) // options.n, options.min_tokens))
        check_scored_tokens("logprobs", alternatives, options.n * max_tokens)
    first = Request(
        id=0,
        prompt=token_ids,
        block_hashes=model.block_hashes(prompt, options.cache_salt),
        max_tokens=max_tokens,
        min_tokens=min(options.min_tokens, max_tokens),
        priority=options.priority,
        sampling=options.sampling(model, logprobs=alternatives),
        stop_ids=options.stop_ids(model),
        cache_salt=options.cache_salt,
        session=session_of(options.prompt_cache_key),
        images=tuple(prompt.images),
        constraint=constraint,
    )
    requests = [
        replace(first, id=next(request_ids), sampling=replace(first.sampling, choice=choice))
        for choice in range(options.n)
    ]
    uncounted = model.count_tokens(dialect.uncounted(conversation), param)
    return Chat(model, options, conversation, requests, len(token_ids) - uncounted)


def count_prompt_tokens(conversation: Conversation, model: ServedModel) -> int:
    """Returns the prompt's size as usage would give it, even if the prompt is too long to be served."""
    dialect, param = model.require_dialect(), conversation.param
    whole = model.count_tokens(dialect.render(conversation), param)
    return whole - model.count_tokens(dialect.uncounted(conversation), param)
