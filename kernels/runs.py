"""The runs of tokens that one step verifies, and what KDA records of them."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_launch.kernels.upload import upload


@dataclass(frozen=True)
class Runs:
    """Each is a sequence's newest token and then its drafts. They are laid end to end."""

    slots: tuple[int, ...]
    lengths: tuple[int, ...]
    device: torch.device

    @cached_property
    def tokens(self) -> int:
        return sum(self.lengths)

    @cached_property
    def starts(self) -> tuple[int, ...]:
        return tuple(accumulate(self.lengths[:-1], initial=0))

    @cached_property
    def table(self) -> Tensor:
        """int32 [3, runs] on the device: slots, starts and lengths."""
        return upload([self.slots, self.starts, self.lengths], torch.int32, self.device)


class Records(NamedTuple):
    """Enough to apply a run's tokens to a state again: 12 bytes a channel in place of a whole state for each."""

    qkv: Tensor  # [runs, longest run, 3 * heads * dim], not convolved, in the model's dtype
    steps: Tensor  # FP32 [runs, longest run, 3, heads, dim]: the unit key, the log-decay, and the value written
