"""Which requests run and which wait, as far as the cache has pages and slots for them.

Requests are served in order of arrival. One is admitted only when there are pages for its whole prompt,
so a prefill never stalls part-way. When a decode then needs a page and none can be evicted, the youngest
running request is preempted; it later resumes from its last checkpoint, in whichever tier that has survived.
The oldest always goes on, since the pool holds at least one sequence of `max_seq_len`.
"""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import islice

from kimi_launch.workers.kv_cache.manager import PrefixCache
from kimi_launch.workers.kv_cache.request_blocks import Lease
from kimi_launch.workers.messages import Request
from kimi_launch.workers.scheduler.request import Sequence
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import PageGrant, StepPlan

EVICTION_LEAD_STEPS = 8  # that a page may take to reach the host, before a decode has to wait for it


@dataclass(slots=True, eq=False)
class Running:
    sequence: Sequence
    lease: Lease
    started: bool = False  # the ranks have been told of it
    plain: bool = False  # it decodes with no drafts or grammar, so most of its steps take the scheduler's short cut

    def grant_pages(self, plan: StepPlan) -> None:
        """Send the ranks whatever their page table lacks."""
        lease = self.lease
        if lease.granted < len(lease.pages):
            plan.grants.append(PageGrant(lease.slot, lease.granted, lease.pages[lease.granted :]))
            lease.granted = len(lease.pages)


class Roster:
    def __init__(self, settings: EngineSettings, cache: PrefixCache) -> None:
        self.settings = settings
        self.cache = cache
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()  # by request id, oldest first
        self.running: dict[int, Running] = {}  # by slot, oldest first
        self.starved = 0  # decodes of this step that wait for a page on its way to the host
        self.preemptions = 0
        self._refused: tuple[Sequence, int] | None = None  # with `cache.changes` then, to spare the lookup

    def submit(self, request: Request) -> None:
        self.waiting[request.id] = Sequence(request, self.settings)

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
        lease = self.cache.admit(sequence.token_ids, sequence.hasher, reuse=reuse, following=self._following_pages())
        if lease is None:
            self._refused = attempt
            return None
        self.waiting.popitem(last=False)
        self.running[lease.slot] = running = Running(sequence, lease)
        return running

    def find_page(self, running: Running) -> bool:
        """See that the sequence's last token has a page. False if it must wait for one, or had to give way."""
        lease, tiers = running.lease, self.cache.tiers
        if len(lease.token_ids) <= len(lease.pages) * self.settings.page_size:
            return True
        while True:
            tiers.reclaim(1 + self.starved)
            if tiers.pages.free:
                self.cache.add_page(lease)
                return True
            youngest = next(reversed(self.running.values()))
            if tiers.expected_pages() > self.starved or youngest.lease.restoring or self._has_abandoned_leases():
                self.starved += 1
                return False
            self._requeue(youngest)
            self.preemptions += 1
            if youngest is running:
                return False

    def extend_at_once(self, lease: Lease, tokens: int) -> bool:
        """Add pages for that many tokens, as far as that preempts nobody and waits for no transfer."""
        tiers = self.cache.tiers
        while len(lease.pages) * self.settings.page_size < tokens:
            tiers.reclaim(1 + self.starved)
            if tiers.pages.free <= self.starved:
                return False
            self.cache.add_page(lease)
        return True

    def wants_page_soon(self, running: Running, end: int) -> bool:
        room = len(running.lease.pages) * self.settings.page_size
        return room - end < EVICTION_LEAD_STEPS and room + 1 < running.sequence.length_limit

    def end_transfers(self, verdicts: dict[int, bool]) -> None:
        for transfer_id, succeeded in verdicts.items():
            self.cache.end_transfer(transfer_id, succeeded)
        for running in [each for each in reversed(self.running.values()) if each.lease.lost]:
            self._requeue(running)

    def release(self, running: Running, *, spoiled: bool = False) -> None:
        del self.running[running.lease.slot]
        self.cache.release(running.lease, spoiled=spoiled)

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
