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
from kimi_launch.workers.runner.slot_states import SlotStates
from kimi_launch.workers.spec.drafter_config import MIN_CONFIDENCE
from kimi_launch.workers.spec.memory.kv_cache import RESERVED
from kimi_launch.workers.spec.memory.sizing import MAX_DEFERRED_ROWS
from kimi_launch.workers.step import SchedulerOutput


class Anchor(NamedTuple):
    """An anchor is the token that drafts go on from. It has been sampled, and is in no cache yet."""

    slot: int
    position: int  # if no drafts have been accepted that the host has yet to hear of
    slack: int = 0  # the number of such drafts


class Proposals(NamedTuple):
    """These are the results of one run of the draft model."""

    slots: list[int]
    values: Tensor  # FP64 [slots, 2, K]: the drafts, and the chance of each

    def read(self) -> tuple[dict[int, list[int]], dict[int, int]]:
        """Returns each slot's drafts, and how many of them are likely enough to be worth verifying."""
        drafts, chances = self.values.cpu().numpy().swapaxes(0, 1)
        lengths = (chances.cumprod(axis=1) >= MIN_CONFIDENCE).sum(axis=1)
        return dict(zip(self.slots, drafts.astype(int).tolist(), strict=True)), dict(
            zip(self.slots, lengths.tolist(), strict=True)
        )


_PADDING = Anchor(RESERVED, 1)


def anchors_of(plan: SchedulerOutput) -> list[Anchor]:
    anchors = [Anchor(run.slot, run.prefix_len + 1, run.slack + len(run.token_ids) - 1) for run in plan.verifies]
    anchors += [Anchor(slot, at + 1) for slot, at in zip(plan.decode_slots, plan.decode_positions, strict=True)]
    anchors += [Anchor(each.slot, each.prefix_len + len(each.token_ids)) for each in plan.prefills if each.samples]
    proposing = set(plan.proposing)
    return [anchor for anchor in anchors if anchor.slot in proposing]


class DSparkProposer:
    """The proposer runs the DSpark draft model, by CUDA graphs where the batch fits one."""

    def __init__(
        self, model: DSpark, tables: PageTables, arrays: LayerArrays, sampler: Sampler, states: SlotStates
    ) -> None:
        self._states = states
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
        """Queues a step's context rows. While nobody drafts, many steps' rows are written at once."""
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

    @torch.inference_mode()
    def propose(self, anchors: Sequence[Anchor]) -> Proposals:
        """Queues the draft model, which leaves its drafts in the slots for the next step."""
        self.flush_context_kv()
        size = padded_size(self._settings, self._settings.cuda_graph_batch_sizes, len(anchors))
        arrays = self.padded_arrays(anchors, size or len(anchors))
        *_, seq_lens, temperatures, _ = arrays
        longest, noisy = int(seq_lens.max()) + max(anchor.slack for anchor in anchors), bool(temperatures.any())
        if size:
            self.graphs[size].inputs.fill(arrays)
        inputs = self.graphs[size].inputs.tensors if size else upload_together(arrays, self._device)
        self._complete(anchors, noisy, inputs)
        values = (self.graphs[size].run() if size else self._draft(longest, noisy, inputs))[: len(anchors)]
        self._states.store_drafts(inputs[2][: len(anchors)], values[:, 0])
        if values.is_cpu:  # A GPU copies them to the host at once. Here the next tape might run before they are read.
            values = values.clone()
        return Proposals([anchor.slot for anchor in anchors], values)

    def padded_arrays(self, anchors: Sequence[Anchor], size: int) -> list[np.ndarray]:
        """Returns the draft model's inputs, but for the anchors' tokens and offsets, which only the device knows."""
        slots, starts, _ = np.array([*anchors, *[_PADDING] * (size - len(anchors))], np.int32).T.copy()
        block = np.full((size, self._settings.max_draft_len), self._mask_token_id, np.int64)
        positions = starts[:, None] + np.arange(self._settings.max_draft_len)
        # The target's own noise, so that two close distributions draw the same token.
        noise = self._sampler.noise(slots, positions.T.copy())
        return [block, positions, slots.astype(np.int64), *self._tables.window(slots, starts, self._window), *noise]

    def _complete(self, anchors: Sequence[Anchor], noisy: bool, inputs: list[Tensor]) -> None:
        block, positions, slots, first_entries, seq_lens, _, keys = inputs
        block[: len(anchors), 0] = self._states.newest_tokens(slots[: len(anchors)])
        if not any(anchor.slack for anchor in anchors):
            return
        offsets = self._states.offsets(*np.array(anchors).T.copy())
        positions[: len(anchors)].add_(offsets.values[:, None])
        skipped, lengths = self._tables.window(offsets.slots, offsets.candidates, self._window)
        offsets.pick(lengths, seq_lens)
        if self._window:
            offsets.pick(skipped, first_entries)
        if noisy:
            places = np.arange(self._settings.max_draft_len)[:, None, None]
            offsets.pick(self._sampler.noise(offsets.slots, offsets.candidates + places)[1], keys)

    def _draft(self, longest: int, noisy: bool, inputs: list[Tensor]) -> Tensor:
        block, positions, slots, first_entries, seq_lens, temperatures, keys = inputs
        table = self._tables.table(slots, longest, first_entries if self._window else None)
        noise = [Noise(temperatures, row) if noisy else None for row in keys]
        drafts, chances = self._model.draft(block, positions, DraftKV(self._arrays, table, seq_lens), noise)
        values = chances.new_empty(len(block), 2, block.shape[1], dtype=torch.float64)
        values[:, 0], values[:, 1] = drafts, chances
        return values
