"""This module detokenises incrementally, one id at a time."""

import codecs
from collections.abc import Iterator, Sequence

from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary

_IDS_AT_ONCE = 1024


class Detokenizer:
    """A detokenizer holds back an unfinished character's bytes, so its pieces add up to the text decoded whole."""

    __slots__ = ("_held", "_skip_special", "_vocabulary")

    def __init__(self, vocabulary: Vocabulary, *, skip_special: bool = True) -> None:
        self._vocabulary = vocabulary
        self._skip_special = skip_special
        self._held = b""

    def add(self, token: int) -> str:
        data = self._held + self._vocabulary.bytes_of(token, skip_special=self._skip_special)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._held = data[used:]
        return text

    def flush(self) -> str:
        """Ends the text: an unfinished character becomes U+FFFD."""
        held, self._held = self._held, b""
        return held.decode(errors="replace")


def text_parts(token_ids: Sequence[int], vocabulary: Vocabulary, *, skip_special: bool) -> Iterator[str]:
    """Yields the text of a bounded run of ids at a time."""
    utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
    for first in range(0, len(token_ids), _IDS_AT_ONCE):
        run = token_ids[first : first + _IDS_AT_ONCE]
        yield utf8.decode(b"".join([vocabulary.bytes_of(token, skip_special=skip_special) for token in run]))
    yield utf8.decode(b"", final=True)
