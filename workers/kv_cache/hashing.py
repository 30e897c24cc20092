"""Chained block hashes: SHA-256 over canonical CBOR, so that they equal vLLM's `sha256_cbor` ones.

The few CBOR forms are written here, since ranks run without a CBOR library.
"""

from collections.abc import Iterator, Sequence
from hashlib import sha256
from itertools import pairwise

import numpy as np

from kimi_launch.workers.messages import Image

Extra = tuple[str | int, ...]  # ("mm", image id, its start within the block) or ("cache_salt", salt)

_NEGATIVE, _BYTES, _TEXT, _ARRAY = 1, 2, 3, 4  # CBOR's major types
_NULL = b"\xf6"
_TOKENS_AT_ONCE = 4096

# An id below 24 is its own one byte. A larger one has a byte that tells its form, and then 1, 2 or 4 bytes.
_FORM_STARTS = np.array([24, 2**8, 2**16])
_FORM_BYTES = np.array([[0, 0, 0, 0, 1], [1, 0, 0, 0, 1], [1, 0, 0, 1, 1], [1, 1, 1, 1, 1]], bool)
_FORM_SIZES = _FORM_BYTES.sum(axis=1)


def _head(kind: int, number: int) -> bytes:
    """Encodes the opening of a CBOR item: its major type, and its value or length in the fewest bytes."""
    if number < 24:
        return bytes([kind << 5 | number])
    code = next(code for code in range(4) if number < 256 ** (2**code))
    return bytes([kind << 5 | 24 + code]) + number.to_bytes(2**code, "big")


def _integer(number: int) -> bytes:
    return _head(0, number) if number >= 0 else _head(_NEGATIVE, -1 - number)


def _encode(value: str | int | Sequence[Extra] | Extra) -> bytes:
    if isinstance(value, str):
        data = value.encode()
        return _head(_TEXT, len(data)) + data
    if isinstance(value, int):
        return _integer(value)
    return _head(_ARRAY, len(value)) + b"".join(map(_encode, value))


def _encode_ids(token_ids: Sequence[int], block_size: int) -> list[bytes]:
    """Encodes each block's ids, one after another."""
    ids = np.array(token_ids, np.uint32)
    forms = _FORM_STARTS.searchsorted(ids, side="right")
    padded = np.empty(len(ids), [("form", "u1"), ("id", ">u4")])
    padded["form"], padded["id"] = 23 + forms, ids
    encoded = padded.view(np.uint8).compress(_FORM_BYTES.take(forms, axis=0).ravel()).tobytes()
    ends = _FORM_SIZES.take(forms).cumsum()[block_size - 1 :: block_size].tolist()
    return [encoded[start:end] for start, end in pairwise([0, *ends])]


ROOT = sha256(_encode("vllm-none-hash")).digest()


def event_hash(digest: bytes) -> int:
    """Returns the short form of a block hash that events and routers use."""
    return int.from_bytes(digest[-8:], "big")


class BlockHasher:
    """A hasher computes one request's block hashes. A block's hash covers every token, image and salt up to its end."""

    def __init__(self, block_size: int, salt: str | None = None, images: Sequence[Image] = ()) -> None:
        self._block_size = block_size
        self._digests: list[bytes] = []
        self._opening = _head(_ARRAY, 3) + _head(_BYTES, len(ROOT))
        self._tokens_opening = _head(_ARRAY, block_size)
        # Placeholder tokens are alike for all images, so each block that an image overlaps names it.
        self.extras: dict[int, list[Extra]] = {}
        for image in images:
            for block in range(image.start // block_size, -(-(image.start + image.length) // block_size)):
                self.extras.setdefault(block, []).append(("mm", image.id, image.start - block * block_size))
        if salt:
            self.extras.setdefault(0, []).append(("cache_salt", salt))

    def digests(self, token_ids: list[int], blocks: int, first: int = 0) -> Iterator[bytes]:
        """Yields the hashes of blocks `first` to `blocks` - 1. Each is computed once, when it is nearly reached."""
        for block in range(min(first, len(self._digests)), blocks):
            if block == len(self._digests):
                self._extend(token_ids, blocks)
            if block >= first:
                yield self._digests[block]

    def digest(self, token_ids: list[int], block: int) -> bytes:
        return next(self.digests(token_ids, block + 1, block))

    def _extend(self, token_ids: Sequence[int], blocks: int) -> None:
        """Hashes the next blocks, up to `blocks`, or as many of them as are encoded at once."""
        digests, size = self._digests, self._block_size
        first = len(digests)
        end = min(blocks, first + max(_TOKENS_AT_ONCE // size, 1))
        for block, tokens in enumerate(_encode_ids(token_ids[first * size : end * size], size), first):
            extras = self.extras.get(block)
            parent, ending = digests[-1] if block else ROOT, _encode(extras) if extras else _NULL
            digests.append(sha256(self._opening + parent + self._tokens_opening + tokens + ending).digest())
