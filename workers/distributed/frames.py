"""A Python value travels between ranks as one frame of a fixed size, and a second if it does not fit in that."""

import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

FRAME_BYTES = 8 * 1024  # A `SchedulerOutput` usually fits in this.
_LENGTH_BYTES = 8


def to_frames(value: object) -> list[Tensor]:
    payload = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    message = bytearray(len(payload).to_bytes(_LENGTH_BYTES, "little") + payload)
    data = torch.frombuffer(message.ljust(FRAME_BYTES, b"\0"), dtype=torch.uint8)
    return [data] if len(data) == FRAME_BYTES else [data[:FRAME_BYTES], data[FRAME_BYTES:]]


def from_frames(receive: Callable[[Tensor], Tensor]) -> Any:
    """Returns the next value. `receive` fills a tensor with the next frame, and returns it."""
    message = receive(torch.empty(FRAME_BYTES, dtype=torch.uint8)).numpy().tobytes()
    rest = _LENGTH_BYTES + int.from_bytes(message[:_LENGTH_BYTES], "little") - FRAME_BYTES
    if rest > 0:
        message += receive(torch.empty(rest, dtype=torch.uint8)).numpy().tobytes()
    return pickle.loads(message[_LENGTH_BYTES:])
