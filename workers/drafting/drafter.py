"""A rank's side of DSpark: keeps its context rows up with the target's, and runs it after a step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_launch.kernels.upload import upload
from kimi_launch.workers.drafting.dspark import Context, DSpark
from kimi_launch.workers.engine.messages import Sampling
from kimi_launch.workers.engine.noise import gumbel_noise
from kimi_launch.workers.engine.page_tables import PageTables
from kimi_launch.workers.model.batch import LayerArrays
from kimi_launch.workers.spec.memory import MAX_DEFERRED_ROWS

MIN_CONFIDENCE = 0.1  # that a draft and all before it are accepted, below which its row is not worth verifying


class Anchor(NamedTuple):
    """A token that has been sampled and is in no cache yet."""

    slot: int
    position: int
    token_id: int
    sampling: Sampling


class Drafter:
    def __init__(self, model: DSpark, tables: PageTables, arrays: LayerArrays, length: int) -> None:
        self.model = model
        self._tables = tables
        self._arrays = arrays
        self._length = length
        self._deferred: list[tuple[Tensor, Tensor, Tensor]] = []
        self._deferred_rows = 0

    def note(self, tapped: Tensor, positions: Tensor, places: Tensor) -> None:
        """Of tokens that were kept. While nobody drafts, many steps' rows are written at the cost of one's."""
        self._deferred.append((tapped, positions, places))
        self._deferred_rows += len(tapped)
        if self._deferred_rows > MAX_DEFERRED_ROWS:
            self.write_rows()

    @torch.inference_mode()
    def write_rows(self) -> None:
        """Due before a page is read, copied or given to another request."""
        if deferred := self._deferred:
            tapped, positions, places = (
                deferred[0] if len(deferred) == 1 else map(torch.cat, zip(*deferred, strict=True))
            )
            self.model.remember(tapped, positions, self._arrays, places)
            self._deferred, self._deferred_rows = [], 0

    def propose(self, anchors: Sequence[Anchor]) -> dict[int, list[int]]:
        """By slot."""
        drafts, lengths = self.launch(anchors)
        rows = zip(anchors, drafts.tolist(), lengths.tolist(), strict=True)
        return {anchor.slot: token_ids[:length] for anchor, token_ids, length in rows}

    @torch.inference_mode()
    def launch(self, anchors: Sequence[Anchor]) -> tuple[Tensor, Tensor]:
        """Each anchor's drafts, and how many are worth verifying. Nothing is read from the device."""
        self.write_rows()
        config, device = self.model.config, self.model.final_norm.device
        token_ids = [[anchor.token_id] + [config.mask_id] * (self._length - 1) for anchor in anchors]
        positions = [list(range(anchor.position, anchor.position + self._length)) for anchor in anchors]
        seen = self._tables.context(
            [each.slot for each in anchors], [each.position for each in anchors], config.mla.window
        )
        block, block_positions = upload([token_ids, positions], torch.int64, device)
        drafts, chances = self.model.draft(block, block_positions, Context(self._arrays, *seen), self._noise(anchors))
        return drafts, (chances.cumprod(dim=1) >= MIN_CONFIDENCE).sum(dim=1)

    def _noise(self, anchors: Sequence[Anchor]) -> Tensor | None:
        """The target's own, so that two close distributions draw the same token."""
        if not any(anchor.sampling.temperature for anchor in anchors):
            return None
        device = self.model.final_norm.device
        keys = [
            (anchor.sampling.seed, anchor.sampling.choice, anchor.position + row)
            for anchor in anchors
            for row in range(self._length)
        ]
        noise = gumbel_noise(keys, self.model.config.vocab, device).view(len(anchors), self._length, -1)
        return noise.mul_(upload([each.sampling.temperature for each in anchors], torch.float32, device)[:, None, None])
