"""This module cuts a growing text at its first stop string."""

from collections.abc import Sequence


class StopFilter:
    """A stop filter passes text on, but holds back an ending for as long as it could grow into a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._held = ""

    def add(self, text: str) -> str:
        """Returns the text that is now certain to come before any stop string."""
        if not self._stops:
            return text
        if self.stopped:
            return ""
        text = self._held + text
        if matches := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(matches)]
        certain = next(start for start in range(len(text) + 1) if self._begins_a_stop(text[start:]))
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        """Ends the text, and returns what was held back, which was no stop string after all."""
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, ending: str) -> bool:
        return any(stop.startswith(ending) for stop in self._stops)
