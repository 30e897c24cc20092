"""This module keeps each slot's `logit_bias` on the device, so that a step's cost does not grow with its entries."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from kimi_launch.kernels.common.upload import upload, upload_together


class LogitBias:
    """This object has a row of this rank's columns for each slot, which is valid only if its request has a bias."""

    def __init__(self, slots: int, own_ids: slice, device: torch.device) -> None:
        self._own_ids, self._device = own_ids, device
        self._biases = torch.empty(1 + slots, own_ids.stop - own_ids.start, dtype=torch.float32, device=device)
        self._latest: tuple[Mapping[int, float], int] | None = None  # with its slot

    def start(self, slot: int, bias: Mapping[int, float]) -> None:
        latest, self._latest = self._latest, (bias, slot)
        if latest and latest[0] is bias:  # A request's `n` choices share it, and may all start in one step.
            self._biases[slot] = self._biases[latest[1]]
            return
        ids, amounts = np.fromiter(bias, np.int64, len(bias)), np.fromiter(bias.values(), np.float32, len(bias))
        own = (ids >= self._own_ids.start) & (ids < self._own_ids.stop)
        row = self._biases[slot].zero_()
        if own.any():
            row.index_copy_(0, *upload_together([ids[own] - self._own_ids.start, amounts[own]], self._device))

    def add(self, scores: Tensor, rows: list[int], slots: np.ndarray) -> None:
        where, whose = upload([rows, slots[rows]], torch.int64, self._device)
        scores.index_add_(0, where, self._biases.index_select(0, whose))
