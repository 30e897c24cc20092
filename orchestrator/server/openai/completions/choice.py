"""This module builds one answer of a completion from the engine's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from starlette.concurrency import run_in_threadpool

from kimi_launch.orchestrator.server.openai.completions.request import CompletionFields
from kimi_launch.orchestrator.tokenizer.detokenizer import Detokenizer
from kimi_launch.orchestrator.tokenizer.stop_strings import StopFilter
from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary
from kimi_launch.workers.messages import Logprobs, Request, RequestOutput


@dataclass(slots=True)
class LogprobColumns:
    """These are a completion's logprobs in OpenAI's shape, with an entry in each column for each token."""

    tokens: list[str] = field(default_factory=list)
    token_logprobs: list[float | None] = field(default_factory=list)
    top_logprobs: list[dict[str, float] | None] = field(default_factory=list)
    text_offset: list[int] = field(default_factory=list)


class CompletionChoice:
    """A completion choice detokenises one sequence, and cuts it at a stop string.

    It works a token at a time, so the result cannot depend on how the engine groups them.
    """

    def __init__(self, request: Request, fields: CompletionFields, vocabulary: Vocabulary) -> None:
        self.request = request
        self.finish_reason: str | None = None
        self.completion_tokens = 0
        self.cached_tokens = 0
        self._fields = fields
        self._vocabulary = vocabulary
        self._detokenizer = Detokenizer(vocabulary, skip_special=fields.skip_special_tokens)
        self._stops = StopFilter(fields.stop_strings)
        self._decoded_chars = 0
        self._echo_due = fields.echo
        self._prompt_ids_due = True
        # Gathered since the last `take`:
        self._text: list[str] = []
        self._token_ids: list[int] = []
        self._logprobs = LogprobColumns()

    async def add(self, output: RequestOutput) -> None:
        if output.cached_tokens:
            self.cached_tokens = min(output.cached_tokens, len(self.request.prompt))
        if self._echo_due:
            self._echo_due = False
            await run_in_threadpool(self._echo, output.prompt_logprobs or [])
        for position, token in enumerate(output.token_ids):
            text = "" if token in self.request.stop_ids else self._detokenizer.add(token)
            if output.logprobs:
                self._record(token, text, output.logprobs[position])
            self._decoded_chars += len(text)
            self._text.append(self._stops.add(text) if self.completion_tokens >= self.request.min_tokens else text)
            self._token_ids.append(token)
            self.completion_tokens += 1
            if self._stops.matched:
                break
        if output.finish_reason or self._stops.matched:
            self._text += self._stops.add(self._detokenizer.flush()), self._stops.flush()
            self.finish_reason = "stop" if self._stops.matched else output.finish_reason

    def take(self, index: int) -> dict[str, Any]:
        """Returns an element of `choices` that holds what has come since the last call."""
        taken: dict[str, Any] = {
            "index": index,
            "text": "".join(self._text),
            "logprobs": None,
            "finish_reason": self.finish_reason,
        }
        if self._fields.logprobs is not None:
            taken["logprobs"], self._logprobs = self._logprobs, LogprobColumns()
        if self._fields.return_token_ids:
            taken["token_ids"] = self._token_ids
            taken["prompt_token_ids"] = self.request.prompt if self._prompt_ids_due else None
        self._text, self._token_ids = [], []
        self._prompt_ids_due = False
        return taken

    def _echo(self, scores: Sequence[Logprobs]) -> None:
        for position, token in enumerate(self.request.prompt):
            text = self._detokenizer.add(token)
            if self.request.score_prompt:
                self._record(token, text, scores[position - 1] if position else None)
            self._decoded_chars += len(text)
            self._text.append(text)
        unfinished = self._detokenizer.flush()  # the answer reads the same with and without echo
        self._decoded_chars += len(unfinished)
        self._text.append(unfinished)

    def _record(self, token: int, text: str, scores: Logprobs | None) -> None:
        label, columns = self._vocabulary.label, self._logprobs
        # `text` may open with the U+FFFD of earlier bytes, which this token showed to be invalid.
        inherited = len(text) - len(self._vocabulary.bytes_of(token).decode(errors="replace"))
        columns.text_offset.append(self._decoded_chars + max(inherited, 0))
        columns.tokens.append(label(token))
        columns.token_logprobs.append(scores.chosen if scores else None)
        columns.top_logprobs.append(
            {label(each): value for each, value in (*scores.top, (token, scores.chosen))} if scores else None
        )
