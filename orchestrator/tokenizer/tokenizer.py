"""This module encodes text with Kimi's byte-level BPE."""

import re
from collections.abc import Iterator

import tiktoken

from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary

# The pattern and both lengths are part of the tokenizer's definition, but are in none of its data files.
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
SLICE_CHARS = 400_000
RUN_CHARS = 25_000  # of unbroken whitespace, or unbroken non-whitespace

# The look-behinds try each run once, from its start, which keeps the search linear.
_LONG_RUN = re.compile(rf"(?<!\s)\s{{{RUN_CHARS},}}|(?<!\S)\S{{{RUN_CHARS},}}")
_UNBROKEN = re.compile(r"\s+|\S+")


class Tokenizer:
    """The tokenizer encodes text with tiktoken. `Vocabulary` and `Detokenizer` go the other way."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        ranks = {data: token for token, data in enumerate(vocabulary.ordinary)}
        self._bpe = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={})

    def encode(self, text: str) -> list[int]:
        """Returns ordinary tokens only, even if the text spells a special one."""
        return [token for part in self.encode_parts(text) for token in part]

    def encode_parts(self, text: str) -> Iterator[list[int]]:
        """Yields a bounded run of ids at a time. tiktoken releases the GIL for each."""
        return map(self._bpe.encode_ordinary, _parts(text))


def _parts(text: str) -> Iterator[str]:
    for first in range(0, len(text), SLICE_CHARS):
        piece = text[first : first + SLICE_CHARS]
        start = 0
        for run in _LONG_RUN.finditer(piece) if _may_have_long_run(piece) else ():
            for cut in range(run.start() + RUN_CHARS, run.end(), RUN_CHARS):
                yield piece[start:cut]
                start = cut
        yield piece[start:]


def _may_have_long_run(piece: str) -> bool:
    """A long run covers one of these windows. Testing them spares most text the search, which holds the GIL."""
    window = RUN_CHARS // 2
    runs = (_UNBROKEN.match(piece, first, first + window) for first in range(0, len(piece), window))
    return any(run and run.end() - run.start() == window for run in runs)
