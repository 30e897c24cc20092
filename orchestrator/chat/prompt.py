"""This module encodes a prompt's pieces as the token ids and images that the engine takes."""

from collections.abc import Iterable

from kimi_launch.orchestrator.chat.errors import ContextOverflow, InvalidRequest
from kimi_launch.orchestrator.chat.images.reader import ImageReader, PreparedImage
from kimi_launch.orchestrator.chat.markup import Control, Picture, Piece, picture_opening
from kimi_launch.orchestrator.tokenizer.tokenizer import Tokenizer
from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary
from kimi_launch.workers.messages import Image, TokenIds

MAX_COUNTED_TOKENS = 2**22
_IDS_AT_ONCE = 65536  # packed in one call, which holds the GIL


class Prompt:
    """A prompt is built up in order, and raises `ContextOverflow` if it ends above `limit` tokens.

    What lies past the limit is only counted, and no image there is decoded. Counting ends at `MAX_COUNTED_TOKENS`.
    """

    def __init__(
        self, vocabulary: Vocabulary, tokenizer: Tokenizer | None, reader: ImageReader | None, limit: int, param: str
    ) -> None:
        self.token_ids = TokenIds()
        self.images: list[Image] = []
        self._length = 0
        self._special_ids = vocabulary.special_ids
        self._tokenizer = tokenizer
        self._reader = reader
        self._limit = limit
        self._param = param

    def add(self, pieces: Iterable[Piece]) -> "Prompt":
        self._add_pieces(pieces)
        return self._require_within(self._limit)

    def add_ids(self, token_ids: list[int] | TokenIds, pictures: list[Picture]) -> "Prompt":
        """Each pad among `token_ids` stands for the whole of the next picture."""
        start = 0
        for picture in pictures:
            pad = token_ids.index(self.pad_id(picture.param), start)
            self._extend(token_ids[start:pad])
            self._add_pads(self._read(picture))
            start = pad + 1
        for first in range(start, len(token_ids), _IDS_AT_ONCE):
            self._extend(token_ids[first : first + _IDS_AT_ONCE])
        return self._require_within(self._limit)

    def pad_id(self, param: str) -> int:
        return self._require_reader(param).pad_id

    def _add_pieces(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            match piece:
                case str():
                    self._add_text(piece)
                case int():
                    self._extend([piece])
                case Control():
                    self._extend([self._special_ids[piece.value]])
                case Picture():
                    image = self._read(piece)
                    self._add_pieces(picture_opening(image.width, image.height))
                    self._add_pads(image)
                    self._add_pieces([Control.MEDIA_END])

    def _add_text(self, text: str) -> None:
        if self._tokenizer is None:
            raise InvalidRequest(self._param, "this model's folder has no tokenizer files; send token ids")
        for part in self._tokenizer.encode_parts(text):
            self._extend(part)

    def _read(self, picture: Picture) -> PreparedImage:
        return self._require_reader(picture.param).read(picture.url, picture.param, room=self._limit - self._length)

    def _add_pads(self, image: PreparedImage) -> None:
        self.images.append(image.at(self._length))
        self._extend([self.pad_id(self._param)] * image.tokens)

    def _extend(self, token_ids: list[int]) -> None:
        self._length += len(token_ids)
        if self._length <= self._limit:
            self.token_ids.fromlist(token_ids)
        else:
            self._require_within(MAX_COUNTED_TOKENS)

    def _require_within(self, tokens: int) -> "Prompt":
        if self._length > tokens:
            raise ContextOverflow(self._param, self._length, self._limit)
        return self

    def _require_reader(self, param: str) -> ImageReader:
        if self._reader is None:
            raise InvalidRequest(param, "this model takes no images")
        return self._reader
