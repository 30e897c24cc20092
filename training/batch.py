"""Sequences are laid end to end, so that every step has the same number of tokens and compiles once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

CHUNK = 16  # tokens that KDA takes at once; more could overflow its cumulative decay
IGNORED = -100  # a target without a loss


class Example(NamedTuple):
    tokens: list[int]
    trained: list[bool]  # whether the model should predict each token

    @property
    def padded_length(self) -> int:
        """The last token is a target only."""
        return -(-(len(self.tokens) - 1) // CHUNK) * CHUNK


@dataclass(frozen=True)
class Batch:
    """The longest sequence comes first, and each is padded to whole chunks."""

    tokens: Tensor  # [tokens]
    targets: Tensor  # [tokens]: the next token, or IGNORED
    positions: Tensor  # [tokens]
    lengths: list[int]
    scan_order: Tensor  # [chunks]: every sequence's first chunk, then every second one, and so on
    scan_sizes: list[int]  # how many sequences have a first chunk, a second one, and so on

    @staticmethod
    def of(examples: Sequence[Example]) -> "Batch":
        examples = sorted(examples, key=lambda example: -example.padded_length)
        lengths = [example.padded_length for example in examples]
        tokens: list[int] = []
        targets: list[int] = []
        for (ids, trained), length in zip(examples, lengths, strict=True):
            padding = length - len(ids) + 1
            tokens += ids[:-1] + [0] * padding
            targets += [token if wanted else IGNORED for token, wanted in zip(ids[1:], trained[1:], strict=True)]
            targets += [IGNORED] * padding
        spans = list(zip(accumulate(lengths, initial=0), lengths, strict=False))
        scan = [
            [(start + offset) // CHUNK for start, length in spans if offset < length]
            for offset in range(0, lengths[0], CHUNK)
        ]
        return Batch(
            tokens=torch.tensor(tokens),
            targets=torch.tensor(targets),
            positions=torch.cat([torch.arange(length) for length in lengths]),
            lengths=lengths,
            scan_order=torch.tensor([chunk for chunks in scan for chunk in chunks]),
            scan_sizes=[len(chunks) for chunks in scan],
        )
