"""This module writes a completion's reply, whole or in chunks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from kimi_launch.orchestrator.server.json_pieces import SLOT, json_array
from kimi_launch.orchestrator.server.openai.chunks import ChunkStream, chunk_template, heading, usage
from kimi_launch.orchestrator.server.openai.completions.choice import CompletionChoice, text_choice
from kimi_launch.orchestrator.server.openai.completions.logprobs import Echo
from kimi_launch.orchestrator.server.openai.completions.request import engine_requests, parse_completion
from kimi_launch.orchestrator.server.served import ServedModel
from kimi_launch.orchestrator.server.streaming import Json, encode_json


class CompletionReply(ChunkStream):
    """A completion reply parses one request, owns its choices, and writes their JSON."""

    def __init__(self, body: bytes, model: ServedModel) -> None:
        fields = parse_completion(body, model)
        requests = engine_requests(fields, model)
        self.choices: list[CompletionChoice] = []
        echo, skip_special = None, fields.skip_special_tokens
        for request in requests:
            if fields.echo and request.sampling.choice == 0:
                echo = Echo(request.prompt, request.sampling.logprobs, model.vocabulary, skip_special=skip_special)
            self.choices.append(CompletionChoice(request, fields, model.vocabulary, echo))
        self._held: defaultdict[Echo, set[int]] = defaultdict(set)  # the choices that wait for each prompt's scores
        self.streamed = fields.stream
        self._stream_options = fields.stream_options
        self._first_choices = self.choices[:: fields.n]  # a prompt counts once, however many answers it has
        self._heading = heading("cmpl", "text_completion", model.name)
        has_details = fields.echo or fields.logprobs is not None or fields.return_token_ids
        self._only_text = not (has_details or fields.stream_options.continuous_usage_stats)
        self._templates: dict[int, bytes] = {}  # of each choice's chunk

    def whole(self) -> Json:
        choices = json_array(len(self.choices), lambda span: [self.choices[span.start].take(span.start)], at_once=1)
        return {**self._heading, "choices": choices, "usage": self._usage()}

    def advance(self, index: int) -> bytes | Iterator[bytes]:
        if not self._only_text or (text := self.choices[index].take_continuation()) is None:
            return self.pieces(index)
        if index not in self._templates:
            chunk = {**self._heading, "choices": [text_choice(index, SLOT)], "usage": None}
            self._templates[index] = chunk_template(chunk)
        return self._templates[index] % encode_json(text)

    def chunks(self, index: int) -> Iterable[Json]:
        if (echo := self.choices[index].echo) is None:
            return (self._chunk(index),)
        self._held[echo].add(index)
        due = [] if echo.awaits_scores else sorted(self._held.pop(echo))
        return (self._chunk(each) for each in due if self.choices[each].has_news)

    def _chunk(self, index: int) -> Json:
        choice, counts = self.choices[index], None
        if self._stream_options.continuous_usage_stats:
            counts = usage(len(choice.request.prompt), choice.cached_tokens, choice.completion_tokens)
        return {**self._heading, "choices": [choice.take(index)], "usage": counts}

    def closing_chunks(self) -> list[Json]:
        return [{**self._heading, "choices": [], "usage": self._usage()}] if self._stream_options.include_usage else []

    def _usage(self) -> Json:
        prompt_tokens = sum(len(choice.request.prompt) for choice in self._first_choices)
        cached_tokens = sum(choice.cached_tokens for choice in self._first_choices)
        return usage(prompt_tokens, cached_tokens, sum(choice.completion_tokens for choice in self.choices))
