"""From logits to tokens: biases, penalties and grammars, top-k and top-p, then the Gumbel-max draw."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from kimi_launch.kernels.upload import upload
from kimi_launch.workers.engine.messages import Sampling
from kimi_launch.workers.engine.noise import gumbel_noise
from kimi_launch.workers.engine.plan import NOT_FINITE, Admission

MIN_TEMPERATURE = 1e-6  # where logits are divided by it


class Sampler:
    """Holds each slot's settings and token counts. Which stages run is decided on the host, by the settings."""

    def __init__(self, slots: int, vocab: int, device: torch.device) -> None:
        self.settings = [Sampling()] * (1 + slots)
        self._device = device
        self._vocab = vocab
        # A slot's rows are only written, and only read, while its request has penalties.
        self._in_prompt = torch.empty(1 + slots, vocab, dtype=torch.bool, device=device)
        self._output_counts = torch.empty(1 + slots, vocab, dtype=torch.float32, device=device)

    def admit(self, admission: Admission) -> None:
        self.settings[admission.slot] = admission.sampling
        if admission.sampling.penalised:
            prompt, output = self._indices(admission.prompt), self._indices(admission.output)
            self._in_prompt[admission.slot].zero_().index_fill_(0, prompt, True)
            self._output_counts[admission.slot].zero_().index_add_(0, output, self._ones(len(output)))

    def sample(
        self,
        logits: Tensor,
        slots: Sequence[int],
        positions: Sequence[int],
        allowed: Mapping[int, bytes] | None = None,
        runs: Sequence[list[int]] = (),
    ) -> Tensor:
        """The token after each row's position, or NOT_FINITE. `logits` is left as it is.

        allowed: some rows' masks
        runs:    the first rows verify these. What they sample is counted only by `count`, once it is accepted
        """
        rows = [self.settings[slot] for slot in slots]
        penalised = [index for index, row in enumerate(rows) if row.penalised]
        scores = logits.clone() if penalised or allowed or any(row.logit_bias for row in rows) else logits
        self._add_biases(scores, rows)
        if penalised:
            where, counted = self._indices(penalised), self._indices([slots[index] for index in penalised])
            counts = self._counts_with_drafts(counted, penalised, runs)
            scores[where] = self._penalise(scores[where], counted, counts, [rows[index] for index in penalised])
        if allowed:
            self._forbid(scores, allowed)
        if any(row.temperature for row in rows):
            scores = self._perturb(scores, rows, positions)
        token_ids = scores.argmax(dim=1)
        if penalised:
            plain = slice(bisect_left(penalised, sum(map(len, runs))), None)
            self._count(counted[plain], token_ids[where[plain]])
        return token_ids.where(logits.sum(dim=1).isfinite(), NOT_FINITE)

    def count(self, slot: int, token_ids: list[int]) -> None:
        if self.settings[slot].penalised and NOT_FINITE not in token_ids:
            self._count(self._indices([slot] * len(token_ids)), self._indices(token_ids))

    def _count(self, slots: Tensor, token_ids: Tensor) -> None:
        self._output_counts.index_put_((slots, token_ids), self._ones(len(slots)), accumulate=True)

    def _counts_with_drafts(self, slots: Tensor, rows: list[int], runs: Sequence[list[int]]) -> Tensor:
        """A run's row counts the drafts up to its own, as if they had been sampled."""
        counts = self._output_counts[slots]
        drafts = [run[1 : 1 + row] for run in runs for row in range(len(run))]
        if pairs := [(index, draft) for index, row in enumerate(rows) if row < len(drafts) for draft in drafts[row]]:
            counts.index_put_(
                tuple(map(self._indices, zip(*pairs, strict=True))), self._ones(len(pairs)), accumulate=True
            )
        return counts

    def _add_biases(self, scores: Tensor, rows: Sequence[Sampling]) -> None:
        biases = [(index, *bias) for index, row in enumerate(rows) for bias in row.logit_bias.items()]
        if biases:
            where, token_ids, amounts = zip(*biases, strict=True)
            scores[self._indices(where), self._indices(token_ids)] += self._column(amounts)[:, 0]

    def _forbid(self, scores: Tensor, allowed: Mapping[int, bytes]) -> None:
        masks = np.stack([np.frombuffer(mask, np.uint8) for mask in allowed.values()])
        bits = upload(masks, torch.uint8, self._device)[..., None] >> torch.arange(8, device=self._device).byte() & 1
        where = self._indices(list(allowed))
        scores[where] = scores[where].masked_fill_(bits.flatten(1)[:, : self._vocab] == 0, -torch.inf)

    def _penalise(self, scores: Tensor, slots: Tensor, counts: Tensor, rows: Sequence[Sampling]) -> Tensor:
        """Repetition counts the prompt too; presence and frequency count the output alone."""
        generated = counts > 0
        factor = self._column([row.repetition_penalty for row in rows]).where(generated | self._in_prompt[slots], 1.0)
        scores = torch.where(scores > 0, scores / factor, scores * factor)
        scores -= self._column([row.frequency_penalty for row in rows]) * counts
        return scores.sub_(self._column([row.presence_penalty for row in rows]) * generated)

    def _perturb(self, scores: Tensor, rows: Sequence[Sampling], positions: Sequence[int]) -> Tensor:
        """Scores whose argmax is a draw at each row's temperature; at 0 the noise vanishes."""
        temperature = self._column([row.temperature for row in rows])
        keys = [(row.seed, row.choice, position) for row, position in zip(rows, positions, strict=True)]
        noisy = gumbel_noise(keys, self._vocab, self._device).mul_(temperature).add_(scores)
        if any(row.top_k or row.top_p < 1.0 for row in rows):
            noisy.masked_fill_(scores < self._lowest_kept(scores, temperature, rows), -torch.inf)
        return noisy

    def _lowest_kept(self, scores: Tensor, temperature: Tensor, rows: Sequence[Sampling]) -> Tensor:
        """Top-k first, then top-p among those. Tokens that tie with the last are all kept."""
        top_k = self._indices([min(row.top_k or self._vocab, self._vocab) for row in rows])[:, None]
        ranked = scores.sort(dim=1, descending=True).values
        beyond = torch.arange(self._vocab, device=self._device) >= top_k
        scaled = (ranked - ranked[:, :1]).div_(temperature.clamp(min=MIN_TEMPERATURE))
        mass = scaled.masked_fill_(beyond, -torch.inf).softmax(dim=1).cumsum_(dim=1)
        # Rounding can take the sum to 1 early, so a top_p of 1 must not be compared with it.
        top_p = self._column([row.top_p if row.top_p < 1.0 else torch.inf for row in rows])
        return ranked.gather(1, (mass < top_p).sum(dim=1, keepdim=True).minimum(top_k - 1))

    def _indices(self, values: Sequence[int]) -> Tensor:
        return upload(values, torch.int64, self._device)

    def _column(self, values: Sequence[float]) -> Tensor:
        return upload(values, torch.float32, self._device)[:, None]

    def _ones(self, count: int) -> Tensor:
        return torch.ones(count, device=self._device)
