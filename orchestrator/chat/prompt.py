"""This module encodes a prompt's pieces as the token ids and images that the engine takes."""

from collections.abc import Iterable

from kimi_launch.orchestrator.chat.errors import InvalidRequest
from kimi_launch.orchestrator.chat.images.reader import ImageReader, PreparedImage
from kimi_launch.orchestrator.chat.markup import Control, Picture, Piece, picture_opening
from kimi_launch.orchestrator.tokenizer.tokenizer import Tokenizer
from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary
from kimi_launch.workers.messages import Image


class Prompt:
    """A prompt is built up in order, and is refused as soon as it passes `limit` tokens, however much is left."""

    def __init__(
        self, vocabulary: Vocabulary, tokenizer: Tokenizer | None, reader: ImageReader | None, limit: int, param: str
    ) -> None:
        self.token_ids: list[int] = []
        self.images: list[Image] = []
        self._special_ids = vocabulary.special_ids
        self._tokenizer = tokenizer
        self._reader = reader
        self._limit = limit
        self._param = param

    def add(self, pieces: Iterable[Piece]) -> "Prompt":
        for piece in pieces:
            match piece:
                case str():
                    self._add_text(piece)
                case int():
                    self.token_ids.append(piece)
                case Control():
                    self.token_ids.append(self._special_ids[piece.value])
                case Picture():
                    image = self._read(piece)
                    self.add(picture_opening(image.width, image.height))._add_pads(image).add([Control.MEDIA_END])
        return self

    def add_ids(self, token_ids: list[int], pictures: list[Picture]) -> "Prompt":
        """Each pad among `token_ids` stands for the whole of the next picture."""
        start = 0
        for picture in pictures:
            pad = token_ids.index(self.pad_id(picture.param), start)
            self.token_ids += token_ids[start:pad]
            self._add_pads(self._read(picture))
            start = pad + 1
        self.token_ids += token_ids[start:]
        return self

    def pad_id(self, param: str) -> int:
        return self._require_reader(param).pad_id

    def _add_text(self, text: str) -> None:
        if self._tokenizer is None:
            raise InvalidRequest(self._param, "this model's folder has no tokenizer files; send token ids")
        for part in self._tokenizer.encode_parts(text):
            self._check_room()
            self.token_ids += part

    def _read(self, picture: Picture) -> PreparedImage:
        self._check_room()
        room = self._limit - len(self.token_ids)
        return self._require_reader(picture.param).read(picture.url, picture.param, max_tokens=room)

    def _add_pads(self, image: PreparedImage) -> "Prompt":
        self.images.append(image.at(len(self.token_ids)))
        self.token_ids += [self.pad_id(self._param)] * image.tokens
        return self

    def _require_reader(self, param: str) -> ImageReader:
        if self._reader is None:
            raise InvalidRequest(param, "this model takes no images")
        return self._reader

    def _check_room(self) -> None:
        if len(self.token_ids) > self._limit:
            raise InvalidRequest(self._param, f"the prompt is longer than the {self._limit} tokens allowed; shorten it")
