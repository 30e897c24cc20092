"""Which requests run and which wait, as far as the cache has pages and slots for them.

Requests are served in order of arrival. One is admitted only when there are pages for its whole prompt,
so a prefill never stalls part-way. When a decode then needs a page and none can be evicted, the youngest
running request is preempted; it later resumes from its last checkpoint, in whichever tier that has survived.
The oldest always goes on, since the pool holds at least one sequence of `max_seq_len`.
"""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import islice

from kimi_launch.workers.kv_cache.manager import KVCacheManager
from kimi_launch.workers.kv_cache.request_blocks import RequestBlocks
from kimi_launch.workers.messages import Request
from kimi_launch.workers.scheduler.request import RequestState
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import PageTableUpdate, SchedulerOutput

EVICTION_LEAD_STEPS = 8  # that a page may take to reach the host, before a decode has to wait for it


@dataclass(slots=True, eq=False)
class Running:
    sequence: RequestState
    request_blocks: RequestBlocks
    started: bool = False  # the ranks have been told of it
    plain: bool = False  # it decodes with no drafts or grammar, so most of its steps take the scheduler's short cut

    def grant_pages(self, plan: SchedulerOutput) -> None:
        """Send the ranks whatever their page table lacks."""
        request_blocks = self.request_blocks
        if request_blocks.num_synced_pages < len(request_blocks.pages):
            plan.page_table_updates.append(
                PageTableUpdate(
                    request_blocks.slot,
                    request_blocks.num_synced_pages,
                    request_blocks.pages[request_blocks.num_synced_pages :],
                )
            )
            request_blocks.num_synced_pages = len(request_blocks.pages)


class Roster:
    def __init__(self, settings: EngineSettings, cache: KVCacheManager) -> None:
        self.settings = settings
        self.cache = cache
        self.waiting: OrderedDict[int, RequestState] = OrderedDict()  # by request id, oldest first
        self.running: dict[int, Running] = {}  # by slot, oldest first
        self.starved = 0  # decodes of this step that wait for a page on its way to the host
        self.preemptions = 0
        self._refused: tuple[RequestState, int] | None = None  # with `cache.changes` then, to spare the lookup

    def submit(self, request: Request) -> None:
        self.waiting[request.id] = RequestState(request, self.settings)

    def cancel(self, request_id: int) -> None:
        if self.waiting.pop(request_id, None) is None:
            for running in [each for each in self.running.values() if each.sequence.request.id == request_id]:
                self.release(running)

    def may_admit(self) -> bool:
        sequence = next(iter(self.waiting.values()), None)
        return bool(sequence and self.cache.slots.free) and self._refused != (sequence, self.cache.changes)

    def admit(self) -> Running | None:
        if not self.may_admit():
            return None
        sequence = next(iter(self.waiting.values()))
        attempt = sequence, self.cache.changes
        reuse = sequence.prompt_logprobs is None
        request_blocks = self.cache.admit(
            sequence.token_ids, sequence.hasher, reuse=reuse, following=self._following_pages()
        )
        if request_blocks is None:
            self._refused = attempt
            return None
        self.waiting.popitem(last=False)
        self.running[request_blocks.slot] = running = Running(sequence, request_blocks)
        return running

    def find_page(self, running: Running) -> bool:
        """See that the sequence's last token has a page. False if it must wait for one, or had to give way."""
        request_blocks, tiers = running.request_blocks, self.cache.block_pool
        if len(request_blocks.token_ids) <= len(request_blocks.pages) * self.settings.tokens_per_block:
            return True
        while True:
            tiers.reclaim(1 + self.starved)
            if tiers.pages.free:
                self.cache.add_page(request_blocks)
                return True
            youngest = next(reversed(self.running.values()))
            if (
                tiers.expected_pages() > self.starved
                or youngest.request_blocks.restoring
                or self._has_abandoned_leases()
            ):
                self.starved += 1
                return False
            self._requeue(youngest)
            self.preemptions += 1
            if youngest is running:
                return False

    def extend_at_once(self, request_blocks: RequestBlocks, tokens: int) -> bool:
        """Add pages for that many tokens, as far as that preempts nobody and waits for no transfer."""
        tiers = self.cache.block_pool
        while len(request_blocks.pages) * self.settings.tokens_per_block < tokens:
            tiers.reclaim(1 + self.starved)
            if tiers.pages.free <= self.starved:
                return False
            self.cache.add_page(request_blocks)
        return True

    def wants_page_soon(self, running: Running, end: int) -> bool:
        room = len(running.request_blocks.pages) * self.settings.tokens_per_block
        return room - end < EVICTION_LEAD_STEPS and room + 1 < running.sequence.length_limit

    def end_transfers(self, verdicts: dict[int, bool]) -> None:
        for transfer_id, succeeded in verdicts.items():
            self.cache.end_transfer(transfer_id, succeeded)
        for running in [each for each in reversed(self.running.values()) if each.request_blocks.lost]:
            self._requeue(running)

    def release(self, running: Running, *, spoiled: bool = False) -> None:
        del self.running[running.request_blocks.slot]
        self.cache.release(running.request_blocks, spoiled=spoiled)

    def _following_pages(self) -> int:
        """For the requests that could start in the same step as the first in the queue."""
        tokens = pages = 0
        for sequence in islice(self.waiting.values(), self.cache.slots.free):
            if tokens >= self.settings.max_num_tokens:
                break
            pages += self.settings.pages_for(len(sequence.token_ids)) if tokens else 0
            tokens += len(sequence.token_ids)
        return min(pages, self.settings.pages_for(self.settings.max_num_tokens))

    def _has_abandoned_leases(self) -> bool:
        """Cancelled in mid-transfer: their pages are about to come free."""
        return self.cache.slots.used > len(self.running)

    def _requeue(self, running: Running) -> None:
        sequence = running.sequence
        self.release(running)
        if sequence.prompt_logprobs:
            sequence.prompt_logprobs = []
        self.waiting[sequence.request.id] = sequence
        self.waiting.move_to_end(sequence.request.id, last=False)
