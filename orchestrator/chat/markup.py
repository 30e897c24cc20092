"""This module defines the pieces of a prompt. Text never becomes a control token, since each piece is encoded alone."""

from dataclasses import dataclass
from enum import Enum


class Control(Enum):
    """These are K3's control tokens, by their names in the tokenizer."""

    OPEN = "<|open|>"
    CLOSE = "<|close|>"
    SEP = "<|sep|>"
    END_OF_MESSAGE = "<|end_of_msg|>"
    MEDIA_BEGIN = "<|media_begin|>"
    MEDIA_CONTENT = "<|media_content|>"
    MEDIA_PAD = "<|media_pad|>"
    MEDIA_END = "<|media_end|>"


@dataclass(frozen=True, slots=True)
class Picture:
    """A picture is a request's reference to an image that has not been read yet."""

    url: str
    param: str  # where it stands in the request


Piece = Control | int | str | Picture  # an int is a special id that a chat template wrote


def open_tag(tag: str, **attributes: str) -> list[Piece]:
    pieces: list[Piece] = [Control.OPEN, tag]
    for key, value in attributes.items():
        pieces += [f" {key}", '="', value.replace("&", "&amp;").replace('"', "&quot;"), '"']
    return [*pieces, Control.SEP]


def close_tag(tag: str) -> list[Piece]:
    return [Control.CLOSE, tag, Control.SEP]


def element(tag: str, body: list[Piece], /, **attributes: str) -> list[Piece]:
    return [*open_tag(tag, **attributes), *body, *close_tag(tag)]


def unescape(value: str) -> str:
    """Returns an attribute's value as it was given to `open_tag`."""
    return value.replace("&quot;", '"').replace("&amp;", "&")


def picture_opening(width: int, height: int) -> list[Piece]:
    """Returns the pieces that precede an image's pads. The size is the one before resizing."""
    return [Control.MEDIA_BEGIN, f"image {width}x{height}", Control.MEDIA_CONTENT]
