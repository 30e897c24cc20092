"""A replica learns from its traffic where the next turn of a conversation is likely to resume.

Some clients only append to a conversation. Others drop the answer's reasoning, or rewrite the end of the last prompt.
A snapshot that lies too early costs the next turn a few hundred tokens, and one that lies too late costs it all.
"""

from dataclasses import dataclass, field

from kimi_launch.workers.kv_cache.hashing import BlockHasher
from kimi_launch.workers.messages import TokenIds

# A turn's places for a snapshot are the end of its output, and these many tokens before the end of its prompt.
DISTANCES = (1, 64, 512, 1024, 2048, 4096)
OUTPUT_END, PROMPT_END, NEAR_END = 0, 1, 1 + DISTANCES.index(512)

_MEMORY = 256  # turns, after which one has about a third of its first weight


@dataclass(slots=True, eq=False)
class Turn:
    """A turn is what the cache remembers of a request, so as to recognise the one that continues it."""

    num_prompt_tokens: int
    places: list[int]  # in blocks
    digests: list[bytes] = field(default_factory=list)  # of the block before each place, once the request has ended
    continued: bool = False

    @staticmethod
    def of_prompt(num_tokens: int, tokens_per_block: int) -> "Turn":
        """The output's end lies beyond every snapshot until it is known."""
        places = [max(num_tokens - distance, 0) // tokens_per_block for distance in DISTANCES]
        return Turn(num_tokens, [2**62, *places])

    def end(self, token_ids: TokenIds, hasher: BlockHasher, num_blocks: int) -> None:
        self.places = [min(place, num_blocks) for place in self.places]
        self.digests = [hasher.digest(token_ids, place - 1) if place else b"" for place in self.places]

    def places_reached(self, token_ids: TokenIds, hasher: BlockHasher, limit: int) -> list[int]:
        """Returns each place if another prompt, of `limit` blocks, has the same tokens up to it, and otherwise 0."""
        return [
            place if 0 < place <= limit and hasher.digest(token_ids, place - 1) == digest else 0
            for place, digest in zip(self.places, self.digests, strict=True)
        ]


class ResumePredictor:
    """The predictor finds the place that would have saved recent turns the most, had only one snapshot been kept."""

    def __init__(self) -> None:
        self.best = OUTPUT_END
        self._saved = [0.0] * (1 + len(DISTANCES))

    def note(self, places_reached: list[int], floor: int) -> None:
        """Takes a prompt's `places_reached`. A shared snapshot would have given it `floor` blocks anyway."""
        if max(places_reached) > floor:
            pairs = zip(self._saved, places_reached, strict=True)
            self._saved = [saved * (1 - 1 / _MEMORY) + max(place - floor, 0) for saved, place in pairs]
            self.best = self._saved.index(max(self._saved))
