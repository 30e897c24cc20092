"""Rejection sampling decides on the device how many of a run's tokens stand, by the rule that `Verify` gives."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kimi_launch.kernels.common.upload import upload_together
from kimi_launch.workers.runner.slot_states import SpecDecodeMetadata
from kimi_launch.workers.step import MAX_DRAFT_STOP_IDS, NewRequestData

_NO_TOKEN = -1


class Accepted(NamedTuple):
    """This is the outcome of a step's verifications. Each tensor is int64 [runs]."""

    slots: Tensor
    num_kept: Tensor  # of the run's tokens, and so of its samples; 0 if the request had stopped before it
    last_rows: Tensor  # of the samples that stand
    ends: Tensor  # the position of that last sample


class RejectionSampler:
    """All ranks have the same samples, so they accept the same drafts without communicating."""

    def __init__(self, max_batch_size: int, device: torch.device) -> None:
        self._stop_ids = np.full((1 + max_batch_size, MAX_DRAFT_STOP_IDS), _NO_TOKEN, np.int64)
        self._device = device

    def add_request(self, new_request: NewRequestData) -> None:
        stop_ids = sorted(new_request.stop_ids)[:MAX_DRAFT_STOP_IDS]
        self._stop_ids[new_request.slot] = stop_ids + [_NO_TOKEN] * (MAX_DRAFT_STOP_IDS - len(stop_ids))

    def __call__(self, spec: SpecDecodeMetadata, samples: Tensor) -> Accepted:
        columns = np.array([(run.slot, run.prefix_len, len(run.token_ids)) for run in spec.runs]).T.copy()
        sizes = columns[2, :, None]
        table = sizes.cumsum(axis=0) - sizes + np.minimum(np.arange(sizes.max()), sizes - 1)  # [runs, longest]
        rows, stop_ids, (slots, starts, lengths) = upload_together(
            [table, self._stop_ids[columns[0], None], columns], self._device
        )
        token_ids, first_rows = spec.token_ids[rows], rows[:, 0]
        stands = (token_ids[:, :, None] != stop_ids).all(dim=2)
        stands[:, 1:].logical_and_(token_ids[:, 1:] == samples[rows[:, :-1]])
        num_kept = stands.cumprod(dim=1).sum(dim=1).clamp_(max=lengths)
        ends = starts + num_kept
        if spec.offsets:
            ends += spec.offsets.values[first_rows]
        return Accepted(slots, num_kept, (num_kept - 1).clamp_(min=0).add_(first_rows), ends)
