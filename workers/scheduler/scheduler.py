"""The scheduler does continuous batching: it admits and preempts requests, picks a step's tokens and commits them.

A step gives every stream its next token, and `PrefillPolicy` shares out the rest among the prompts. A request is
admitted only when there are pages for its whole prompt, so a prefill never stalls part-way. When a stream then needs a
page and none can be evicted, the least urgent request is preempted. It later resumes from its last state snapshot, in
whichever tier that has survived. The most urgent always goes on, since the pool holds one sequence of `max_seq_len`.

Requests advance as they are scheduled, so a step can be planned while the one before it runs. A token that is still in
flight is a `PLACEHOLDER` in the plan, which the ranks fill in. A request may be freed while a step has it: the device
runs steps and copies in order, so its memory is safe to reuse, and the commit ignores what that step gave it.
With pipeline stages there are no placeholders: a step takes a share of the streams whose tokens have come back.
"""

from itertools import chain, count, islice
from operator import attrgetter

from kimi_launch.workers.kv_cache.manager import EVICTION_LEAD_STEPS, KVCacheManager
from kimi_launch.workers.kv_cache.request_blocks import RequestBlocks
from kimi_launch.workers.messages import CacheEvent, Request, RequestOutput, SchedulerStats
from kimi_launch.workers.scheduler.encoder_cache import EncoderCache
from kimi_launch.workers.scheduler.grammar import GrammarCompiler, MatcherFactory
from kimi_launch.workers.scheduler.kv_connector import KVConnectorScheduler
from kimi_launch.workers.scheduler.prefill_policy import PrefillPolicy
from kimi_launch.workers.scheduler.request import RequestState
from kimi_launch.workers.scheduler.spec_decode import AutomatonFactory, DraftPlanner, RequestSpecState
from kimi_launch.workers.scheduler.suffix_automaton import SuffixAutomaton
from kimi_launch.workers.scheduler.waiting_queue import WaitingQueue
from kimi_launch.workers.spec.memory.sizing import PoolSizes, image_rows
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import (
    MAX_DRAFT_STOP_IDS,
    PLACEHOLDER,
    Load,
    ModelRunnerOutput,
    NewRequestData,
    PageTableUpdate,
    Prefill,
    Replay,
    SchedulerOutput,
    Verify,
)

# These bound the host's work on the waiting requests in one step.
MAX_PASSED_OVER = 32  # requests that are considered beyond one for each free slot
MAX_REFUSALS = 4
MAX_LOOKUPS = 8
MAX_ADMITTED_PAGES = 8192

_BY_URGENCY = attrgetter("urgency")


class Scheduler:
    """The scheduler owns a replica's waiting and running requests.

    `schedule` plans a step, and `update_from_output` commits the oldest that was planned. With one stage, at most one
    step may be uncommitted when another is planned, and only if `can_schedule_ahead`.
    """

    def __init__(
        self,
        settings: EngineSettings,
        sizes: PoolSizes,
        matchers: MatcherFactory | None = None,
        automata: AutomatonFactory = SuffixAutomaton,
    ) -> None:
        self.settings = settings
        self.waiting = WaitingQueue()
        self.running: dict[int, RequestState] = {}  # by slot
        self.kv_cache_manager = KVCacheManager(settings, sizes)
        self.draft_planner = DraftPlanner(settings, automata)
        self.grammar_compiler = GrammarCompiler(matchers)
        self.kv_connector = KVConnectorScheduler(settings, self.kv_cache_manager)
        self.is_blocked = False  # as `SchedulerStats.blocked`, after the step that was planned last
        self._policy = PrefillPolicy(settings)
        self._encoder_cache = EncoderCache(image_rows(settings))
        # A running request is in one of these two, unless the step in flight gives it its last token, or it is being
        # handed over.
        self._prefilling: dict[int, RequestState] = {}
        self._decoding: dict[int, RequestState] = {}
        self._is_pipelined = settings.parallel_config.pp_size > 1
        self._replays: list[Replay] = []  # for the next plan
        self._arrivals = count()
        self._num_planned = self._num_committed = 0  # steps
        self._num_preemptions = self._num_recomputed_tokens = 0
        self._num_starved = 0  # streams that the step being planned leaves waiting for a page on its way to the host
        self._num_pages_wanted_soon = 0  # by streams that are near their last page's end, and found none free

    @property
    def has_requests(self) -> bool:
        return bool(self.running or self.waiting)

    @property
    def has_streams(self) -> bool:
        return bool(self._decoding)

    @property
    def can_schedule_ahead(self) -> bool:
        """Tells whether the next step may be planned before the last one is committed."""
        return not (self.settings.disable_overlap_scheduler or self.draft_planner.needs_tokens)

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
            recomputed_tokens=self._num_recomputed_tokens,
            device_hit_tokens=cache.device_hit_tokens,
            host_hit_tokens=cache.host_hit_tokens,
            cached_bytes=usage.cached_bytes,
            host_bytes=usage.host_bytes,
            verifications=drafts.verifications,
            drafted_tokens=drafts.drafted_tokens,
            accepted_tokens=drafts.accepted_tokens,
            imported_tokens=cache.imported_tokens,
            blocked=self.is_blocked,
        )

    def take_events(self) -> list[CacheEvent]:
        return self.kv_cache_manager.take_events()

    def add_request(self, request: Request) -> None:
        state = RequestState(request, self.settings, next(self._arrivals))
        if request.constraint:
            state.compiling = self.grammar_compiler.submit(request.constraint, request.output_ids)
        if request.kv_transfer_params:
            self.kv_connector.add_request(state, request.kv_transfer_params)
        self._policy.note_queued(state)
        self.waiting.add(state)

    def abort_request(self, request_id: int) -> None:
        self.kv_connector.drop(request_id)
        if waiting := self.waiting.get(request_id):
            self.waiting.remove(waiting)
            if waiting.compiling:
                waiting.compiling.cancel()
        else:
            for state in [state for state in self.running.values() if state.request.id == request_id]:
                self._free(state)

    def reset_prefix_cache(self) -> None:
        self.kv_cache_manager.reset_prefix_cache(state.blocks for state in self.running.values())

    # Agreeing with the other replicas

    def take_load(self) -> Load[int]:
        """Returns what the other replicas need to know of this one, after the step that was just planned."""
        backlog = sum(state.num_tokens_left for state in self._prefilling.values() if not state.blocks.restoring)
        return Load(len(self._decoding), backlog, *self.draft_planner.take_measurements())

    def note_loads(self, plan: SchedulerOutput, loads: Load[list[int]]) -> None:
        """Takes every replica's load. All get the same, and so decide alike on the next step."""
        self._policy.note_loads(plan, loads)
        self.draft_planner.note_loads(loads)

    # Planning a step

    def schedule(self) -> SchedulerOutput:
        """Plans a step, and advances its requests as if it had run with every draft accepted."""
        plan, cache = SchedulerOutput(ahead=self._num_planned > self._num_committed), self.kv_cache_manager
        num_preemptions, num_streams, version = self._num_preemptions, len(self._decoding), cache.version
        self._num_starved = self._num_pages_wanted_soon = 0
        plan.replays, self._replays = self._replays, []
        streams = self._take_turn() if self._is_pipelined else list(self._decoding.values())
        self._reserve_pages(streams)
        if self._num_preemptions > num_preemptions:
            streams = [state for state in streams if state.admitted_at is not None]
        short_of_pages = self._num_starved or (self._num_pages_wanted_soon and cache.num_expected_pages)
        if self.waiting and not short_of_pages and self._num_preemptions == num_preemptions:
            self._admit_waiting()
        self.kv_connector.plan_transfers()
        allowance = self._policy.allowance(num_streams, len(self.waiting), self._prefilling.values())
        if self.settings.max_draft_len:
            backlog = sum(state.num_tokens_left for state in self._prefilling.values())
            self.draft_planner.begin_step(len(streams), min(backlog, allowance))
        self._schedule_streams(streams, plan)
        if self._prefilling:
            ready = [state for state in self._prefilling.values() if not state.blocks.restoring]
            room = self.settings.max_num_tokens - plan.tokens - self._num_starved  # The streams must always fit a step.
            for state, num_tokens in self._policy.share(ready, allowance, room):
                self._schedule_prefill(state, num_tokens, plan)
        plan.cache = cache.take_ops(self._num_starved + self._num_pages_wanted_soon)
        for prefill in plan.prefills:  # Whatever uses these snapshots runs after this step.
            if prefill.snapshots:
                cache.publish_prefill_snapshots(self.running[prefill.slot].blocks)
        self._num_planned += 1
        self.is_blocked = bool(self.running) and not (
            self._prefilling or self._decoding or plan.has_work or plan.ahead or self._may_admit_soon(version)
        )
        return plan

    def grammar_masks(self, plan: SchedulerOutput) -> dict[int, bytes]:
        """Returns a bitmask for each sampled row that needs one. Their earlier tokens must be committed."""
        masks, runs = dict[int, bytes](), {run.slot: run for run in plan.verifies}
        for slot, first_row in zip(*plan.sampled_requests(), strict=True):
            if (state := self.running.get(slot)) and state.matcher:
                drafts = state.drafts_in(runs[slot]) if slot in runs else []
                masks |= dict(enumerate(state.masks(drafts), first_row))
        return masks

    def _take_turn(self) -> list[RequestState]:
        """Returns a stage's share of the streams: of those with no token in flight, the ones that ran longest ago."""
        share = -(-len(self._decoding) // self.settings.parallel_config.pp_size)
        back = (state for state in self._decoding.values() if state.blocks.num_computed_tokens < len(state.token_ids))
        streams = list(islice(back, share))
        for state in streams:
            self._decoding[state.blocks.slot] = self._decoding.pop(state.blocks.slot)
        return streams

    def _reserve_pages(self, streams: list[RequestState]) -> None:
        """Gives each stream a page for its next token, and its next page early, since eviction may take some steps."""
        cache, tokens_per_block = self.kv_cache_manager, self.settings.tokens_per_block
        lead = EVICTION_LEAD_STEPS * (1 + self.settings.max_draft_len) if self.settings.host_cache_size else 0
        near_end = [state for state in streams if state.blocks.num_computed_tokens >= state.page_due_at]
        near_end.sort(key=_BY_URGENCY)
        served = [state for state in near_end if state.admitted_at is not None and self._ensure_page_or_preempt(state)]
        for state in served:  # Spare pages come second, or one stream's would leave another with none.
            blocks = state.blocks
            wanted = min(blocks.num_computed_tokens + 1 + lead, state.length_limit - 1)
            if not cache.append_spare_pages(blocks, wanted, self._num_starved):
                self._num_pages_wanted_soon += 1
            state.page_due_at = len(blocks.pages) * tokens_per_block - lead

    def _schedule_streams(self, streams: list[RequestState], plan: SchedulerOutput) -> None:
        slots, positions, token_ids = plan.decode_slots, plan.decode_positions, plan.decode_token_ids
        for state in streams:
            blocks = state.blocks
            position = blocks.num_computed_tokens
            if position < state.plain_until:  # Most decodes need nothing else, and this saves the host's time.
                slots.append(blocks.slot)
                positions.append(position)
                token_ids.append(state.token_ids[position] if position < len(state.token_ids) else PLACEHOLDER)
                blocks.num_computed_tokens = position + 1
            elif position < len(blocks.pages) * self.settings.tokens_per_block:  # Otherwise it is starved.
                self._schedule_stream(state, plan)

    def _schedule_stream(self, state: RequestState, plan: SchedulerOutput) -> None:
        """Plans a stream's next token, and its drafts if it has any."""
        blocks, tokens_per_block = state.blocks, self.settings.tokens_per_block
        start = blocks.num_computed_tokens
        if not state.num_drafts_in_flight and start % tokens_per_block == 0:
            self.kv_cache_manager.roll_snapshot(blocks, start)
        token_ids = [state.token_ids[start] if start < len(state.token_ids) else PLACEHOLDER]
        if state.spec:
            token_ids += self._choose_drafts(state, state.spec)
        if len(token_ids) > 1 or state.num_drafts_in_flight:
            plan.verifies.append(self._plan_verification(state, token_ids))
        else:
            plan.decode_slots.append(blocks.slot)
            plan.decode_positions.append(start)
            plan.decode_token_ids.append(token_ids[0])
        self._advance(state, len(token_ids), plan, num_sampled=len(token_ids))
        if not (state.spec or state.matcher):
            next_page = (start // tokens_per_block + 1) * tokens_per_block
            state.plain_until = min(next_page, state.page_due_at, state.length_limit - 2)

    def _choose_drafts(self, state: RequestState, spec: RequestSpecState) -> list[int]:
        """Returns those of the request's drafts for which the step has tokens and the cache has pages."""
        blocks, planner = state.blocks, self.draft_planner
        start = blocks.num_computed_tokens
        planner.index(spec, 1)
        # The next step is planned before this one's length is known, so it must be sure that the request goes on.
        margin = 1 if spec.automaton or self.settings.disable_overlap_scheduler or self._is_pipelined else 2
        if not (drafts := state.before_stop(planner.drafts(spec)[: max(state.length_limit - start - 1 - margin, 0)])):
            return []
        self.kv_cache_manager.append_spare_pages(blocks, start + 1 + len(drafts), self._num_starved)
        return planner.within_budget(drafts[: len(blocks.pages) * self.settings.tokens_per_block - start - 1])

    def _plan_verification(self, state: RequestState, token_ids: list[int]) -> Verify:
        blocks, tokens_per_block, slack = state.blocks, self.settings.tokens_per_block, state.num_drafts_in_flight
        earliest, latest_end = blocks.num_computed_tokens - slack, blocks.num_computed_tokens + len(token_ids)
        may_end_page = latest_end // tokens_per_block > earliest // tokens_per_block
        snapshot_slot = self.kv_cache_manager.rolling_snapshot_slot(blocks) if may_end_page else None
        state.num_drafts_in_flight += len(token_ids) - 1
        state.num_snapshots_in_flight += snapshot_slot is not None
        return Verify(blocks.slot, earliest, token_ids, snapshot_slot, slack)

    def _schedule_prefill(self, state: RequestState, num_tokens: int, plan: SchedulerOutput) -> None:
        blocks, token_ids = state.blocks, state.token_ids
        start = blocks.num_computed_tokens
        end, is_last = start + num_tokens, num_tokens == state.num_tokens_left
        if not state.started:
            self._start(state, plan)
        if state.spec:
            self.draft_planner.index(state.spec, num_tokens)
        images = self._encoder_cache.parts(state.request, start, end) if state.request.images else ()
        scored_ids = [] if state.scoring is None else token_ids[start + 1 : end + 1]
        snapshots = self.kv_cache_manager.plan_prefill_snapshots(blocks, end)
        samples = end == len(token_ids)
        plan.prefills.append(Prefill(blocks.slot, start, token_ids[start:end], samples, scored_ids, snapshots, images))
        if is_last:
            del self._prefilling[blocks.slot]
        if samples:
            self._decoding[blocks.slot] = state
        self._advance(state, num_tokens, plan, num_sampled=int(samples))

    def _advance(self, state: RequestState, num_tokens: int, plan: SchedulerOutput, *, num_sampled: int) -> None:
        """Books a request's tokens in the plan, of which the last `num_sampled` each give a token."""
        blocks = state.blocks
        _sync_page_table(blocks, plan)
        blocks.num_computed_tokens += num_tokens
        if not num_sampled:
            return
        length = blocks.num_computed_tokens + 1  # with all its placeholders
        if state.matcher and state.matcher.free_tokens() < length - len(state.token_ids):
            plan.masked = True
        if length >= state.length_limit:
            del self._decoding[blocks.slot]
        has_room = length - state.num_drafts_in_flight + 1 < state.length_limit
        if state.spec and self.draft_planner.plan_proposal(state.spec, has_room=has_room):
            plan.proposing.append(blocks.slot)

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
        self._num_recomputed_tokens += max(state.num_tokens_when_preempted - state.blocks.num_computed_tokens, 0)
        may_draft = len(request.stop_ids) <= MAX_DRAFT_STOP_IDS and not state.num_left_to_importer
        if self.settings.max_draft_len and state.spec is None and may_draft:
            state.spec = self.draft_planner.new_request(state.token_ids)
        state.start()

    # Admission and preemption

    def _admit_waiting(self) -> None:
        """Admits requests in the policy's order, until those that come before the next one would fill a step.

        Others may pass a request for which there are no pages, as long as they leave it room once those that were
        running before it have ended.
        """
        cache = self.kv_cache_manager
        self.waiting.take_compiled_grammars()
        if not cache.num_free_slots or (first := self.waiting.most_urgent()) is None:
            return
        self._look_up_prefixes()
        candidates = [first, *self.waiting.shortest(cache.num_free_slots + MAX_PASSED_OVER)]
        num_refusals = num_admitted_pages = 0
        retried = [] if first.refused_at is None else [first]  # It holds others back, so it goes first.
        room = self._room_beside(first)
        for state in chain(retried, self._policy.admission_order(candidates, self._prefilling.values())):
            if num_refusals == MAX_REFUSALS or num_admitted_pages >= MAX_ADMITTED_PAGES or not cache.num_free_slots:
                return
            if state.refused_at == cache.version:  # Nothing has changed since the cache refused it.
                continue
            if state is not first and self.settings.pages_for(len(state.token_ids)) > room:
                continue
            if self._admit(state):
                num_admitted_pages += len(state.blocks.pages)
            else:
                num_refusals += 1
            room = self._room_beside(first)

    def _may_admit_soon(self, earlier_version: int) -> bool:
        return self.waiting.is_compiling or self.kv_cache_manager.version != earlier_version

    def _look_up_prefixes(self) -> None:
        """Renews the expected hits of the requests that were looked up longest ago, and so first those of new ones."""
        cache, num_pages = self.kv_cache_manager, 0
        for state in self.waiting.looked_up_before(cache.version, MAX_LOOKUPS):
            if num_pages >= MAX_ADMITTED_PAGES:
                return
            num_hits = 0 if state.scoring else cache.num_cached_tokens(state.token_ids, state.hasher)
            self.waiting.note_lookup(state, max(num_hits, self.kv_connector.num_imported(state)), cache.version)
            num_pages += self.settings.pages_for(len(state.token_ids))

    def _room_beside(self, first: RequestState) -> int:
        """Returns the most pages that a request may take which passes the most urgent one."""
        num_pages = self.kv_cache_manager.num_pages
        if first.refused_at is None:
            return num_pages
        later = sum(len(other.blocks.pages) for other in self.running.values() if other.urgency > first.urgency)
        return num_pages - later - self.settings.pages_for(len(first.token_ids))

    def _admit(self, state: RequestState) -> bool:
        """Moves a waiting request to the running ones, if the cache has pages for all its tokens."""
        cache, connector = self.kv_cache_manager, self.kv_connector
        version, priority = cache.version, state.request.priority
        # A prefill of a later priority may starve, so it is not worth waiting for.
        prefilling = [other.blocks for other in self._prefilling.values() if other.request.priority <= priority]
        importing = connector.still_imports(state)
        blocks = cache.allocate_slots(
            state.token_ids,
            state.hasher,
            reuse=state.scoring is None,  # A prompt that is to be scored must be computed whole.
            prefilling=connector.imports_of_same_prompt(state) if importing else prefilling,
            importing=importing,
        )
        if blocks is None:
            state.refused_at = version
            return False
        self.waiting.remove(state)
        state.admit(blocks, self._num_planned)
        self.running[blocks.slot] = state
        if state.num_tokens_left and not importing:
            self._prefilling[blocks.slot] = state
        self._policy.note_admitted()
        return True

    def _ensure_page_or_preempt(self, state: RequestState) -> bool:
        """Finds a page for a stream's next token, preempting the least urgent requests if none is on its way.

        Returns False if the stream must wait for a page, or was itself preempted.
        """
        cache, blocks = self.kv_cache_manager, state.blocks
        if blocks.num_computed_tokens < len(blocks.pages) * self.settings.tokens_per_block:
            return True
        while not cache.append_page(blocks, self._num_starved):
            victim = max(self.running.values(), key=_BY_URGENCY)
            num_staying = len(self._prefilling) + len(self._decoding) + self.kv_connector.num_running_imports
            if (
                cache.num_expected_pages > self._num_starved
                or victim.blocks.restoring  # Its pages cannot be freed in mid-transfer.
                or victim.blocks.offered  # Nor can they while another replica may read them.
                or cache.num_used_slots > num_staying  # A request is about to leave.
                or state.num_drafts_in_flight  # Its commit may show that it needs no page yet.
            ):
                self._num_starved += 1
                return False
            victim.num_tokens_when_preempted = min(victim.blocks.num_computed_tokens, len(victim.token_ids) - 1)
            self._requeue(victim)
            self._num_preemptions += 1
            if victim is state:
                return False
        return True

    def _requeue(self, state: RequestState) -> None:
        self._free(state)
        state.reset_for_readmission()
        self.waiting.add(state)

    def _free(self, state: RequestState, *, stopped: bool = False, invalidate: bool = False) -> None:
        """Frees a running request. If it has `stopped`, the ranks know that too, and keep no more of its tokens."""
        cache, blocks = self.kv_cache_manager, state.blocks
        length = blocks.num_computed_tokens
        if state.num_snapshots_in_flight and not stopped:
            cache.discard_rolling_snapshot(blocks)
        elif length == len(state.token_ids) - 1 and state.started and length % self.settings.tokens_per_block == 0:
            cache.roll_snapshot(blocks, length)  # It has no step in flight, and so none that would have done this.
        del self.running[blocks.slot]
        self._prefilling.pop(blocks.slot, None)
        self._decoding.pop(blocks.slot, None)
        state.admitted_at = None
        cache.free(blocks, invalidate=invalidate)

    # Committing a step

    def finish_transfers(self, succeeded_by_id: dict[int, bool]) -> None:
        self.kv_cache_manager.finish_transfers(succeeded_by_id)
        for state in [state for state in self.running.values() if state.blocks.restore_failed]:
            self.kv_connector.drop_import(state.request.id)
            self._requeue(state)
        for state in self.kv_connector.take_imported():
            self._prefilling[state.blocks.slot] = state

    def update_from_output(self, plan: SchedulerOutput, sampled: ModelRunnerOutput) -> list[RequestOutput]:
        """Commits the oldest step that was planned, and returns what it added to each request."""
        scored = {slot: state for slot in sampled.prompt_logprobs if (state := self._in_oldest_step(slot))}
        for slot, state in scored.items():
            if state.scoring:
                state.scoring.add(sampled.prompt_logprobs[slot])
        num_kept = self._take_back_rejected(plan, sampled)
        outputs, token_ids, logprobs = [], sampled.token_ids, sampled.logprobs
        running, step, (slots, first_rows) = self.running, self._num_committed, plan.sampled_requests()
        for slot, row in zip(slots, first_rows, strict=True):
            state = running.get(slot)
            if state is None or state.admitted_at is None or state.admitted_at > step:  # as `_in_oldest_step` does
                continue
            output = state.append_token(token_ids[row], logprobs.get(row))
            if state.spec:
                for later_row in range(row + 1, row + num_kept.get(slot, 1)):
                    state.extend_output(output, token_ids[later_row], logprobs.get(later_row))
                self.draft_planner.note_proposed(state.spec, sampled.drafts.get(slot), sampled.draft_lengths.get(slot))
            outputs.append(output)
            if output.finish_reason:
                self._free(state, stopped=True, invalidate=output.finish_reason == "error")
        if self.settings.max_draft_len:
            self.draft_planner.note_step(plan, sampled)
        self._num_committed += 1
        return outputs + [output for state in scored.values() for output in state.report_scores()]

    def _take_back_rejected(self, plan: SchedulerOutput, sampled: ModelRunnerOutput) -> dict[int, int]:
        """Corrects each verified request for its rejected drafts, and returns the tokens that it keeps, by slot."""
        num_kept, tokens_per_block = {}, self.settings.tokens_per_block
        for run, kept in zip(plan.verifies, sampled.num_kept, strict=False):  # A graph also counts its plain decodes.
            if (state := self._in_oldest_step(run.slot)) is None:
                continue
            num_kept[run.slot], num_drafts, start = kept, len(run.token_ids) - 1, len(state.token_ids) - 1
            state.blocks.num_computed_tokens -= len(run.token_ids) - kept
            state.num_drafts_in_flight -= num_drafts
            if kept <= num_drafts:  # Only the drafts may have taken it to its length limit.
                self._decoding[run.slot] = state
            replays = [Replay(kept, run.slot, run.slot)]
            if run.snapshot_slot is not None:
                state.num_snapshots_in_flight -= 1
                if (up_to_boundary := kept - (start + kept) % tokens_per_block) > 0:
                    self.kv_cache_manager.note_snapshot_rolled(state.blocks, start + kept)
                    replays.append(Replay(up_to_boundary, run.slot, run.snapshot_slot))
            if self._is_pipelined:
                self._replays += replays
            if num_drafts and state.spec:
                self.draft_planner.note_verified(state.spec, num_drafts, kept - 1)
        return num_kept

    def _in_oldest_step(self, slot: int) -> RequestState | None:
        """Returns the request that had the slot when the oldest uncommitted step was planned, unless it has left."""
        state = self.running.get(slot)
        return state if state and state.admitted_at is not None and state.admitted_at <= self._num_committed else None


def _sync_page_table(blocks: RequestBlocks, plan: SchedulerOutput) -> None:
    """Sends the ranks whatever their page table lacks of the request's pages."""
    if blocks.num_synced_pages < len(blocks.pages):
        plan.page_table_updates.append(PageTableUpdate(blocks.slot, *blocks.take_unsynced_pages()))
