"""This module encodes JSON piece by piece, so that a long reply is never whole in memory and holds up no stream."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec

VALUES_AT_ONCE = 512  # numbers or tokens; a fraction of a millisecond
BATCH_BYTES = 2**16
_PIECE_COST_BYTES = 2**11  # An empty piece has taken time too.

_GAP = b"\0"  # JSON escapes it, so it stands nowhere else.

SLOT = "\0"  # This string stands for a value that `template` leaves open.


class LongValue:
    """A long value is an array or a string that is made only as it is encoded, which can be done once."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self.pieces = pieces


def long_array(runs: Iterable[list[Any]]) -> LongValue:
    """Returns the array of all elements in `runs`. They may hold long values themselves."""

    def pieces() -> Iterator[bytes]:
        before = b"["
        for run in filter(None, runs):
            encoded, long_values = _encode_with_gaps(run)
            yield from _fill_gaps(before + encoded[1:-1], long_values)
            before = b","
        yield b"]" if before == b"," else b"[]"

    return LongValue(pieces())


def long_string(parts: Iterable[str]) -> LongValue:
    def pieces() -> Iterator[bytes]:
        yield b'"'
        for part in parts:
            yield msgspec.json.encode(part)[1:-1]
        yield b'"'

    return LongValue(pieces())


def spans(length: int, at_once: int = VALUES_AT_ONCE) -> Iterator[slice]:
    return (slice(first, min(first + at_once, length)) for first in range(0, length, at_once))


def json_array(length: int, make: Callable[[slice], list[Any]], at_once: int = VALUES_AT_ONCE) -> list[Any] | LongValue:
    """Returns the array of which `make` gives any span. A short one is made now, which costs a stream less."""
    return make(slice(0, length)) if length <= at_once else long_array(map(make, spans(length, at_once)))


def id_array(token_ids: Sequence[int]) -> list[int] | LongValue:
    return json_array(len(token_ids), lambda span: list(token_ids[span]), 4 * VALUES_AT_ONCE)


def encode_pieces(value: Any, form: bytes = b"%b") -> Iterable[bytes]:
    """Returns the pieces of `form` with the value's JSON in it."""
    try:
        return (form % msgspec.json.encode(value),)  # Nearly every chunk of a stream goes this way.
    except TypeError:
        encoded, long_values = _encode_with_gaps(value)
        return _fill_gaps(form % encoded, long_values)


def template(event: bytes) -> bytes:
    """Returns an encoded event as a format with a `%b` for each `SLOT`, so that a token need not encode it again."""
    return event.replace(b"%", b"%%").replace(msgspec.json.encode(SLOT), b"%b")


def batches(pieces: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
    """Joins the pieces into writes that each take a few milliseconds to make, and says whether more may follow."""
    batch, cost = [], 0
    for piece in pieces:
        batch.append(piece)
        cost += len(piece) + _PIECE_COST_BYTES
        if cost >= BATCH_BYTES:
            yield b"".join(batch), True
            batch, cost = [], 0
    yield b"".join(batch), False


def _encode_with_gaps(value: Any) -> tuple[bytes, list[LongValue]]:
    long_values = []

    def leave_gap(unknown: Any) -> msgspec.Raw:
        if not isinstance(unknown, LongValue):
            raise TypeError(f"JSON cannot hold a {type(unknown).__name__}")
        long_values.append(unknown)
        return msgspec.Raw(_GAP)

    return msgspec.json.encode(value, enc_hook=leave_gap), long_values


def _fill_gaps(encoded: bytes, long_values: list[LongValue]) -> Iterator[bytes]:
    first, *rest = encoded.split(_GAP)
    yield first
    for long_value, after in zip(long_values, rest, strict=True):
        yield from long_value.pieces
        yield after
