"""This module writes a chat's reply, whole or in chunks."""

from collections.abc import Sequence

from kimi_launch.orchestrator.server.openai.chat.choice import ChatChoice
from kimi_launch.orchestrator.server.openai.chat.message import DeltaBuilder, whole_message
from kimi_launch.orchestrator.server.openai.chat.request import parse_chat
from kimi_launch.orchestrator.server.served import ServedModel
from kimi_launch.orchestrator.server.streaming import Json, heading, usage


class ChatReply:
    """A chat reply parses one request, owns its choices, and writes their JSON."""

    def __init__(self, body: bytes, model: ServedModel) -> None:
        self._chat = chat = parse_chat(body, model)
        dialect = model.require_dialect()
        self.choices = [
            ChatChoice(request, chat, dialect.parser(chat.conversation), model.vocabulary) for request in chat.requests
        ]
        self.streamed = chat.fields.stream
        self._deltas = [DeltaBuilder() for _ in self.choices]
        self._heading = heading("chatcmpl", "chat.completion.chunk" if self.streamed else "chat.completion", model.name)
        self._prompt_ids_due = {"prompt_token_ids": chat.requests[0].prompt} if chat.fields.return_token_ids else {}

    def whole(self) -> Json:
        choices = []
        for index, choice in enumerate(self.choices):
            events, by_token = choice.take()
            message = whole_message(events)
            choices.append({"index": index, "message": message, **by_token, "finish_reason": choice.finish_reason})
        return {**self._heading, "choices": choices, "usage": self._usage(self.choices), **self._prompt_ids_due}

    def chunks(self, index: int) -> list[Json]:
        choice = self.choices[index]
        events, by_token = choice.take()
        deltas = self._deltas[index].build(events)
        if choice.finish_reason or (not deltas and any(by_token.values())):
            deltas.append({})
        if not deltas:
            return []
        chunks = []
        for delta in deltas:
            part: Json = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
            chunks.append({**self._heading, "choices": [part]})
        part |= by_token  # Only the last chunk carries the logprobs and token ids.
        if choice.finish_reason:
            part |= {"finish_reason": choice.finish_reason, "usage": self._usage([choice])}
        if self._prompt_ids_due:
            chunks[0], self._prompt_ids_due = chunks[0] | self._prompt_ids_due, {}
        return chunks

    def closing_chunks(self) -> list[Json]:
        if not self._chat.fields.stream_options.include_usage:
            return []
        return [{**self._heading, "choices": [], "usage": self._usage(self.choices)}]

    def _usage(self, choices: Sequence[ChatChoice]) -> Json:
        prompt_tokens = self._chat.prompt_tokens
        cached_tokens = min(choices[0].cached_tokens, prompt_tokens)
        counts = usage(prompt_tokens, cached_tokens, sum(choice.completion_tokens for choice in choices))
        reasoning_tokens = sum(choice.parser.reasoning_tokens for choice in choices)
        return counts | {"completion_tokens_details": {"reasoning_tokens": reasoning_tokens}}
