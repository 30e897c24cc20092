"""Block hashes are chained with SHA-256 over canonical CBOR, so that they equal vLLM's `sha256_cbor` ones.

The few CBOR forms are written here, since ranks run without a CBOR library.
"""

import struct
from collections.abc import Iterator, Sequence
from hashlib import sha256
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kimi_launch.workers.messages import Image

Extra = tuple[str | int, ...]  # ("mm", image id, its start within the block) or ("cache_salt", salt)
Ids = Sequence[int] | NDArray[Any]

DIGEST_BYTES = 32

_DIGEST = struct.Struct(f"{DIGEST_BYTES}s")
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


def _encode_ids(token_ids: Ids, block_size: int) -> list[bytes]:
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


def event_hashes(digests: bytes) -> list[int]:
    """Returns the short form of each of the joined hashes."""
    words = DIGEST_BYTES // 8
    return list(np.frombuffer(digests, ">u8")[words - 1 :: words].tolist())


def hash_prompt(prompt: Sequence[int], block_size: int, salt: str | None = None, images: Sequence[Image] = ()) -> bytes:
    """Returns the hashes of a prompt's whole blocks, joined."""
    hasher = BlockHasher(block_size, salt, images)
    return b"".join(hasher.digests(np.asarray(prompt), len(prompt) // block_size))


class BlockHasher:
    """A hasher computes one request's block hashes. A block's hash covers every token, image and salt up to its end.

    It starts from `known`, which is what `hash_prompt` gave for the request's prompt, if the sender has done that.
    """

    def __init__(
        self, block_size: int, salt: str | None = None, images: Sequence[Image] = (), known: bytes = b""
    ) -> None:
        self._block_size = block_size
        self._known, self._num_known = known, len(known) // DIGEST_BYTES
        self._later: list[bytes] = []  # of the blocks after the known ones
        self._opening = _head(_ARRAY, 3) + _head(_BYTES, len(ROOT))
        self._tokens_opening = _head(_ARRAY, block_size)
        # Placeholder tokens are alike for all images, so each block that an image overlaps names it.
        self.extras: dict[int, list[Extra]] = {}
        for image in images:
            for block in range(image.start // block_size, -(-(image.start + image.length) // block_size)):
                self.extras.setdefault(block, []).append(("mm", image.id, image.start - block * block_size))
        if salt:
            self.extras.setdefault(0, []).append(("cache_salt", salt))

    def digests(self, token_ids: Ids, blocks: int, first: int = 0) -> Iterator[bytes]:
        """Yields the hashes of blocks `first` to `blocks` - 1. Each is computed once, when it is nearly reached."""
        known = memoryview(self._known)[first * DIGEST_BYTES : blocks * DIGEST_BYTES]
        return chain(chain.from_iterable(_DIGEST.iter_unpack(known)), self._later_digests(token_ids, blocks, first))

    def digest(self, token_ids: Ids, block: int) -> bytes:
        return next(self.digests(token_ids, block + 1, block))

    def _later_digests(self, token_ids: Ids, blocks: int, first: int) -> Iterator[bytes]:
        later, num_known = self._later, self._num_known
        for block in range(max(min(first, num_known + len(later)), num_known), blocks):
            if block == num_known + len(later):
                self._extend(token_ids, blocks)
            if block >= first:
                yield later[block - num_known]

    def _extend(self, token_ids: Ids, blocks: int) -> None:
        """Hashes the next blocks, up to `blocks`, or as many of them as are encoded at once."""
        later, size = self._later, self._block_size
        first, parent = self._num_known + len(later), later[-1] if later else self._known[-DIGEST_BYTES:] or ROOT
        end = min(blocks, first + max(_TOKENS_AT_ONCE // size, 1))
        for block, tokens in enumerate(_encode_ids(token_ids[first * size : end * size], size), first):
            extras = self.extras.get(block)
            ending = _encode(extras) if extras else _NULL
            parent = sha256(self._opening + parent + self._tokens_opening + tokens + ending).digest()
            later.append(parent)
