"""A rendered prompt's pieces become token ids here. It needs none of the server's libraries, as on a bare GPU box."""

from collections.abc import Iterable
from functools import lru_cache

from kimi_launch.orchestrator.chat.markup import Control, Piece
from kimi_launch.orchestrator.tokenizer.tokenizer import Tokenizer
from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary


class PieceEncoder:
    """The encoder gives control tokens their own ids, and tokenizes the text between them."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._encode_text = lru_cache(maxsize=4096)(Tokenizer(vocabulary).encode)

    def encode(self, pieces: Iterable[Piece]) -> list[int]:
        tokens: list[int] = []
        for piece in pieces:
            if isinstance(piece, Control):
                tokens.append(self.vocabulary.special_ids[piece.value])
            else:
                assert isinstance(piece, str)
                tokens += self._encode_text(piece)
        return tokens
