"""These types describe the draft tokens that one step verifies, and what KDA records of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kimi_launch.kernels.common.upload import upload


@dataclass(frozen=True, eq=False)
class VerifyMetadata:
    """This metadata describes a step's runs, laid end to end. A run is a sequence's newest token and its drafts.

    In a padded step, empty runs may follow, and rows that belong to no run. Only the device knows how many.
    """

    table: Tensor  # int32 [3, runs]: slots, starts and lengths
    tokens: int  # rows of the batch
    longest: int  # no run is longer
    even: bool = False  # all runs are that long, and they fill the rows

    @classmethod
    def of(cls, slots: Sequence[int], lengths: Sequence[int], device: torch.device) -> "VerifyMetadata":
        table = upload(run_table(slots, lengths), torch.int32, device)
        return cls(table, sum(lengths), max(lengths), even=min(lengths) == max(lengths))


def run_table(slots: Sequence[int], lengths: Sequence[int]) -> np.ndarray:
    return np.array([slots, list(accumulate(lengths[:-1], initial=0)), lengths], np.int32)


class Records(NamedTuple):
    """Records hold enough to apply a run's tokens to a KDA state again.

    They take 12 bytes a channel for each token, in place of a whole state. They are kept by slot, since in a pipeline
    other requests are verified before the tokens to apply are known.
    """

    qkv: Tensor  # [slots, longest run, 3 * heads * dim], not convolved, in the model's dtype
    steps: Tensor  # FP32 [slots, longest run, 3, heads, dim]: the unit key, the log-decay, and the value written
