"""This module learns the tokenizer's merges."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import pairwise

import regex  # type: ignore[import-untyped]  # comes with tiktoken

from kimi_launch.orchestrator.tokenizer.tokenizer import PATTERN

_WORDS = regex.compile(PATTERN, regex.V1)
# "Paris" then has the same tokens after a space as in a tool's argument, so that copying it needs no translation.
_FORBIDDEN = re.compile(rb" [A-Z].*|\d{3}")


def learn_merges(texts: Iterable[str], size: int) -> list[bytes]:
    """Byte-pair encoding takes the 256 bytes, and then one token for each merge of the commonest adjacent pair."""
    counts = Counter(word for text in texts for word in _WORDS.findall(text))
    words = {word: [bytes([byte]) for byte in word.encode()] for word in counts}
    pairs: Counter[tuple[bytes, bytes]] = Counter()
    holders: dict[tuple[bytes, bytes], set[str]] = defaultdict(set)

    def tally(word: str, sign: int) -> None:
        for pair in pairwise(words[word]):
            if not _FORBIDDEN.fullmatch(b"".join(pair)):
                pairs[pair] += sign * counts[word]
                holders[pair].add(word)

    for word in words:
        tally(word, 1)
    tokens = dict.fromkeys(bytes([byte]) for byte in range(256))
    while len(tokens) < size:
        best = max(pairs, key=pairs.__getitem__)
        tokens[b"".join(best)] = None
        for word in sorted(holders[best]):
            tally(word, -1)
            words[word] = _merged(words[word], best)
            tally(word, 1)
        del pairs[best]
    return list(tokens)


def _merged(parts: list[bytes], pair: tuple[bytes, bytes]) -> list[bytes]:
    result: list[bytes] = []
    for part in parts:
        if result and (result[-1], part) == pair:
            result[-1] += part
        else:
            result.append(part)
    return result
