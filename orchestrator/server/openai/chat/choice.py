"""This module builds one answer of a chat from the engine's outputs."""

from collections import Counter
from collections.abc import Iterable

import msgspec

from kimi_launch.orchestrator.chat.events import Event, OutputParser
from kimi_launch.orchestrator.server.openai.chat.request import Chat
from kimi_launch.orchestrator.server.streaming import Json
from kimi_launch.orchestrator.tokenizer.stop_strings import StopFilter
from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary
from kimi_launch.workers.messages import Logprobs, Request, RequestOutput

_TOOL_CALL_EVENTS = ("call", "arguments", "call_end")


class ChatChoice:
    """A chat choice parses one sequence's tokens into reasoning, content and tool calls.

    It works a token at a time, so the result cannot depend on how the engine groups them.
    """

    def __init__(self, request: Request, chat: Chat, parser: OutputParser, vocabulary: Vocabulary) -> None:
        self.request = request
        self.parser = parser
        self.finish_reason: str | None = None
        self.completion_tokens = 0
        self.cached_tokens = 0
        self._fields = chat.fields
        self._vocabulary = vocabulary
        self._stops = StopFilter(chat.fields.stop_strings)
        self._returns_calls = chat.conversation.tool_choice != "none"
        self._counts: Counter[str] = Counter()  # of events, by kind
        # Gathered since the last `take`:
        self._events: list[Event] = []
        self._token_ids: list[int] = []
        self._logprobs: list[msgspec.Raw] = []

    async def add(self, output: RequestOutput) -> None:
        self.cached_tokens = self.cached_tokens or output.cached_tokens
        for position, token in enumerate(output.token_ids):
            if token not in self.request.stop_ids:
                self._note(self.parser.add(token))
            if output.logprobs:
                self._logprobs.append(self._scores(token, output.logprobs[position]))
            self._token_ids.append(token)
            self.completion_tokens += 1
            if self._stops.stopped:
                break
        if output.finish_reason or self._stops.stopped:
            self._note(self.parser.flush())
            self._release_held_content()
            if output.finish_reason == "length" and not self._stops.stopped:
                self.finish_reason = "length"
            elif self._counts["call"] and self._counts["call"] == self._counts["call_end"]:
                self.finish_reason = "tool_calls"
            else:
                self.finish_reason = "stop"

    def take(self) -> tuple[list[Event], Json]:
        """Returns what has come since the last call: the events, and the fields that have an entry for each token."""
        events = self._events
        by_token: Json = {"logprobs": None}
        if self._fields.logprobs:
            by_token["logprobs"] = {"content": self._logprobs, "refusal": None}
        if self._fields.return_token_ids:
            by_token["token_ids"] = self._token_ids
        self._events, self._token_ids, self._logprobs = [], [], []
        return events, by_token

    def _note(self, events: Iterable[Event]) -> None:
        for event in events:
            if self._stops.stopped or (event.kind in _TOOL_CALL_EVENTS and not self._returns_calls):
                continue
            if event.kind in ("content", "answer"):
                if (text := self._stops.add(event.text)) != event.text:
                    event = Event(event.kind, text)
            elif event.kind in _TOOL_CALL_EVENTS:
                self._release_held_content()
                self._counts[event.kind] += 1
            self._events.append(event)

    def _release_held_content(self) -> None:
        if held := self._stops.flush():
            self._events.append(Event("content", held))

    def _scores(self, token: int, scores: Logprobs) -> msgspec.Raw:
        """Encodes the entry at once, since a long answer would otherwise keep millions of objects until its end."""
        entry = self._score(token, scores.chosen) | {"top_logprobs": [self._score(*each) for each in scores.top]}
        return msgspec.Raw(msgspec.json.encode(entry))

    def _score(self, token: int, logprob: float) -> Json:
        """A control token is given by its id, since no marker may reach a client."""
        if data := self._vocabulary.bytes_of(token, skip_special=True):
            return {"token": self._vocabulary.label(token), "logprob": logprob, "bytes": list(data)}
        return {"token": f"token_id:{token}", "logprob": logprob, "bytes": None}
