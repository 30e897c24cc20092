"""This module applies the repetition, presence and frequency penalties, and keeps the token counts behind them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kimi_launch.kernels.common.upload import upload
from kimi_launch.workers.messages import SamplingParams


class Penalties:
    """This object counts each slot's tokens, but only while the slot's request has penalties."""

    def __init__(self, slots: int, vocab: int, own_ids: slice, device: torch.device) -> None:
        self._own_ids = own_ids
        self._device = device
        self._in_prompt = torch.empty(1 + slots, vocab, dtype=torch.bool, device=device)
        self._output_counts = torch.empty(1 + slots, vocab, dtype=torch.float32, device=device)
        self._latest: tuple[Sequence[int], int] | None = None  # prompt, with its slot

    def start(self, slot: int, prompt: Sequence[int], output: list[int]) -> None:
        latest, self._latest = self._latest, (prompt, slot)
        if latest and latest[0] is prompt:  # A request's `n` choices share it, and may all start in one step.
            self._in_prompt[slot] = self._in_prompt[latest[1]]
        else:
            self._in_prompt[slot].zero_().index_fill_(0, self._indices(prompt), True)
        self._output_counts[slot].zero_()
        self.count([slot] * len(output), self._indices(output))

    def count(self, slots: Sequence[int], token_ids: Tensor, times: Tensor | None = None) -> None:
        _add(self._output_counts, self._indices(slots), token_ids, times)

    def apply(
        self, scores: Tensor, slots: Sequence[int], rows: Sequence[SamplingParams], drafts: tuple[Tensor, Tensor] | None
    ) -> Tensor:
        """Penalises this rank's columns. Repetition counts the prompt too; presence and frequency only the output.

        drafts: rows, and for each a further token to count as if it had been sampled
        """
        where = self._indices(slots)
        counts = self._output_counts[where]
        if drafts:
            _add(counts, *drafts)
        counts = counts[:, self._own_ids]
        settings = [(row.repetition_penalty, row.frequency_penalty, row.presence_penalty) for row in rows]
        repetition, frequency, presence = upload(settings, torch.float32, self._device).split(1, dim=1)

        generated = counts > 0
        factor = repetition.where(generated | self._in_prompt[where, self._own_ids], 1.0)
        penalised = torch.where(scores > 0, scores / factor, scores * factor)
        # Only the model's own infinities are to fail a request, not those of an extreme penalty.
        penalised = penalised.nan_to_num_(nan=0.0).where(scores.isfinite(), scores)
        return penalised.sub_(frequency * counts).sub_(presence * generated)

    def _indices(self, values: Sequence[object]) -> Tensor:
        return upload(values, torch.int64, self._device)


def _add(counts: Tensor, rows: Tensor, token_ids: Tensor, times: Tensor | None = None) -> None:
    """Counts each token. `index_put_` would do, but on a GPU it sorts to accumulate, and may wait for the device."""
    counts.view(-1).index_add_(
        0, rows * counts.shape[1] + token_ids, counts.new_ones(len(rows)) if times is None else times
    )
