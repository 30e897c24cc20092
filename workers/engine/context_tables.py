"""Page tables under decode context parallelism, where a rank holds only the pages that it owns."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from kimi_launch.kernels.spans import Spans
from kimi_launch.workers.engine.page_tables import PageTables, Placement
from kimi_launch.workers.engine.plan import PageGrant
from kimi_launch.workers.model.batch import LayerArrays, PageAccess, PrefillRead
from kimi_launch.workers.parallel.context import PageShares
from kimi_launch.workers.spec.cache import RESERVED
from kimi_launch.workers.spec.settings import EngineSettings


class ContextPageTables(PageTables):
    """The device's tables list the rank's own pages with no gaps, so the decode kernel needs no notion of owners.

    They keep their full width, since a reused prefix may lie all at one owner. The host has the whole tables.
    """

    def __init__(self, settings: EngineSettings, arrays: LayerArrays, device: torch.device, owner: int) -> None:
        super().__init__(settings, arrays, device)
        self._owner, self._owners = owner, settings.layout.context_ranks
        slots, width = self._tables.shape
        self._pages = np.full((slots, width), RESERVED, np.int32)  # in the replica's numbering
        self._owned_before = np.zeros((slots, width + 1), np.int32)  # this rank's pages, in the entries before each

    def record(self, grants: Sequence[PageGrant]) -> None:
        own_grants = []
        for slot, first, granted in grants:
            pages, end = np.array(granted, np.int32), first + len(granted)
            owned, before = pages % self._owners == self._owner, int(self._owned_before[slot, first])
            self._pages[slot, first:end] = pages
            self._owned_before[slot, first + 1 : end + 1] = before + owned.cumsum()
            own_grants.append(PageGrant(slot, before, (pages[owned] // self._owners).tolist()))
        super().record(own_grants)

    def access(self, step: Placement) -> PageAccess:
        page_size, slots = self._settings.page_size, np.array(step.slots.host, np.int64)
        entries, offsets = np.divmod(np.array(step.positions.host, np.int64), page_size)
        pages, owners = np.divmod(self._pages[slots, entries], self._owners)
        owned = owners == self._owner
        lengths = self._rows_up_to(slots[: step.decodes], entries[: step.decodes], offsets[: step.decodes])
        return PageAccess(
            self._arrays,
            new_rows=self._upload(np.where(owned, pages, RESERVED).astype(np.int64) * page_size + offsets, torch.int64),
            decode_table=self._rows(step.slots.device[: step.decodes], int(lengths.max(initial=1))),
            decode_lengths=self._upload(lengths),
            prefills=list(self._prefills(step.spans, step.span_slots.host, step.decodes)) if step.spans else [],
        )

    def _own_part(self, slots: list[int], pages: list[int], lengths: list[int]) -> tuple[list[int], list[int]]:
        rows = self._rows_up_to(np.array(slots), *np.divmod(np.array(lengths) - 1, self._settings.page_size))
        return self._owned_before[slots, pages].tolist(), rows.tolist()

    def _rows_up_to(self, slots: np.ndarray, entries: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """This rank's, with the row at that offset of that entry."""
        owned = self._pages[slots, entries] % self._owners == self._owner
        rows: np.ndarray = self._owned_before[slots, entries] * self._settings.page_size + owned * (offsets + 1)
        return rows

    def _prefills(self, spans: Spans, slots: list[int], first_row: int) -> Iterator[PrefillRead]:
        widths = [self._settings.pages_for(sum(span)) for span in zip(spans.pasts, spans.lengths, strict=True)]
        # No more pages are gathered at a time than the longest sequence has.
        for run in _runs(widths, capacity=self._pages.shape[1]):
            some = Spans(spans.lengths[run], spans.pasts[run], spans.device)
            rows = slice(first_row, first_row + sum(some.lengths))
            yield self._gathered(rows, some, slots[run], widths[run])
            first_row = rows.stop

    def _gathered(self, rows: slice, spans: Spans, slots: list[int], widths: list[int]) -> PrefillRead:
        """The spans' pages travel by owner, and those of a prefix that several share travel once."""
        in_use = np.arange(max(widths)) < np.array(widths)[:, None]
        pages, owners = np.divmod(self._pages[slots, : max(widths)][in_use].astype(np.int64), self._owners)
        stride = pages.max() + 1
        distinct, places = np.unique(owners * stride + pages, return_inverse=True)
        owners, pages = np.divmod(distinct, stride)
        table = np.zeros(in_use.shape, np.int32)
        table[in_use] = places
        counts = np.bincount(owners, minlength=self._owners).tolist()
        shares = PageShares(counts, self._upload(pages[owners == self._owner]))
        return PrefillRead(rows, spans, self._upload(table), shares)


def _runs(sizes: list[int], capacity: int) -> Iterator[slice]:
    """Cut `sizes`, none above `capacity`, into runs whose sums are not above it either."""
    first = total = 0
    for index, size in enumerate(sizes):
        if total + size > capacity:
            yield slice(first, index)
            first, total = index, 0
        total += size
    yield slice(first, len(sizes))
