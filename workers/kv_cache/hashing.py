"""Chained block hashes: SHA-256 over canonical CBOR, so that they equal vLLM's `sha256_cbor` ones.

The few CBOR forms are written here, since ranks run without a CBOR library.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from hashlib import sha256

from kimi_launch.workers.messages import Image

Extra = tuple[str | int, ...]  # ("mm", image id, its start within the block) or ("cache_salt", salt)

_NEGATIVE, _BYTES, _TEXT, _ARRAY = 1, 2, 3, 4  # CBOR's major types
_NULL = b"\xf6"


def _head(kind: int, number: int) -> bytes:
    """Encodes the opening of a CBOR item: its major type, and its value or length in the fewest bytes."""
    if number < 24:
        return bytes([kind << 5 | number])
    code = next(code for code in range(4) if number < 256 ** (2**code))
    return bytes([kind << 5 | 24 + code]) + number.to_bytes(2**code, "big")


@lru_cache(maxsize=2**18)
def _integer(number: int) -> bytes:
    return _head(0, number) if number >= 0 else _head(_NEGATIVE, -1 - number)


def _encode(value: str | int | Sequence[Extra] | Extra) -> bytes:
    if isinstance(value, str):
        data = value.encode()
        return _head(_TEXT, len(data)) + data
    if isinstance(value, int):
        return _integer(value)
    return _head(_ARRAY, len(value)) + b"".join(map(_encode, value))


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
        """Yields the hashes of blocks `first` to `blocks` - 1. Each is computed once, and only when it is reached."""
        for block in range(min(first, len(self._digests)), blocks):
            if block == len(self._digests):
                self._digests.append(self._compute(token_ids, block))
            if block >= first:
                yield self._digests[block]

    def digest(self, token_ids: list[int], block: int) -> bytes:
        return next(self.digests(token_ids, block + 1, block))

    def _compute(self, token_ids: list[int], block: int) -> bytes:
        start, extras = block * self._block_size, self.extras.get(block)
        tokens = b"".join(map(_integer, token_ids[start : start + self._block_size]))
        parent = self._digests[-1] if block else ROOT
        ending = _encode(extras) if extras else _NULL
        return sha256(self._opening + parent + self._tokens_opening + tokens + ending).digest()
