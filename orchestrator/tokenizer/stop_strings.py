"""This module cuts a growing text at its first stop string."""

from collections.abc import Sequence


class StopFilter:
    """A stop filter passes text on, but holds back an ending for as long as it could grow into a stop string."""

    __slots__ = ("_first_characters", "_held", "_stops", "matched")

    def __init__(self, stops: Sequence[str]) -> None:
        self.matched: str | None = None  # This is the stop string that ended the text.
        self._stops = stops
        self._first_characters = frozenset(stop[0] for stop in stops)
        self._held = ""

    def add(self, text: str) -> str:
        """Returns the text that is now certain to come before any stop string."""
        if self.matched:
            return ""
        text = self._held + text
        if self._first_characters.isdisjoint(text):
            return text
        if matches := [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            (start, self.matched), self._held = min(matches), ""
            return text[:start]
        certain = next(start for start in range(len(text) + 1) if self._begins_a_stop(text[start:]))
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        """Ends the text, and returns what was held back, which was no stop string after all."""
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, ending: str) -> bool:
        return any(stop.startswith(ending) for stop in self._stops)
