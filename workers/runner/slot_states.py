"""A step leaves these states on the device for the next one, which the host plans before it has seen them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kimi_launch.kernels.common.upload import upload, upload_together
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import PLACEHOLDER, SchedulerOutput, Verify


class PositionOffsets(NamedTuple):
    """A batch's first rows lie further on than the host knows, by the drafts that the device has accepted meanwhile.

    The host therefore works out what depends on a position for each that is possible, and the device picks one.
    """

    slots: np.ndarray  # [rows]
    candidates: np.ndarray  # [possible offsets, rows]: the positions, from the earliest to the latest
    values: Tensor  # int64 [rows]

    def pick(self, candidates: np.ndarray, out: Tensor) -> None:
        """Writes the true ones of [..., possible offsets, rows] over the first rows of `out`, which is [..., rows]."""
        index = self.values.expand(*candidates.shape[:-2], 1, -1)
        torch.gather(upload(candidates, out.dtype, out.device), -2, index, out=out[..., None, : len(self.slots)])

    def look_up(self, function: Callable[[np.ndarray, np.ndarray], np.ndarray], out: Tensor) -> None:
        self.pick(function(self.slots, self.candidates), out)


class SpecDecodeMetadata(NamedTuple):
    """This describes the runs that a step verifies, which are the first rows of its batch and of its samples."""

    runs: Sequence[Verify]
    token_ids: Tensor  # the batch's, with the placeholders filled in
    offsets: PositionOffsets | None

    def rows(self) -> tuple[np.ndarray, np.ndarray]:
        return run_rows(self.runs)


class SlotStates:
    """This object keeps each slot's newest token, its drafts and its position on the device."""

    def __init__(self, settings: EngineSettings, device: torch.device) -> None:
        num_slots, self._device = 1 + settings.max_batch_size, device
        self._token_ids = torch.zeros(1 + settings.max_draft_len, num_slots, dtype=torch.int32, device=device)
        self._positions = torch.zeros(num_slots, dtype=torch.int64, device=device)  # Only verifications write them.

    def store_tokens(self, slots: Tensor, token_ids: Tensor) -> None:
        self._token_ids[0].index_copy_(0, slots, token_ids.int().clamp_(min=0))  # A failed row's sample is negative.

    def store_drafts(self, slots: Tensor, drafts: Tensor) -> None:
        self._token_ids[1:].index_copy_(1, slots, drafts.T.int())

    def store_positions(self, slots: Tensor, positions: Tensor) -> None:
        self._positions.index_copy_(0, slots, positions)

    def newest_tokens(self, slots: Tensor) -> Tensor:
        return self._token_ids[0].index_select(0, slots)

    def fill_placeholders(self, plan: SchedulerOutput, token_ids: Tensor, slots: Tensor) -> None:
        """Replaces each `PLACEHOLDER` among a batch's `token_ids`, whose rows belong to `slots`."""
        token_ids, cells = token_ids[: plan.decodes], slots[: plan.decodes]
        if plan.verifies:
            places = np.pad(run_rows(plan.verifies)[1], (0, len(plan.decode_slots)))
            cells = cells + upload(places * self._token_ids.shape[1], torch.int32, self._device)
        torch.where(token_ids == PLACEHOLDER, self._token_ids.view(-1).index_select(0, cells), token_ids, out=token_ids)

    def run_offsets(self, runs: Sequence[Verify]) -> PositionOffsets | None:
        """Returns the offsets of the runs' rows, or None if the host knows their positions."""
        if not any(run.slack for run in runs):
            return None
        of_run, places = run_rows(runs)
        slots, starts, slack = np.array([(run.slot, run.prefix_len, run.slack) for run in runs])[of_run].T.copy()
        offsets = self.offsets(slots, starts, slack)
        return offsets._replace(candidates=offsets.candidates + places)

    def offsets(self, slots: np.ndarray, earliest: np.ndarray, slack: np.ndarray) -> PositionOffsets:
        """Returns how far each slot's newest token lies after its `earliest` position, which is by at most `slack`."""
        where, lower, most = upload_together([slots, earliest, slack], self._device)
        values = self._positions.index_select(0, where).sub_(lower).clamp_(min=0).clamp_(max=most)
        return PositionOffsets(slots, earliest + np.minimum(np.arange(1 + slack.max())[:, None], slack), values)


def run_rows(runs: Sequence[Verify]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the run to which each row belongs, and the row's place in it."""
    lengths = np.array([len(run.token_ids) for run in runs])
    of_run = np.arange(len(runs)).repeat(lengths)
    return of_run, np.arange(len(of_run)) - (lengths.cumsum() - lengths)[of_run]
