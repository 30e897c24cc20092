"""This module keeps a completion's scored tokens packed, and spells them out as OpenAI's `logprobs` when asked."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

from kimi_launch.orchestrator.server.json_pieces import VALUES_AT_ONCE, long_array, spans
from kimi_launch.orchestrator.server.streaming import Json
from kimi_launch.orchestrator.tokenizer.detokenizer import Detokenizer, text_parts
from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary
from kimi_launch.workers.messages import LogprobTable

_ROWS_AT_ONCE = 64  # of `top_logprobs`

Runs = Iterator[list[Any]]


class ScoredTokens:
    """These are tokens with their scores. The scores of a prompt lack a row for its first token."""

    def __init__(self, token_ids: Sequence[int], scores: LogprobTable, vocabulary: Vocabulary) -> None:
        self._token_ids = token_ids
        self._scores = scores
        self._label = vocabulary.label
        self._unscored = len(token_ids) - len(scores)

    def __len__(self) -> int:
        return len(self._token_ids)

    def tokens(self) -> Runs:
        return (list(map(self._label, self._token_ids[span])) for span in spans(len(self)))

    def token_logprobs(self) -> Runs:
        yield [None] * self._unscored
        yield from map(self._scores.chosen, spans(len(self._scores)))

    def top_logprobs(self) -> Runs:
        label, shift = self._label, self._unscored
        yield [None] * shift
        for span in spans(len(self._scores), _ROWS_AT_ONCE):
            rows = zip(self._token_ids[span.start + shift : span.stop + shift], self._scores.rows(span), strict=True)
            yield [{label(each): value for each, value in (*row.top, (token, row.chosen))} for token, row in rows]


class Echo:
    """An echo is a prompt that all its answers repeat. Its text is decoded anew for each, and never kept."""

    def __init__(
        self, prompt: Sequence[int], alternatives: int | None, vocabulary: Vocabulary, *, skip_special: bool
    ) -> None:
        self.prompt = prompt
        self.scores = None if alternatives is None else LogprobTable(alternatives)
        self.chars = 0  # of the text, once `offsets` has been read to its end
        self._vocabulary = vocabulary
        self._skip_special = skip_special

    @property
    def awaits_scores(self) -> bool:
        return self.scores is not None and len(self.scores) < len(self.prompt) - 1

    def text(self) -> Iterator[str]:
        """An unfinished character ends with the prompt, so the answer reads the same with and without echo."""
        return text_parts(self.prompt, self._vocabulary, skip_special=self._skip_special)

    def offsets(self) -> Runs:
        detokenizer, chars = Detokenizer(self._vocabulary, skip_special=self._skip_special), 0
        for span in spans(len(self.prompt), VALUES_AT_ONCE // 4):
            run = []
            for token in self.prompt[span]:
                text = detokenizer.add(token)
                run.append(chars + inherited_chars(token, text, self._vocabulary))
                chars += len(text)
            yield run
        self.chars = chars + len(detokenizer.flush())


def inherited_chars(token: int, text: str, vocabulary: Vocabulary) -> int:
    """A token's text may open with the U+FFFD of earlier bytes, which this token showed to be invalid."""
    return max(len(text) - len(vocabulary.bytes_of(token).decode(errors="replace")), 0)


def shifted(offsets: "array[int]", echo: Echo | None) -> Runs:
    """Counts an answer's offsets from the start of its echo, whose own offsets must have been read by then."""
    for span in spans(len(offsets)):
        yield [offset + echo.chars for offset in offsets[span]] if echo else offsets[span].tolist()


def logprob_columns(parts: Sequence[ScoredTokens], offsets: Runs) -> Json:
    """Returns the `logprobs` of these tokens, in which each column has an entry for each token."""
    join: Callable[[Runs], Any] = long_array if sum(map(len, parts)) > _ROWS_AT_ONCE else _joined
    return {
        "tokens": join(chain(*[part.tokens() for part in parts])),
        "token_logprobs": join(chain(*[part.token_logprobs() for part in parts])),
        "top_logprobs": join(chain(*[part.top_logprobs() for part in parts])),
        "text_offset": join(offsets),
    }


def _joined(runs: Runs) -> list[Any]:
    return list(chain.from_iterable(runs))
