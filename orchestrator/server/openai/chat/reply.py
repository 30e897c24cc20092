"""This module writes a chat's reply, whole or in chunks."""

from collections.abc import Iterator, Sequence

from kimi_launch.orchestrator.server.body import parse_object
from kimi_launch.orchestrator.server.json_pieces import SLOT, id_array, json_array
from kimi_launch.orchestrator.server.openai.chat.conversation import read_conversation
from kimi_launch.orchestrator.server.openai.chat.message import DeltaBuilder, whole_message
from kimi_launch.orchestrator.server.openai.chat.request import read_fields
from kimi_launch.orchestrator.server.openai.chat.token_details import TokenDetails
from kimi_launch.orchestrator.server.openai.chunks import ChunkStream, chunk_template, heading, usage
from kimi_launch.orchestrator.server.pipeline.choice import ChatChoice
from kimi_launch.orchestrator.server.pipeline.request import prepare_chat
from kimi_launch.orchestrator.server.served import ServedModel
from kimi_launch.orchestrator.server.streaming import Json, encode_json


class ChatReply(ChunkStream):
    """A chat reply parses one request, owns its choices, and writes their JSON."""

    __slots__ = (
        "_chat",
        "_deltas",
        "_details",
        "_has_details",
        "_heading",
        "_prompt_ids_due",
        "_stream_options",
        "_templates",
        "choices",
        "streamed",
    )

    def __init__(self, body: bytes, model: ServedModel) -> None:
        values = parse_object(body)
        fields = read_fields(values, model)
        self._chat = chat = prepare_chat(read_conversation(values), fields, model)
        self._details = [TokenDetails(fields, each.sampling.logprobs or 0, model.vocabulary) for each in chat.requests]
        self._deltas = [DeltaBuilder() for _ in chat.requests]
        self._has_details = fields.logprobs or fields.return_token_ids
        self._templates: dict[int, bytes] = {}  # of the chunk that would continue each choice's text
        self.choices = [
            ChatChoice(chat, request, details.add if self._has_details else None)
            for request, details in zip(chat.requests, self._details, strict=True)
        ]
        self.streamed = fields.stream
        self._stream_options = fields.stream_options
        self._heading = heading("chatcmpl", "chat.completion.chunk" if self.streamed else "chat.completion", model.name)
        self._prompt_ids_due = (
            {"prompt_token_ids": id_array(chat.requests[0].prompt)} if fields.return_token_ids else {}
        )

    def whole(self) -> Json:
        choices = json_array(len(self.choices), lambda span: [self._whole_choice(span.start)], at_once=1)
        return {**self._heading, "choices": choices, "usage": self._usage(self.choices), **self._prompt_ids_due}

    def advance(self, index: int) -> bytes | Iterator[bytes]:
        choice = self.choices[index]
        if self._has_details or (text := choice.take_continuation()) is None:
            self._templates.pop(index, None)
            return self.pieces(index)
        if not text:
            return b""
        if index not in self._templates:
            self._templates[index] = chunk_template(self._chunk(index, self._deltas[index].continuation(SLOT), SLOT))
        if self._stream_options.continuous_usage_stats:
            return self._templates[index] % (encode_json(text), encode_json(self._usage([choice])))
        return self._templates[index] % encode_json(text)

    def chunks(self, index: int) -> list[Json]:
        choice = self.choices[index]
        deltas, by_token = self._deltas[index].build(choice.take()), self._details[index].take()
        if choice.finish_reason or (not deltas and any(by_token.values())):
            deltas.append({})
        if not deltas:
            return []
        counts = self._usage([choice]) if self._stream_options.continuous_usage_stats else None
        chunks = [self._chunk(index, delta, counts) for delta in deltas]
        part: Json = chunks[-1]["choices"][0]
        part |= by_token  # Only the last chunk carries the logprobs and token ids.
        if choice.finish_reason:
            part |= {"finish_reason": choice.finish_reason, "usage": self._usage([choice])}
        if self._prompt_ids_due:
            chunks[0], self._prompt_ids_due = chunks[0] | self._prompt_ids_due, {}
        return chunks

    def closing_chunks(self) -> list[Json]:
        if not self._stream_options.include_usage:
            return []
        return [{**self._heading, "choices": [], "usage": self._usage(self.choices)}]

    def _chunk(self, index: int, delta: Json, counts: object) -> Json:
        part = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
        chunk = {**self._heading, "choices": [part]}
        return chunk | {"usage": counts} if self._stream_options.continuous_usage_stats else chunk

    def _whole_choice(self, index: int) -> Json:
        choice = self.choices[index]
        message, by_token = whole_message(choice.take()), self._details[index].take()
        return {"index": index, "message": message, **by_token, "finish_reason": choice.finish_reason}

    def _usage(self, choices: Sequence[ChatChoice]) -> Json:
        completion_tokens = reasoning_tokens = 0
        for choice in choices:
            completion_tokens += choice.completion_tokens
            reasoning_tokens += choice.reasoning_tokens
        counts = usage(self._chat.prompt_tokens, choices[0].cached_tokens, completion_tokens)
        return counts | {"completion_tokens_details": {"reasoning_tokens": reasoning_tokens}}
