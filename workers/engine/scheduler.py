"""Continuous batching: which tokens run in each step, and who holds which pages and slots.

Requests are served in order of arrival. One is admitted only when there are pages for its whole prompt,
so a prefill never stalls part-way. When a decode then needs a page and none is free, the youngest running
request gives up its cache and is recomputed later. The oldest always goes on, since the pool holds at
least one sequence of `max_seq_len`.
"""

from collections import OrderedDict

from kimi_launch.workers.cache.free_list import FreeList
from kimi_launch.workers.cache.page_pool import PagePool
from kimi_launch.workers.engine.messages import Load, Output, Request
from kimi_launch.workers.engine.plan import Admission, PageGrant, Prefill, Sampled, StepPlan
from kimi_launch.workers.engine.sequence import Sequence
from kimi_launch.workers.spec.cache import unit_bytes
from kimi_launch.workers.spec.settings import EngineSettings


class Scheduler:
    def __init__(self, settings: EngineSettings, pages: int) -> None:
        self.settings = settings
        self.pages = PagePool(pages, settings.layout.context_ranks)
        self.slots = FreeList(settings.max_batch_size)
        self.preemptions = 0
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()  # by request id, oldest first
        self._running: dict[int, Sequence] = {}  # by slot, oldest first
        self._page_bytes = unit_bytes(settings, "mla_attention")
        self._slot_bytes = unit_bytes(settings, "mamba")

    @property
    def load(self) -> Load:
        used_bytes = self.pages.used * self._page_bytes + self.slots.used * self._slot_bytes
        return Load(len(self._running), len(self._waiting), self.pages.used, used_bytes, self.preemptions)

    def submit(self, request: Request) -> None:
        self._waiting[request.id] = Sequence(request, self.settings.max_seq_len)

    def cancel(self, request_id: int) -> None:
        if self._waiting.pop(request_id, None) is None:
            for sequence in [s for s in self._running.values() if s.request.id == request_id]:
                self._release(sequence)

    def schedule(self) -> StepPlan:
        plan = StepPlan()
        budget = self.settings.max_num_tokens
        preemptions = self.preemptions
        for sequence in list(self._running.values()):
            if budget and sequence.slot in self._running and self._find_pages(sequence, plan):
                budget -= self._advance(sequence, plan, budget)
        while budget and self.preemptions == preemptions and (admitted := self._admit(plan, budget)):
            budget -= self._advance(admitted, plan, budget)
        return plan

    def commit(self, plan: StepPlan, sampled: Sampled) -> list[Output]:
        for slot in plan.decode_slots:
            self._running[slot].cached += 1
        for prefill in plan.prefills:
            sequence = self._running[prefill.slot]
            sequence.cached += len(prefill.token_ids)
            if sequence.prompt_logprobs is not None:
                sequence.prompt_logprobs += sampled.prompt_logprobs.get(prefill.slot, [])
        outputs = []
        for slot, token_id in zip(plan.sampled_rows()[0], sampled.token_ids, strict=True):
            sequence = self._running[slot]
            output = sequence.extend(token_id, sampled.logprobs.get(slot))
            if output.finish_reason:
                self._release(sequence)
            outputs.append(output)
        return outputs

    def _advance(self, sequence: Sequence, plan: StepPlan, budget: int) -> int:
        """Plan as many of the sequence's uncached tokens as the budget allows, and return how many."""
        start, length = sequence.cached, len(sequence.token_ids)
        # A first token is a prefill even when alone: only prefill starts a slot's state afresh.
        if start and start == length - 1:
            plan.decode_slots.append(sequence.slot)
            plan.decode_positions.append(start)
            plan.decode_token_ids.append(sequence.token_ids[start])
            return 1
        end = min(length, start + budget)
        scored = [] if sequence.prompt_logprobs is None else sequence.token_ids[start + 1 : end + 1]
        plan.prefills.append(Prefill(sequence.slot, start, sequence.token_ids[start:end], end == length, scored))
        return end - start

    def _admit(self, plan: StepPlan, budget: int) -> Sequence | None:
        if not self._waiting or not self.slots.free:
            return None
        sequence = next(iter(self._waiting.values()))
        length = len(sequence.token_ids)
        # A preempted sequence may have outgrown a whole step, and is then cut up whatever the setting.
        must_fit_step = not self.settings.chunked_prefill and length <= self.settings.max_num_tokens
        if self.settings.pages_for(length) > self.pages.free or (must_fit_step and length > budget):
            return None
        request = self._waiting.popitem(last=False)[1].request
        (sequence.slot,) = self.slots.take(1)
        self._running[sequence.slot] = sequence
        history = (request.prompt, sequence.output_ids) if request.sampling.penalised else ([], [])
        plan.admissions.append(Admission(sequence.slot, request.sampling, *history))
        self._find_pages(sequence, plan)
        return sequence

    def _find_pages(self, sequence: Sequence, plan: StepPlan) -> bool:
        """Give the sequence pages for all its tokens. False if it was the youngest, and had to give way."""
        missing = self.settings.pages_for(len(sequence.token_ids)) - len(sequence.pages)
        if not missing:
            return True
        while missing > self.pages.free:
            youngest = next(reversed(self._running.values()))
            self._preempt(youngest)
            if youngest is sequence:
                return False
        shares = [sum(p % self.pages.owners == o for p in sequence.pages) for o in range(self.pages.owners)]
        pages = [self.pages.take(shares) for _ in range(missing)]
        plan.grants.append(PageGrant(sequence.slot, len(sequence.pages), pages))
        sequence.pages += pages
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self._waiting[sequence.request.id] = sequence
        self._waiting.move_to_end(sequence.request.id, last=False)
        self.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        del self._running[sequence.slot]
        self.slots.give_back([sequence.slot])
        self.pages.give_back(sequence.pages)
        sequence.forget_cache()
