"""Continuous batching: which requests are admitted or preempted, which tokens run in a step, and what they yield.

Requests are served in order of arrival. A waiting request is admitted only when there are pages for its whole prompt,
so a prefill never stalls part-way. When a decode then needs a page and none can be evicted, the youngest running
request is preempted. It later resumes from its last state snapshot, in whichever tier that has survived. The oldest
request always goes on, since the pool holds at least one of `max_seq_len`.
"""

from collections import OrderedDict
from itertools import islice

from kimi_launch.workers.kv_cache.manager import EVICTION_LEAD_STEPS, KVCacheManager
from kimi_launch.workers.kv_cache.request_blocks import RequestBlocks
from kimi_launch.workers.messages import CacheEvent, Request, RequestOutput, SchedulerStats
from kimi_launch.workers.scheduler.encoder_cache import EncoderCache
from kimi_launch.workers.scheduler.grammar import MatcherFactory
from kimi_launch.workers.scheduler.overlap import plan_next_decodes
from kimi_launch.workers.scheduler.request import RequestState
from kimi_launch.workers.scheduler.spec_decode import AutomatonFactory, DraftPlanner, RequestSpecState
from kimi_launch.workers.scheduler.suffix_automaton import SuffixAutomaton
from kimi_launch.workers.spec.memory.sizing import PoolSizes, image_rows
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import (
    ModelRunnerOutput,
    NewRequestData,
    PageTableUpdate,
    Prefill,
    SchedulerOutput,
    Verify,
)


class Scheduler:
    """The scheduler owns a replica's waiting and running requests.

    `schedule` plans a step, and `update_from_output` commits it.
    """

    def __init__(
        self,
        settings: EngineSettings,
        sizes: PoolSizes,
        matchers: MatcherFactory | None = None,
        automata: AutomatonFactory = SuffixAutomaton,
    ) -> None:
        self.settings = settings
        self.waiting: OrderedDict[int, RequestState] = OrderedDict()  # by request id, oldest first
        self.running: dict[int, RequestState] = {}  # by slot, oldest first
        self.kv_cache_manager = KVCacheManager(settings, sizes)
        self.draft_planner = DraftPlanner(settings, automata)
        self._encoder_cache = EncoderCache(image_rows(settings))
        self._matchers = matchers
        self._overlap = not settings.disable_overlap_scheduler and not settings.max_draft_len
        self._num_preemptions = 0
        self._num_starved = 0  # decodes that the last `schedule` left waiting for a page on its way to the host
        self._num_pages_wanted_soon = 0  # by requests in the step being planned whose last page is nearly full
        self._refused: tuple[RequestState, int] | None = None  # with the cache's version then, to spare the lookup
        self._overlapped: SchedulerOutput | None = None  # the latest plan that another was scheduled ahead of

    @property
    def has_requests(self) -> bool:
        return bool(self.running or self.waiting)

    @property
    def stats(self) -> SchedulerStats:
        cache, drafts = self.kv_cache_manager, self.draft_planner
        usage = cache.usage()
        return SchedulerStats(
            running=len(self.running),
            waiting=len(self.waiting),
            used_pages=usage.used_pages,
            used_bytes=usage.used_bytes,
            preemptions=self._num_preemptions,
            device_hit_tokens=cache.device_hit_tokens,
            host_hit_tokens=cache.host_hit_tokens,
            cached_bytes=usage.cached_bytes,
            host_bytes=usage.host_bytes,
            verifications=drafts.verifications,
            drafted_tokens=drafts.drafted_tokens,
            accepted_tokens=drafts.accepted_tokens,
        )

    def take_events(self) -> list[CacheEvent]:
        return self.kv_cache_manager.take_events()

    def add_request(self, request: Request) -> None:
        self.waiting[request.id] = RequestState(request, self.settings)

    def abort_request(self, request_id: int) -> None:
        if self.waiting.pop(request_id, None) is None:
            for state in [state for state in self.running.values() if state.request.id == request_id]:
                self._free(state)

    def reset_prefix_cache(self) -> None:
        self.kv_cache_manager.reset_prefix_cache(state.blocks for state in self.running.values())

    # Planning a step

    def schedule(self) -> SchedulerOutput:
        """Spends the token budget on the running requests, oldest first, and then on admitting waiting ones."""
        plan, num_preemptions = SchedulerOutput(), self._num_preemptions
        self._num_starved = self._num_pages_wanted_soon = 0
        if self.settings.max_draft_len:
            self.draft_planner.begin_step(len(self.running), self._count_prefill_tokens())
        budget = self._schedule_running(plan)
        if not self._num_starved and self._num_preemptions == num_preemptions:
            self._schedule_waiting(plan, budget)
        plan.cache = self.kv_cache_manager.take_ops(self._num_starved + self._num_pages_wanted_soon)
        plan.overlaps = self._overlap and bool(plan.decode_slots) and not (plan.prefills or plan.allowed)
        return plan

    def schedule_ahead(self, last: SchedulerOutput) -> SchedulerOutput | None:
        """Plans the step after `last`, whose tokens are not known yet.

        Returns None when `last` must be committed first, after which `schedule` plans the next step.
        """
        if not last.overlaps or self._may_admit():
            return None
        cache, tokens_per_block = self.kv_cache_manager, self.settings.tokens_per_block
        decodes = plan_next_decodes(last, self.running, tokens_per_block, any_waiting=bool(self.waiting))
        if decodes is None:
            return None
        plan, near_page_end = decodes
        for state in near_page_end:
            if not cache.append_spare_pages(state.blocks, state.blocks.num_computed_tokens + 2, self._num_starved):
                return None

        self._overlapped, self._num_pages_wanted_soon = last, 0
        for state in near_page_end:
            position = state.blocks.num_computed_tokens + 1  # where `last` leaves it
            if position % tokens_per_block == 0:
                cache.roll_snapshot(state.blocks, position)
            _sync_page_table(state.blocks, plan)
            self._note_page_demand(state, position + 1)
        plan.cache = cache.take_ops(self._num_pages_wanted_soon)
        return plan

    def _schedule_running(self, plan: SchedulerOutput) -> int:
        """Adds the running requests' tokens to the plan, and returns what is left of the token budget."""
        running, budget, tokens_per_block = self.running, self.settings.max_num_tokens, self.settings.tokens_per_block
        for slot, state in running.copy().items():
            if slot not in running:  # An older request has preempted it.
                continue
            blocks = state.blocks
            if blocks.restoring:
                continue
            start = blocks.num_computed_tokens
            in_mid_page = blocks.num_synced_pages * tokens_per_block - start > EVICTION_LEAD_STEPS
            if state.plain_decode and budget and in_mid_page and start + 1 == len(state.token_ids):
                # Most decodes need nothing else of `_schedule_request`, and this short cut saves the host's time.
                plan.decode_slots.append(slot)
                plan.decode_positions.append(start)
                plan.decode_token_ids.append(state.token_ids[start])
                budget -= 1
            elif self._ensure_page_or_preempt(state):
                budget -= self._schedule_request(state, plan, budget)
        return budget

    def _schedule_waiting(self, plan: SchedulerOutput, budget: int) -> None:
        while budget and (state := self._admit()):
            if state.blocks.restoring:
                continue
            num_tokens = self._schedule_request(state, plan, budget)
            if not num_tokens:  # It must wait for a step that holds it whole, and later arrivals wait behind it.
                break
            budget -= num_tokens

    def _schedule_request(self, state: RequestState, plan: SchedulerOutput, budget: int) -> int:
        """Plans as many of the request's uncomputed tokens as the budget allows, and returns how many."""
        blocks, verify = state.blocks, None
        start, length = blocks.num_computed_tokens, len(state.token_ids)
        end = min(length, start + budget)
        # A preempted request may have outgrown a whole step, and is then chunked whatever the setting.
        must_fit = not self.settings.enable_chunked_prefill and length - start <= self.settings.max_num_tokens
        if not budget or (must_fit and end < length):
            return 0
        if not state.started:
            self._start(state, plan)
        images = self._encoder_cache.parts(state.request, start, end) if state.request.images else ()
        # A lone token may still be a prefill: only that starts a slot's state afresh, or takes an image's features.
        is_decode = 0 < start == length - 1 and not images
        if spec := state.spec:
            self.draft_planner.index(spec, end - start)
            # The step's own token, a draft and the token after that must all fit within the length limit.
            if end == length and length + 2 < state.length_limit and self.draft_planner.wants_proposal(spec):
                plan.proposing.append(blocks.slot)
            if is_decode:
                verify = self._schedule_drafts(state, spec, budget)
        _sync_page_table(blocks, plan)
        if verify:
            plan.verifies.append(verify)
            end = start + len(verify.token_ids)
        elif is_decode:
            plan.decode_slots.append(blocks.slot)
            plan.decode_positions.append(start)
            plan.decode_token_ids.append(state.token_ids[start])
            state.plain_decode = not (spec or state.matcher)
        else:
            scored_ids = [] if state.scoring is None else state.token_ids[start + 1 : end + 1]
            snapshots = self.kv_cache_manager.plan_prefill_snapshots(blocks, end)
            chunk = state.token_ids[start:end]
            plan.prefills.append(Prefill(blocks.slot, start, chunk, end == length, scored_ids, snapshots, images))
        if end == length and state.matcher and not state.matcher.free_tokens():
            plan.allowed[blocks.slot] = state.matcher.allowed()
        self._note_page_demand(state, end)
        return end - start

    def _schedule_drafts(self, state: RequestState, spec: RequestSpecState, budget: int) -> Verify | None:
        """Returns a verification to run in place of a plain decode, if there are drafts and room for them."""
        drafts = self.draft_planner.drafts_within(spec, budget)
        if not drafts:
            return None
        cache, blocks, tokens_per_block = self.kv_cache_manager, state.blocks, self.settings.tokens_per_block
        start = blocks.num_computed_tokens
        drafts, masks = state.verifiable(drafts)
        cache.append_spare_pages(blocks, len(state.token_ids) + len(drafts), self._num_starved)
        token_ids = [state.token_ids[-1], *drafts][: len(blocks.pages) * tokens_per_block - start]
        if len(token_ids) == 1:
            return None
        may_end_page = start % tokens_per_block + len(token_ids) >= tokens_per_block
        snapshot_slot = cache.rolling_snapshot_slot(blocks) if may_end_page else None
        return Verify(blocks.slot, start, token_ids, snapshot_slot, masks[: len(token_ids)])

    def _start(self, state: RequestState, plan: SchedulerOutput) -> None:
        """Tells the ranks of a request in its first step since admission."""
        request = state.request
        prompt, output = (request.prompt, state.output_ids) if request.sampling.penalised else ([], [])
        min_length = len(request.prompt) + request.min_tokens if request.min_tokens else 0
        plan.new_requests.append(
            NewRequestData(state.blocks.slot, request.sampling, prompt, output, request.stop_ids, min_length)
        )
        if state.num_cached_tokens is None:
            state.num_cached_tokens = state.blocks.num_computed_tokens
        if request.constraint and state.matcher is None:
            assert self._matchers, "this engine was made without grammars"
            state.matcher = self._matchers(request.constraint)
        if self.settings.max_draft_len and state.spec is None:
            state.spec = self.draft_planner.new_request(state.token_ids)
        state.started = True

    def _count_prefill_tokens(self) -> int:
        """Counts what the running requests have yet to prefill, and the prompt of the next that could be admitted."""
        count = sum(len(state.token_ids) - 1 - state.blocks.num_computed_tokens for state in self.running.values())
        if self.waiting and self.kv_cache_manager.num_free_slots:
            count += len(next(iter(self.waiting.values())).token_ids)
        return count

    def _note_page_demand(self, state: RequestState, end: int) -> None:
        """Has a page evicted in good time for a request that this step takes to `end`, near its last page's end."""
        capacity = len(state.blocks.pages) * self.settings.tokens_per_block
        if capacity - end < EVICTION_LEAD_STEPS and capacity + 1 < state.length_limit:
            self._num_pages_wanted_soon += 1

    # Admission and preemption

    def _may_admit(self) -> bool:
        """Tells whether the first waiting request has a free slot, and has not been refused by the cache as it is."""
        state, cache = next(iter(self.waiting.values()), None), self.kv_cache_manager
        return bool(state and cache.num_free_slots) and self._refused != (state, cache.version)

    def _admit(self) -> RequestState | None:
        """Moves the first waiting request to the running ones, if the cache has a slot and pages for all its tokens."""
        if not self._may_admit():
            return None
        state, cache = next(iter(self.waiting.values())), self.kv_cache_manager
        version = cache.version
        blocks = cache.allocate_slots(
            state.token_ids,
            state.hasher,
            reuse=state.scoring is None,  # A prompt that is to be scored must be computed whole.
            num_pages_behind=self._count_pages_behind(),
        )
        if blocks is None:
            self._refused = state, version
            return None
        self.waiting.popitem(last=False)
        state.blocks = blocks
        self.running[blocks.slot] = state
        return state

    def _count_pages_behind(self) -> int:
        """Counts the pages of the waiting requests that could start in the same step as the first one."""
        settings, num_tokens, num_pages = self.settings, 0, 0
        for index, state in enumerate(islice(self.waiting.values(), self.kv_cache_manager.num_free_slots)):
            if num_tokens >= settings.max_num_tokens:
                break
            if index > 0:
                num_pages += settings.pages_for(len(state.token_ids))
            num_tokens += len(state.token_ids)
        return min(num_pages, settings.pages_for(settings.max_num_tokens))

    def _ensure_page_or_preempt(self, state: RequestState) -> bool:
        """Finds a page for the request's last token, preempting the youngest requests if none is on its way.

        Returns False if the request must wait for a page, or was itself preempted.
        """
        cache, blocks = self.kv_cache_manager, state.blocks
        if len(state.token_ids) <= len(blocks.pages) * self.settings.tokens_per_block:
            return True
        while not cache.append_page(blocks, self._num_starved):
            youngest = next(reversed(self.running.values()))
            if (
                cache.num_expected_pages > self._num_starved
                or youngest.blocks.restoring  # Its pages cannot be freed in mid-transfer.
                or cache.num_used_slots > len(self.running)  # An aborted request's pages are about to come free.
            ):
                self._num_starved += 1
                return False
            self._requeue(youngest)
            self._num_preemptions += 1
            if youngest is state:
                return False
        return True

    def _requeue(self, state: RequestState) -> None:
        """Frees a running request, and puts it at the head of the waiting queue."""
        self._free(state)
        state.reset_for_readmission()
        self.waiting[state.request.id] = state
        self.waiting.move_to_end(state.request.id, last=False)

    def _free(self, state: RequestState, *, invalidate: bool = False) -> None:
        del self.running[state.blocks.slot]
        self.kv_cache_manager.free(state.blocks, invalidate=invalidate)

    # Committing a step

    def update_from_output(self, plan: SchedulerOutput, sampled: ModelRunnerOutput) -> list[RequestOutput]:
        """Commits a step that has run, and returns what it added to each request."""
        cache, running = self.kv_cache_manager, self.running
        num_accepted = self._accept_drafts(plan, sampled) if self.settings.max_draft_len else {}
        self._advance_computed_tokens(plan, num_accepted)
        for slot, scores in sampled.prompt_logprobs.items():
            if scoring := running[slot].scoring:
                scoring.add(scores)
        outputs = self._emit(plan, sampled, num_accepted)
        for slot in sampled.prompt_logprobs:
            if slot in running:
                outputs += running[slot].report_scores()
        for prefill in plan.prefills:
            if prefill.snapshots and prefill.slot in running:
                cache.publish_prefill_snapshots(running[prefill.slot].blocks)
        if sampled.transfers:
            cache.finish_transfers(sampled.transfers)
            for state in [state for state in reversed(running.values()) if state.blocks.restore_failed]:
                self._requeue(state)
        return outputs

    def _accept_drafts(self, plan: SchedulerOutput, sampled: ModelRunnerOutput) -> dict[int, int]:
        """Returns, by slot, how many drafts `Verify.rejection_sample` accepts, and tells the draft planner."""
        num_accepted = {}
        for run, (slot, _, token_ids) in zip(plan.verifies, plan.verified(sampled.token_ids), strict=True):
            num_accepted[slot] = len(token_ids) - 1
            if spec := self.running[slot].spec:
                self.draft_planner.note_verified(spec, len(run.token_ids) - 1, num_accepted[slot])
        self.draft_planner.note_step(plan, sampled, sum(num_accepted.values()))
        return num_accepted

    def _advance_computed_tokens(self, plan: SchedulerOutput, num_accepted: dict[int, int]) -> None:
        """Advances `num_computed_tokens`, as nothing else does, and rolls the snapshots that reach a page boundary."""
        cache, running, tokens_per_block = self.kv_cache_manager, self.running, self.settings.tokens_per_block
        for state in map(running.get, plan.decode_slots):
            if state is None:  # It finished or was aborted after this step had been planned ahead.
                continue
            blocks = state.blocks
            blocks.num_computed_tokens += 1
            if blocks.num_computed_tokens % tokens_per_block == 0 and not self._is_in_next_step(state, plan):
                cache.roll_snapshot(blocks, blocks.num_computed_tokens)
        for prefill in plan.prefills:
            blocks = running[prefill.slot].blocks
            blocks.num_computed_tokens += len(prefill.token_ids)
            if prefill.samples and blocks.num_computed_tokens % tokens_per_block == 0:
                cache.roll_snapshot(blocks, blocks.num_computed_tokens)
        for run in plan.verifies:
            blocks = running[run.slot].blocks
            blocks.num_computed_tokens += 1 + num_accepted[run.slot]
            ended_page = blocks.num_computed_tokens // tokens_per_block > run.prefix_len // tokens_per_block
            if ended_page and run.snapshot_slot is not None:
                cache.note_snapshot_rolled(blocks)

    def _is_in_next_step(self, state: RequestState, plan: SchedulerOutput) -> bool:
        """Tells whether `schedule_ahead` has put the request in a step after `plan`, and so rolled its snapshot."""
        return plan is self._overlapped and state.blocks.num_computed_tokens + 1 < state.length_limit

    def _emit(
        self, plan: SchedulerOutput, sampled: ModelRunnerOutput, num_accepted: dict[int, int]
    ) -> list[RequestOutput]:
        """Appends the step's tokens to their requests, and frees the requests that finish."""
        outputs, token_ids, logprobs = [], sampled.token_ids, sampled.logprobs
        slots, first_rows = plan.sampled_requests()
        for state, row in zip(map(self.running.get, slots), first_rows, strict=True):
            if state is None:
                continue
            output = state.append_token(token_ids[row], logprobs.get(row))
            if state.spec:
                slot = state.blocks.slot
                for later_row in range(row + 1, row + 1 + num_accepted.get(slot, 0)):
                    state.extend_output(output, token_ids[later_row], logprobs.get(later_row))
                self.draft_planner.note_proposed(state.spec, sampled.drafts.get(slot))
            outputs.append(output)
            if output.finish_reason:
                self._free(state, invalidate=output.finish_reason == "error")
        return outputs


def _sync_page_table(blocks: RequestBlocks, plan: SchedulerOutput) -> None:
    """Sends the ranks whatever their page table lacks of the request's pages."""
    if blocks.num_synced_pages < len(blocks.pages):
        plan.page_table_updates.append(PageTableUpdate(blocks.slot, *blocks.take_unsynced_pages()))
