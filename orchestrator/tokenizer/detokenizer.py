"""This module detokenises incrementally, one id at a time."""

import codecs

from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary


class Detokenizer:
    """A detokenizer holds back an unfinished character's bytes, so its pieces add up to the text decoded whole."""

    def __init__(self, vocabulary: Vocabulary, *, skip_special: bool = True) -> None:
        self._vocabulary = vocabulary
        self._skip_special = skip_special
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token: int) -> str:
        return self._utf8.decode(self._vocabulary.bytes_of(token, skip_special=self._skip_special))

    def flush(self) -> str:
        """Ends the text: an unfinished character becomes U+FFFD."""
        return self._utf8.decode(b"", final=True)
