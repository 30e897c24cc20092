"""Each slot has a page table, which vLLM calls its block table.

The tables stay on the device, so a step uploads only its own tokens and new pages.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kimi_launch.kernels.common.spans import PrefillMetadata
from kimi_launch.kernels.common.upload import upload
from kimi_launch.workers.batching import gathered_together
from kimi_launch.workers.distributed.dcp import PageShares
from kimi_launch.workers.model.forward_batch import MLAPrefillMetadata
from kimi_launch.workers.spec.memory.kv_cache import RESERVED
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import PageTableUpdate


class PageTables:
    """These are the page tables of a rank that holds every page of its sequences, as ranks do without DCP.

    The host keeps a copy, from which it works out each step's `slot_mapping`.
    """

    def __init__(self, settings: EngineSettings, device: torch.device) -> None:
        self._settings = settings
        shape = (1 + settings.max_batch_size, settings.pages_for(settings.max_seq_len))
        self._tables = torch.full(shape, RESERVED, dtype=torch.int32, device=device)
        self._pages = np.full(shape, RESERVED, np.int32)  # in the scheduler's numbering

    def update(self, updates: Sequence[PageTableUpdate]) -> None:
        for slot, first, pages in updates:
            self._pages[slot, first : first + len(pages)] = pages
        self._send(self._tables, updates)

    def slot_mapping(self, slots: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Returns, as int64, the row of this rank's KV cache to which each token is written."""
        entries, offsets = np.divmod(positions, self._settings.tokens_per_block)
        rows: np.ndarray = self._pages[slots, entries].astype(np.int64) * self._settings.tokens_per_block + offsets
        return rows

    def own_lengths(self, slots: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Returns, as int32, how many of each slot's first `lengths` rows this rank holds. No length may be 0."""
        return lengths

    def window(self, slots: np.ndarray, lengths: np.ndarray, window: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Returns what a sliding window sees of each slot's first `lengths` rows.

        That is the table's entry in which the last `window` rows begin, and the number of this rank's rows from there.
        """
        tokens_per_block = self._settings.tokens_per_block
        first_entries = np.maximum(lengths - window, 0) // tokens_per_block if window else np.zeros_like(lengths)
        skipped = self._own_entries(slots, first_entries)
        return skipped, self.own_lengths(slots, lengths) - skipped * tokens_per_block

    def table(self, slots: Tensor, longest: int, first_entries: Tensor | None = None) -> Tensor:
        """Returns a block table with a row for each of `slots`, wide enough for `longest` tokens."""
        width = min(self._settings.pages_for(max(longest, 1)), self._tables.shape[1])
        if first_entries is None:
            return self._tables[:, :width].index_select(0, slots)
        entries = first_entries[:, None] + torch.arange(width, device=slots.device)
        return self._tables[slots[:, None], entries.clamp_(max=self._tables.shape[1] - 1)]

    def entries(self, slots: Tensor, longest: int) -> Tensor | None:
        """Returns `MLAMetadata.decode_entries` for that table, where an indexer cannot tell them by itself."""
        return None

    def prefill_reads(self, spans: PrefillMetadata, slots: list[int], first_row: int) -> list[MLAPrefillMetadata]:
        """Returns the metadata of each call of the MLA prefill kernel that these spans need."""
        longest = max(map(sum, zip(spans.prefix_lens, spans.lengths, strict=True)))
        return [MLAPrefillMetadata(slice(first_row, None), spans, self.table(self._upload(slots), longest))]

    def _own_entries(self, slots: np.ndarray, entries: np.ndarray) -> np.ndarray:
        """Returns how many of each slot's first `entries` pages this rank holds."""
        return entries

    def _send(self, tables: Tensor, updates: Sequence[PageTableUpdate]) -> None:
        if not updates:
            return
        width = self._tables.shape[1]
        places = np.concatenate([slot * width + first + np.arange(len(pages)) for slot, first, pages in updates])
        entries = np.concatenate([np.array(update.pages, np.int32) for update in updates])
        if len({update.slot for update in updates}) < len(updates):
            # These may overlap, and a device makes repeated writes to one entry in no set order.
            places, latest = np.unique(places[::-1], return_index=True)
            entries = entries[::-1][latest]
        if len(places):
            tables.view(-1).index_copy_(0, self._upload(places, torch.int64), self._upload(entries))

    def _upload(self, values: Any, dtype: torch.dtype = torch.int32) -> Tensor:
        return upload(values, dtype, self._tables.device)


class DCPPageTables(PageTables):
    """These are a DCP rank's page tables. They list its own pages with no gaps, so the kernel knows of no owners.

    They keep their full width, since a reused prefix may lie all at one owner. The host has the whole tables.
    """

    def __init__(self, settings: EngineSettings, device: torch.device, owner: int) -> None:
        super().__init__(settings, device)
        self._owner, self._owners = owner, settings.parallel_config.dcp_size
        slots, width = self._tables.shape
        self._owned_before = np.zeros((slots, width + 1), np.int32)  # this rank's pages, in the entries before each
        self._entries = torch.zeros_like(self._tables) if settings.model.dsa else None

    def update(self, updates: Sequence[PageTableUpdate]) -> None:
        own_updates, own_entries = [], []
        for slot, first, new_pages in updates:
            pages, end = np.array(new_pages, np.int32), first + len(new_pages)
            owned, before = pages % self._owners == self._owner, int(self._owned_before[slot, first])
            self._pages[slot, first:end] = pages
            self._owned_before[slot, first + 1 : end + 1] = before + owned.cumsum()
            own_updates.append(PageTableUpdate(slot, before, (pages[owned] // self._owners).tolist()))
            own_entries.append(PageTableUpdate(slot, before, (first + owned.nonzero()[0]).tolist()))
        self._send(self._tables, own_updates)
        if self._entries is not None:
            self._send(self._entries, own_entries)

    def entries(self, slots: Tensor, longest: int) -> Tensor | None:
        width = self._settings.pages_for(longest)
        return None if self._entries is None else self._entries[:, :width].index_select(0, slots)

    def slot_mapping(self, slots: np.ndarray, positions: np.ndarray) -> np.ndarray:
        entries, offsets = np.divmod(positions, self._settings.tokens_per_block)
        pages, owners = np.divmod(self._pages[slots, entries].astype(np.int64), self._owners)
        rows: np.ndarray = np.where(owners == self._owner, pages, RESERVED) * self._settings.tokens_per_block + offsets
        return rows

    def own_lengths(self, slots: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        entries, offsets = np.divmod(lengths - 1, self._settings.tokens_per_block)
        owns_last_page = self._pages[slots, entries] % self._owners == self._owner
        in_last_page = np.where(owns_last_page, offsets + 1, 0)
        rows: np.ndarray = self._own_entries(slots, entries) * self._settings.tokens_per_block + in_last_page
        return rows

    def prefill_reads(self, spans: PrefillMetadata, slots: list[int], first_row: int) -> list[MLAPrefillMetadata]:
        return list(self._prefills(spans, slots, first_row))

    def _own_entries(self, slots: np.ndarray, entries: np.ndarray) -> np.ndarray:
        owned: np.ndarray = self._owned_before[slots, entries]
        return owned

    def _prefills(self, spans: PrefillMetadata, slots: list[int], first_row: int) -> Iterator[MLAPrefillMetadata]:
        widths = [self._settings.pages_for(sum(span)) for span in zip(spans.prefix_lens, spans.lengths, strict=True)]
        for run in gathered_together(self._settings, widths):
            some = PrefillMetadata(spans.lengths[run], spans.prefix_lens[run], spans.device)
            rows = slice(first_row, first_row + sum(some.lengths))
            yield self._gathered(rows, some, slots[run], widths[run])
            first_row = rows.stop

    def _gathered(self, rows: slice, spans: PrefillMetadata, slots: list[int], widths: list[int]) -> MLAPrefillMetadata:
        """Plans one gather. The spans' pages travel by owner, and those of a prefix that several share travel once."""
        in_use = np.arange(max(widths)) < np.array(widths)[:, None]
        pages, owners = np.divmod(self._pages[slots, : max(widths)][in_use].astype(np.int64), self._owners)
        stride = pages.max() + 1
        distinct, places = np.unique(owners * stride + pages, return_inverse=True)
        owners, pages = np.divmod(distinct, stride)
        table = np.zeros(in_use.shape, np.int32)
        table[in_use] = places
        counts = np.bincount(owners, minlength=self._owners).tolist()
        shares = PageShares(counts, self._upload(pages[owners == self._owner]))
        return MLAPrefillMetadata(rows, spans, self._upload(table), shares)
