"""Each slot's page table. They stay on the device, so a step uploads only its own tokens and new pages."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kimi_launch.kernels.spans import Spans
from kimi_launch.kernels.upload import upload
from kimi_launch.workers.engine.plan import PageGrant
from kimi_launch.workers.model.batch import LayerArrays, PageAccess, PrefillRead
from kimi_launch.workers.spec.cache import RESERVED
from kimi_launch.workers.spec.settings import EngineSettings


class Column(NamedTuple):
    """A number for each of a step's tokens, or for each of its spans."""

    host: list[int]
    device: Tensor  # int32


class Placement(NamedTuple):
    """Where a step's tokens stand in their sequences. Several decodes may share a slot."""

    slots: Column
    positions: Column
    decodes: int
    spans: Spans | None
    span_slots: Column


class PageTables:
    """For a rank that holds every page of its replica."""

    def __init__(self, settings: EngineSettings, arrays: LayerArrays, device: torch.device) -> None:
        self._settings = settings
        self._arrays = arrays
        shape = (1 + settings.max_batch_size, settings.pages_for(settings.max_seq_len))
        self._tables = torch.full(shape, RESERVED, dtype=torch.int32, device=device)

    def record(self, grants: Sequence[PageGrant]) -> None:
        # Grants may overlap, and a device makes repeated writes to one entry in no set order.
        latest = {(slot, entry): page for slot, first, pages in grants for entry, page in enumerate(pages, first)}
        if latest:
            slots, entries, pages = self._upload([*zip(*latest, strict=True), list(latest.values())])
            self._tables[slots, entries] = pages

    def access(self, step: Placement) -> PageAccess:
        page_size, slots, positions = self._settings.page_size, step.slots.device, step.positions.device
        longest = max(step.positions.host[: step.decodes], default=0) + 1
        prefills = []
        if step.spans:
            table = self._rows(step.span_slots.device, max(step.positions.host[step.decodes :]) + 1)
            prefills.append(PrefillRead(slice(step.decodes, None), step.spans, table))
        return PageAccess(
            self._arrays,
            new_rows=self._tables[slots, positions // page_size].long() * page_size + positions % page_size,
            decode_table=self._rows(slots[: step.decodes], longest),
            decode_lengths=positions[: step.decodes] + 1,
            prefills=prefills,
        )

    def context(self, slots: list[int], lengths: list[int], window: int | None) -> tuple[Tensor, Tensor]:
        """A table and lengths for each slot's first `lengths` rows, from the page in which the last `window` begin."""
        page_size = self._settings.page_size
        skipped = [max(length - window, 0) // page_size if window else 0 for length in lengths]
        skipped, lengths = self._own_part(slots, skipped, lengths)
        visible = [length - pages * page_size for pages, length in zip(skipped, lengths, strict=True)]
        slot_tensor, first_entries, length_tensor = self._upload([slots, skipped, visible])
        if not any(skipped):
            return self._rows(slot_tensor, max(*visible, 1)), length_tensor
        entries = first_entries[:, None] + torch.arange(
            self._settings.pages_for(max(*visible, 1)), device=slot_tensor.device
        )
        return self._tables[slot_tensor[:, None], entries.clamp_(max=self._tables.shape[1] - 1)], length_tensor

    def _own_part(self, slots: list[int], pages: list[int], lengths: list[int]) -> tuple[list[int], list[int]]:
        """How many of each slot's first `pages`, and of its first `lengths` rows, this rank holds."""
        return pages, lengths

    def _rows(self, slots: Tensor, longest: int) -> Tensor:
        return self._tables[:, : self._settings.pages_for(longest)].index_select(0, slots)

    def _upload(self, values: Any, dtype: torch.dtype = torch.int32) -> Tensor:
        return upload(values, dtype, self._tables.device)
