"""A rank's side of DSpark keeps the drafter's KV cache up with the target's, and runs the drafter after a step."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kimi_launch.kernels.common.upload import upload_together
from kimi_launch.kernels.sampling import Noise
from kimi_launch.workers.batching import padded_size
from kimi_launch.workers.model.dspark import DraftKV, DSpark
from kimi_launch.workers.model.forward_batch import LayerArrays
from kimi_launch.workers.runner.cuda_graphs import Graph
from kimi_launch.workers.runner.page_tables import PageTables
from kimi_launch.workers.runner.sampling.sampler import Sampler
from kimi_launch.workers.spec.drafter_config import MIN_CONFIDENCE
from kimi_launch.workers.spec.memory.kv_cache import RESERVED
from kimi_launch.workers.spec.memory.sizing import MAX_DEFERRED_ROWS


class Anchor(NamedTuple):
    """An anchor is the token that drafts go on from. It has been sampled, and is in no cache yet."""

    slot: int
    position: int
    token_id: int


_PADDING = Anchor(RESERVED, 1, 0)


class DSparkProposer:
    """The proposer runs the DSpark draft model, by CUDA graphs where the batch fits one."""

    def __init__(self, model: DSpark, tables: PageTables, arrays: LayerArrays, sampler: Sampler) -> None:
        self._model, self._tables, self._arrays, self._sampler = model, tables, arrays, sampler
        self._settings, self._device = model.ctx.settings, model.ctx.parallel_state.device
        self._window, self._mask_token_id = model.config.mla.sliding_window, model.config.mask_token_id
        self._deferred: list[tuple[Tensor, Tensor, Tensor]] = []
        self._deferred_rows = 0
        longest = self._window + self._settings.tokens_per_block if self._window else self._settings.max_seq_len
        self.graphs = {
            size: Graph(partial(self._draft, longest, True), self.padded_arrays([], size), self._device)
            for size in reversed(self._settings.cuda_graph_batch_sizes)
        }

    def defer_context_kv(self, aux_hidden_states: Tensor, positions: Tensor, slot_mapping: Tensor) -> None:
        """Queues the context rows of accepted tokens. While nobody drafts, many steps' rows are written at once."""
        self._deferred.append((aux_hidden_states, positions, slot_mapping))
        self._deferred_rows += len(aux_hidden_states)
        if self._deferred_rows > MAX_DEFERRED_ROWS:
            self.flush_context_kv()

    @torch.inference_mode()
    def flush_context_kv(self) -> None:
        """Writes the queued rows. Call it before a page is read, copied or given to another request."""
        if deferred := self._deferred:
            aux_hidden_states, positions, slot_mapping = (
                deferred[0] if len(deferred) == 1 else map(torch.cat, zip(*deferred, strict=True))
            )
            self._model.write_context_kv(aux_hidden_states, positions, slot_mapping, self._arrays)
            self._deferred, self._deferred_rows = [], 0

    def propose(self, anchors: Sequence[Anchor]) -> dict[int, list[int]]:
        """Runs the draft model, and returns the draft token ids for each request's slot."""
        drafts, chances = self.launch(anchors).cpu().numpy().swapaxes(0, 1)
        lengths = (chances.cumprod(axis=1) >= MIN_CONFIDENCE).sum(axis=1)
        rows = zip(anchors, drafts.astype(int).tolist(), lengths.tolist(), strict=True)
        return {anchor.slot: token_ids[:length] for anchor, token_ids, length in rows}

    @torch.inference_mode()
    def launch(self, anchors: Sequence[Anchor]) -> Tensor:
        """Returns FP64 [anchors, 2, K]: the drafts, and the chance of each. Nothing is read from the device."""
        self.flush_context_kv()
        size = padded_size(self._settings, self._settings.cuda_graph_batch_sizes, len(anchors))
        arrays = self.padded_arrays(anchors, size or len(anchors))
        if size:
            self.graphs[size].inputs.fill(arrays)
            return self.graphs[size].run()[: len(anchors)]
        *_, seq_lens, temperatures, _ = arrays
        return self._draft(int(seq_lens.max()), bool(temperatures.any()), upload_together(arrays, self._device))

    def padded_arrays(self, anchors: Sequence[Anchor], size: int) -> list[np.ndarray]:
        slots, starts, token_ids = np.array([*anchors, *[_PADDING] * (size - len(anchors))], np.int32).T.copy()
        block = np.full((size, self._settings.max_draft_len), self._mask_token_id, np.int64)
        block[:, 0] = token_ids
        positions = starts[:, None] + np.arange(self._settings.max_draft_len)
        # The target's own noise, so that two close distributions draw the same token.
        noise = self._sampler.noise(slots, positions.T.copy())
        return [block, positions, slots, *self._tables.window(slots, starts, self._window), *noise]

    def _draft(self, longest: int, noisy: bool, inputs: list[Tensor]) -> Tensor:
        block, positions, slots, first_entries, seq_lens, temperatures, keys = inputs
        table = self._tables.table(slots, longest, first_entries if self._window else None)
        noise = [Noise(temperatures, row) if noisy else None for row in keys]
        drafts, chances = self._model.draft(block, positions, DraftKV(self._arrays, table, seq_lens), noise)
        return torch.stack([drafts.double(), chances.double()], dim=1)
