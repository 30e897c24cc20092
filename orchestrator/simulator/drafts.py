"""This module stands in for the text and for the drafters, so that drafts are accepted at a stated rate.

Every draft is the same token, and the text has that token with the stated chance at each position.
"""

from random import Random

from kimi_launch.workers.messages import TokenIds
from kimi_launch.workers.spec.drafter_config import MIN_CONFIDENCE
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import Verify

# With this, 7 drafts give the 3.84 tokens a step that are published for a DSpark drafter on code.
DSPARK_ACCEPTANCE = 0.77
SUFFIX_AUTOMATON_ACCEPTANCE = 0.4  # This one is assumed.

_DRAFTED, _UNFORESEEN = 0, 1


def default_acceptance(settings: EngineSettings) -> float:
    return DSPARK_ACCEPTANCE if settings.drafter else SUFFIX_AUTOMATON_ACCEPTANCE


class SimulatedText:
    """This samples the tokens of all answers. `acceptance` is a draft's chance, if those before it were accepted."""

    def __init__(self, settings: EngineSettings, acceptance: float, seed: int) -> None:
        self._acceptance = acceptance if settings.max_draft_len else 0.0
        self._random = Random(seed).random
        # The draft model's confidence head is taken to know the true chances.
        lengths = range(1, settings.max_draft_len + 1)
        self.num_confident = sum(acceptance**length >= MIN_CONFIDENCE for length in lengths)
        self.proposal = [_DRAFTED] * settings.max_draft_len

    def sample(self, rows: int) -> list[int]:
        if not self._acceptance:
            return [_UNFORESEEN] * rows
        return [_DRAFTED if self._random() < self._acceptance else _UNFORESEEN for _ in range(rows)]

    def num_kept(self, runs: list[Verify], samples: list[int]) -> list[int]:
        kept, first = [], 0
        for run in runs:
            last = first + len(run.token_ids) - 1
            kept.append([*samples[first:last], _UNFORESEEN].index(_UNFORESEEN) + 1)
            first = last + 1
        return kept


class SimulatedAutomaton:
    """Like a suffix automaton, this drafts only once it has read the whole request."""

    def __init__(self, token_ids: TokenIds, max_matching_ngram_size: int | None) -> None:
        self._token_ids = token_ids
        self._num_read = 0

    def read(self, max_tokens: int) -> int:
        num_tokens = min(max_tokens, len(self._token_ids) - self._num_read)
        self._num_read += num_tokens
        return num_tokens

    def propose(self, max_tokens: int) -> list[int]:
        return [_DRAFTED] * max_tokens if self._num_read == len(self._token_ids) else []
