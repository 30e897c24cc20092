"""This module builds one answer of a completion from the engine's outputs."""

import codecs
from array import array
from itertools import chain

from kimi_launch.orchestrator.server.json_pieces import BATCH_BYTES, LongValue, id_array, long_string, spans
from kimi_launch.orchestrator.server.openai.completions.logprobs import (
    Echo,
    ScoredTokens,
    inherited_chars,
    logprob_columns,
    shifted,
)
from kimi_launch.orchestrator.server.openai.completions.request import CompletionFields
from kimi_launch.orchestrator.server.streaming import Json
from kimi_launch.orchestrator.tokenizer.detokenizer import Detokenizer
from kimi_launch.orchestrator.tokenizer.stop_strings import StopFilter
from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary
from kimi_launch.workers.messages import LogprobTable, Request, RequestOutput


def text_choice(index: int, text: str | LongValue, finish_reason: str | None = None) -> Json:
    return {"index": index, "text": text, "logprobs": None, "finish_reason": finish_reason}


class CompletionChoice:
    """A completion choice detokenises one sequence, and cuts it at a stop string.

    It works a token at a time, so the result cannot depend on how the engine groups them.
    """

    def __init__(self, request: Request, fields: CompletionFields, vocabulary: Vocabulary, echo: Echo | None) -> None:
        self.request = request
        self.echo = echo
        self.finish_reason: str | None = None
        self.completion_tokens = 0
        self.cached_tokens = 0
        self.has_news = False  # since the last `take`
        self._fields = fields
        self._vocabulary = vocabulary
        self._detokenizer = Detokenizer(vocabulary, skip_special=fields.skip_special_tokens)
        self._stops = StopFilter(fields.stop_strings)
        self._decoded_chars = 0
        self._prompt_due = True
        # These are gathered since the last `take`, with no object for a token.
        self._text = bytearray()
        self._token_ids = array("i")
        self._scores = LogprobTable(request.sampling.logprobs or 0)
        self._offsets = array("q")

    def add(self, output: RequestOutput) -> None:
        self.has_news = True
        if output.cached_tokens:
            self.cached_tokens = min(output.cached_tokens, len(self.request.prompt))
        if output.prompt_logprobs and self.echo and self.echo.scores is not None:
            self.echo.scores.extend(output.prompt_logprobs)
        before = self.completion_tokens
        for token in output.token_ids:
            text = "" if token in self.request.stop_ids else self._detokenizer.add(token)
            if output.logprobs is not None:
                self._offsets.append(self._decoded_chars + inherited_chars(token, text, self._vocabulary))
            self._decoded_chars += len(text)
            if self.completion_tokens >= self.request.min_tokens:
                text = self._stops.add(text)
            self._text += text.encode()
            self._token_ids.append(token)
            self.completion_tokens += 1
            if self._stops.matched:
                break
        if output.logprobs is not None:
            self._scores.extend(output.logprobs.cut(slice(self.completion_tokens - before)))
        if output.finish_reason or self._stops.matched:
            self._text += (self._stops.add(self._detokenizer.flush()) + self._stops.flush()).encode()
            self.finish_reason = "stop" if self._stops.matched else output.finish_reason

    def take(self, index: int) -> Json:
        """Returns an element of `choices` that holds what has come since the last call. Encode them in order."""
        echo = self.echo if self._prompt_due else None
        text = self._take_text(echo)
        taken = text_choice(index, text, self.finish_reason)
        if self._fields.logprobs is not None:
            taken["logprobs"] = self._take_logprobs(echo)
        if self._fields.return_token_ids:
            taken["token_ids"] = id_array(self._token_ids)
            taken["prompt_token_ids"] = id_array(self.request.prompt) if self._prompt_due else None
        self._token_ids = array("i")
        self.has_news = self._prompt_due = False
        return taken

    def take_continuation(self) -> str | None:
        """Takes the new text alone, unless it is long or the last. It suits a request that asks for nothing else."""
        if self.finish_reason or len(self._text) > BATCH_BYTES:
            return None
        text = self._text.decode()
        del self._text[:], self._token_ids[:]
        return text

    def _take_text(self, echo: Echo | None) -> str | LongValue:
        text, self._text = self._text, bytearray()
        if echo is None and len(text) <= BATCH_BYTES:
            return text.decode()
        parts = codecs.iterdecode((bytes(text[span]) for span in spans(len(text), BATCH_BYTES)), "utf-8")
        return long_string(chain(echo.text() if echo else (), parts))

    def _take_logprobs(self, echo: Echo | None) -> Json:
        parts = [ScoredTokens(self._token_ids, self._scores, self._vocabulary)]
        offsets = shifted(self._offsets, self.echo)
        self._scores, self._offsets = LogprobTable(self._scores.alternatives), array("q")
        if echo and echo.scores is not None:
            parts.insert(0, ScoredTokens(echo.prompt, echo.scores, self._vocabulary))
            offsets = chain(echo.offsets(), offsets)
        return logprob_columns(parts, offsets)
