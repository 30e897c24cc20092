"""This module turns one sequence's outputs into the events from which every protocol writes its reply."""

from collections import Counter
from collections.abc import Callable, Iterable

from kimi_launch.orchestrator.chat.events import FRAGMENTS, Event, joined
from kimi_launch.orchestrator.server.pipeline.request import Chat
from kimi_launch.orchestrator.tokenizer.stop_strings import StopFilter
from kimi_launch.workers.messages import LogprobTable, Request, RequestOutput

_TOOL_CALL_EVENTS = ("call", "arguments", "call_end")
_LOOSE_EVENTS = 128  # So many are joined at a time, as a long answer would else keep objects for each token.


class ChatChoice:
    """A chat choice parses one sequence's tokens into reasoning, content and tool calls.

    It works a token at a time, so the result cannot depend on how the engine groups them.
    """

    __slots__ = (
        "_counts",
        "_events",
        "_has_stops",
        "_last_kind",
        "_num_joined",
        "_on_tokens",
        "_parser",
        "_prompt_tokens",
        "_returns_calls",
        "_stops",
        "cached_tokens",
        "completion_tokens",
        "finish_reason",
        "request",
    )

    def __init__(
        self, chat: Chat, request: Request, on_tokens: Callable[[list[int], LogprobTable | None], None] | None = None
    ) -> None:
        self.request = request
        self.finish_reason: str | None = None  # It becomes stop, length or tool_calls.
        self.completion_tokens = 0
        self.cached_tokens = 0
        self._prompt_tokens = chat.prompt_tokens
        self._on_tokens = on_tokens
        self._parser = chat.model.require_dialect().parser(chat.conversation)
        self._stops = StopFilter(chat.options.stop_strings)
        self._has_stops = bool(chat.options.stop_strings)
        self._returns_calls = chat.conversation.tool_choice != "none"
        self._counts: Counter[str] = Counter()  # of events, by kind
        self._events: list[Event] = []
        self._num_joined = 0  # the first of `_events`
        self._last_kind: str | None = None  # of the last event taken, if more of its text may follow

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.reasoning_tokens

    @property
    def stop_string(self) -> str | None:
        """Returns the stop string that ended the answer, if one did."""
        return self._stops.matched

    def add(self, output: RequestOutput) -> None:
        if output.cached_tokens and not self.cached_tokens:
            self.cached_tokens = min(output.cached_tokens, self._prompt_tokens)
        before = self.completion_tokens
        for token in output.token_ids:
            if token not in self.request.stop_ids:
                self._note(self._parser.add(token))
            self.completion_tokens += 1
            if self._stops.matched:
                break
        if self._on_tokens:
            taken = slice(self.completion_tokens - before)  # A stop string may have left some.
            self._on_tokens(output.token_ids[taken], output.logprobs and output.logprobs.cut(taken))
        if len(self._events) - self._num_joined >= _LOOSE_EVENTS:
            self._events[self._num_joined :] = joined(self._events[self._num_joined :])
            self._num_joined = len(self._events)
        if output.finish_reason or self._stops.matched:
            self._note(self._parser.flush())
            self._release_held_content()
            if output.finish_reason == "length" and not self._stops.matched:
                self.finish_reason = "length"
            elif self._counts["call"] and self._counts["call"] == self._counts["call_end"]:
                self.finish_reason = "tool_calls"
            else:
                self.finish_reason = "stop"

    def take(self) -> list[Event]:
        """Returns the events that have come since the last call."""
        events, self._events, self._num_joined = self._events, [], 0
        if events:
            kind, text = events[-1]
            self._last_kind = kind if text and kind in FRAGMENTS else None
        return events

    def take_continuation(self) -> str | None:
        """Takes the new events as text, if they only continue the last one that was taken. Nearly every token does."""
        if self.finish_reason or self._last_kind is None:
            return None
        text = ""
        for event in self._events:
            if event.kind != self._last_kind:
                return None
            text += event.text
        self._events.clear()
        self._num_joined = 0
        return text

    def _note(self, events: Iterable[Event]) -> None:
        for event in events:
            if self._stops.matched:
                return
            kind = event.kind
            if kind in _TOOL_CALL_EVENTS:
                if not self._returns_calls:
                    continue
                self._release_held_content()
                self._counts[kind] += 1
            elif self._has_stops and kind != "reasoning" and self.completion_tokens >= self.request.min_tokens:
                event = Event(kind, self._stops.add(event.text))
            self._events.append(event)

    def _release_held_content(self) -> None:
        if held := self._stops.flush():
            self._events.append(Event("content", held))
