"""The sampler turns this rank's logits into tokens: it applies biases, penalties and masks, and then draws."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_launch.kernels.common.upload import upload, upload_together
from kimi_launch.kernels.sampling import Noise, TopKTopP
from kimi_launch.kernels.sampling.noise import noise_keys, stream_of
from kimi_launch.workers.messages import SamplingParams
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.layers.embedding import VocabShard
from kimi_launch.workers.runner.sampling.logit_bias import LogitBias
from kimi_launch.workers.runner.sampling.min_tokens import HeldBack, MinTokens
from kimi_launch.workers.runner.sampling.penalties import Penalties
from kimi_launch.workers.runner.slot_states import PositionOffsets, SpecDecodeMetadata
from kimi_launch.workers.step import NOT_FINITE, NewRequestData

# A slot's sampling parameters form one record, so that a step picks those of all its rows at once.
_SLOT = np.dtype(
    [
        ("stream", np.int64),
        ("temperature", np.float32),
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("min_p_gap", np.float32),  # how far below its row's best a score may lie; infinite without min-p
        ("limited", bool),  # by top-k or top-p
        ("adjusted", bool),  # by penalties, a logit bias, min-p or `min_tokens`
        ("num_top_logprobs", np.int32),  # -1: no log-probabilities
    ],
    align=True,
)


class Drawn(NamedTuple):
    """These are a graph's logits, and the tokens that it drew from them by temperature alone."""

    logits: Tensor
    token_ids: Tensor


class Sampler:
    """The sampler holds each slot's `SamplingParams`, by which it decides on the host which of its stages run."""

    def __init__(self, ctx: ModelContext) -> None:
        slots, self._device = ctx.settings.max_batch_size, ctx.parallel_state.device
        self.vocab_shard = VocabShard(ctx)
        self._params = [SamplingParams()] * (1 + slots)
        self._slots = np.full(1 + slots, self._slot_record(SamplingParams()))
        self._penalties = Penalties(slots, self.vocab_shard.size, self.vocab_shard.ids, self._device)
        self._logit_bias = LogitBias(slots, self.vocab_shard.ids, self._device)
        self._min_tokens = MinTokens(self.vocab_shard.size)

    @torch.inference_mode()
    def add_request(self, new_request: NewRequestData) -> None:
        self._params[new_request.slot] = new_request.sampling
        delays_stop = bool(new_request.min_length and new_request.stop_ids)
        self._slots[new_request.slot] = self._slot_record(new_request.sampling, delays_stop=delays_stop)
        self._min_tokens.start(new_request.slot, new_request.min_length, new_request.stop_ids)
        if new_request.sampling.logit_bias:
            self._logit_bias.start(new_request.slot, new_request.sampling.logit_bias)
        if new_request.sampling.penalised:
            self._penalties.start(new_request.slot, new_request.prompt, new_request.output)

    def num_top_logprobs(self, slots: np.ndarray) -> dict[int, int]:
        """Returns the number of top log-probabilities for each row that reports log-probabilities."""
        wanted = self._slots["num_top_logprobs"][slots]
        return {row: int(wanted[row]) for row in (wanted >= 0).nonzero()[0].tolist()}

    def noise(self, slots: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the fields of `Noise`, on the host."""
        temperature = self._slots["temperature"][slots]
        if not temperature.any():
            return temperature, np.zeros(np.broadcast_shapes(slots.shape, positions.shape), np.int64)
        return temperature, noise_keys(self._slots["stream"][slots], positions)

    def offset_keys(self, offsets: PositionOffsets, keys: Tensor) -> None:
        """Gives the first rows the keys of their true positions."""
        if self._slots["temperature"][offsets.slots].any():
            offsets.pick(self.noise(offsets.slots, offsets.candidates)[1], keys)

    def draw(self, logits: Tensor, noise: Noise) -> Drawn:
        """Samples as if no row had more than a temperature. It reads nothing on the host, so a graph can capture it."""
        return Drawn(logits, self.vocab_shard.pick(logits, noise, None, failed=NOT_FINITE))

    def needs_only_noise(self, slots: np.ndarray) -> bool:
        """Tells whether `draw` gives these slots the tokens that `sample` does, if no grammar masks them."""
        records = self._slots[slots]
        return not (records["adjusted"] | records["limited"]).any()

    def sample(
        self,
        logits: Tensor,
        slots: np.ndarray,
        positions: np.ndarray,
        allowed: Mapping[int, bytes] | None = None,
        spec: SpecDecodeMetadata | None = None,
    ) -> Tensor:
        """Returns the token after each row's position, or NOT_FINITE. `logits` is left as it is.

        allowed: the grammar bitmasks of the rows that have one
        spec:    the first rows verify these runs. What they sample is counted only by `count_kept`
        """
        adjusted, offsets = self._slots["adjusted"][slots].nonzero()[0].tolist(), spec.offsets if spec else None
        scores = logits.clone() if adjusted or allowed else logits
        own, uncounted = scores[:, self.vocab_shard.columns], []
        if biased := [row for row in adjusted if self._params[slots[row]].logit_bias]:
            self._logit_bias.add(own, biased, slots)
        if penalised := [row for row in adjusted if self._params[slots[row]].penalised]:
            uncounted = self._penalise(own, penalised, slots, spec)
        if allowed:
            self._forbid(own, allowed)
        if adjusted:
            self._hold_back_stop_ids(own, self._min_tokens.masks(allowed or {}, adjusted, slots, positions), offsets)
            self._apply_min_p(scores, slots)
        token_ids = self.vocab_shard.pick(scores, *self._draw_settings(slots, positions, offsets), failed=NOT_FINITE)
        if uncounted:
            self._penalties.count(slots[uncounted].tolist(), token_ids[self._indices(uncounted)].clamp_(min=0))
        return token_ids

    def count_kept(self, spec: SpecDecodeMetadata, samples: Tensor, num_kept: Tensor) -> None:
        """Counts the samples that stand, of each verified run, towards its penalties."""
        if any(penalised := [self._params[run.slot].penalised for run in spec.runs]):
            of_run, places = spec.rows()
            rows = np.array(penalised)[of_run].nonzero()[0]
            where, runs, place = upload([rows, of_run[rows], places[rows]], torch.int64, self._device)
            slots = [spec.runs[run].slot for run in of_run[rows]]
            self._penalties.count(slots, samples[where].clamp_(min=0), (place < num_kept[runs]).float())

    def _penalise(
        self, scores: Tensor, rows: list[int], slots: np.ndarray, spec: SpecDecodeMetadata | None
    ) -> list[int]:
        """Applies the rows' penalties, and returns those of the rows that verify nothing."""
        places = spec.rows()[1].tolist() if spec else []
        verified, drafts = rows[: bisect_left(rows, len(places))], None
        if spec and (pairs := [(at, row - back) for at, row in enumerate(verified) for back in range(places[row])]):
            counting, sources = upload(list(zip(*pairs, strict=True)), torch.int64, self._device)
            drafts = counting, spec.token_ids[sources]
        where, settings = self._indices(rows), [self._params[slot] for slot in slots[rows]]
        scores[where] = self._penalties.apply(scores[where], slots[rows].tolist(), settings, drafts)
        return rows[len(verified) :]

    def _hold_back_stop_ids(self, scores: Tensor, held: dict[int, HeldBack], offsets: PositionOffsets | None) -> None:
        if not held:
            return
        applies = None
        if offsets:  # A row that lies further on than the host knows may have reached `min_tokens`.
            of_rows = F.pad(offsets.values, (0, len(scores) - len(offsets.values)))[self._indices(list(held))]
            applies = of_rows < self._indices([each.num_tokens for each in held.values()])
        self._forbid(scores, {row: each.mask for row, each in held.items()}, applies)

    def _slot_record(self, sampling: SamplingParams, *, delays_stop: bool = False) -> np.ndarray:
        vocab = self.vocab_shard.size
        top_k, top_p, min_p = min(sampling.top_k or vocab, vocab), sampling.top_p, sampling.min_p
        if not sampling.temperature:  # the likeliest token is within any limit
            top_k, top_p, min_p = vocab, 1.0, 0.0
        min_p_gap = -sampling.temperature * math.log(min_p) if min_p else math.inf
        limited = top_k < vocab or top_p < 1.0
        adjusted = sampling.penalised or bool(sampling.logit_bias or min_p) or delays_stop
        stream = stream_of(sampling.seed, sampling.choice) if sampling.temperature else 0
        num_top_logprobs = -1 if sampling.logprobs is None else sampling.logprobs
        record = stream, sampling.temperature, top_k, top_p, min_p_gap, limited, adjusted, num_top_logprobs
        return np.array(record, _SLOT)

    def _draw_settings(
        self, slots: np.ndarray, positions: np.ndarray, offsets: PositionOffsets | None
    ) -> tuple[Noise | None, TopKTopP | None]:
        if not self._slots["temperature"][slots].any():
            return None, None
        limited = self._slots["limited"][slots].any()
        limits = [self._slots[name][slots] for name in TopKTopP._fields] if limited else []
        temperature, keys, *uploaded = upload_together([*self.noise(slots, positions), *limits], self._device)
        if offsets:
            self.offset_keys(offsets, keys)
        return Noise(temperature, keys), TopKTopP(*uploaded) if limited else None

    def _forbid(self, scores: Tensor, allowed: Mapping[int, bytes], applies: Tensor | None = None) -> None:
        ids = self.vocab_shard.ids
        masks = np.stack(
            [np.frombuffer(mask, np.uint8)[ids.start // 8 : -(-ids.stop // 8)] for mask in allowed.values()]
        )
        bits = upload(masks, torch.uint8, self._device)[..., None] >> torch.arange(8, device=self._device).byte() & 1
        forbidden = bits.flatten(1).narrow(1, ids.start % 8, scores.shape[1]) == 0
        if applies is not None:
            forbidden &= applies[:, None]
        # Added, and not filled in, so that a NaN among the forbidden still shows.
        scores.index_add_(0, self._indices(list(allowed)), torch.where(forbidden, -torch.inf, 0.0))

    def _apply_min_p(self, scores: Tensor, slots: np.ndarray) -> None:
        """Forbids the tokens below min-p before the draw, whose top-p is thus a share of what is left."""
        gaps = self._slots["min_p_gap"][slots]
        if np.isfinite(gaps).any():
            floors = self.vocab_shard.peaks(scores) - upload(gaps[:, None], torch.float32, self._device)
            scores.masked_fill_(scores < floors, -torch.inf)

    def _indices(self, values: Sequence[int]) -> Tensor:
        return upload(values, torch.int64, self._device)
