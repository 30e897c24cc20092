"""Continuous batching: which tokens run in each step, and what becomes of the tokens that it samples."""

from kimi_launch.workers.kv_cache.manager import KVCacheManager
from kimi_launch.workers.messages import Request, RequestOutput, SchedulerStats
from kimi_launch.workers.scheduler.draft_runs import DraftRuns
from kimi_launch.workers.scheduler.encoder_cache import EncoderCache
from kimi_launch.workers.scheduler.grammar import MatcherFactory
from kimi_launch.workers.scheduler.overlap import Lookahead
from kimi_launch.workers.scheduler.roster import EVICTION_LEAD_STEPS, Roster, Running
from kimi_launch.workers.scheduler.spec_decode import DraftPlanner
from kimi_launch.workers.spec.memory.kv_cache import unit_bytes
from kimi_launch.workers.spec.memory.sizing import PoolSizes, image_rows
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import ModelRunnerOutput, NewRequestData, Prefill, SchedulerOutput


class Scheduler:
    def __init__(self, settings: EngineSettings, sizes: PoolSizes, matchers: MatcherFactory | None = None) -> None:
        self.settings = settings
        self.kv_cache_manager = KVCacheManager(settings, sizes)
        self.roster = Roster(settings, self.kv_cache_manager)
        self.drafts = DraftPlanner(settings)
        self._runs = DraftRuns(self.roster, self.drafts)
        self._lookahead = Lookahead(self.roster)
        self._matchers = matchers
        self._features = EncoderCache(image_rows(settings))
        self._pages_wanted_soon = 0  # by sequences whose last page is nearly full
        self._overlap = not settings.disable_overlap_scheduler and not settings.max_draft_len
        self._page_bytes = unit_bytes(settings, "mla_attention") / settings.parallel_config.dcp_size
        self._slot_bytes = unit_bytes(settings, "mamba")

    @property
    def has_requests(self) -> bool:
        return bool(self.roster.running or self.roster.waiting)

    @property
    def stats(self) -> SchedulerStats:
        cache, tiers = self.kv_cache_manager, self.kv_cache_manager.block_pool
        kept_pages = len(tiers.idle) + sum(tiers.leaving)
        used_pages = tiers.pages.used - kept_pages
        return SchedulerStats(
            running=len(self.roster.running),
            waiting=len(self.roster.waiting),
            used_pages=used_pages,
            used_bytes=int(used_pages * self._page_bytes) + cache.slots.used * self._slot_bytes,
            preemptions=self.roster.preemptions,
            device_hit_tokens=cache.device_hit_tokens,
            host_hit_tokens=cache.host_hit_tokens,
            cached_bytes=int(kept_pages * self._page_bytes) + tiers.snapshot_slots.used * self._slot_bytes,
            host_bytes=tiers.host.used_bytes if tiers.host else 0,
            verifications=self.drafts.verifications,
            drafted_tokens=self.drafts.drafted_tokens,
            accepted_tokens=self.drafts.accepted_tokens,
        )

    def add_request(self, request: Request) -> None:
        self.roster.submit(request)

    def abort_request(self, request_id: int) -> None:
        self.roster.cancel(request_id)

    def schedule(self) -> SchedulerOutput:
        plan, roster = SchedulerOutput(), self.roster
        budget, tokens_per_block, preemptions = (
            self.settings.max_num_tokens,
            self.settings.tokens_per_block,
            roster.preemptions,
        )
        roster.starved = self._pages_wanted_soon = 0
        if self.settings.max_draft_len:
            self._runs.begin_step()
        for running in list(roster.running.values()):
            request_blocks = running.request_blocks
            if request_blocks.slot not in roster.running or request_blocks.restoring:
                continue
            start = request_blocks.num_computed_tokens
            in_mid_page = request_blocks.num_synced_pages * tokens_per_block - start > EVICTION_LEAD_STEPS
            if running.plain and budget and in_mid_page and start + 1 == len(request_blocks.token_ids):
                plan.decode_slots.append(request_blocks.slot)
                plan.decode_positions.append(start)
                plan.decode_token_ids.append(request_blocks.token_ids[start])
                budget -= 1
            elif roster.find_page(running):
                budget -= self._advance(running, plan, budget)
        while budget and not roster.starved and roster.preemptions == preemptions and (admitted := roster.admit()):
            if not admitted.request_blocks.restoring:
                # If it must wait for a step that holds it whole, later arrivals wait behind it.
                budget -= self._advance(admitted, plan, budget) or budget
        plan.cache = self.kv_cache_manager.take_orders(roster.starved + self._pages_wanted_soon)
        plan.overlaps = self._overlap and bool(plan.decode_slots) and not (plan.prefills or plan.allowed)
        return plan

    def schedule_ahead(self, last: SchedulerOutput) -> SchedulerOutput | None:
        """The step after `last`, which has not been committed. None: it must be, and then `schedule` is needed."""
        return self._lookahead.plan_after(last)

    def update_from_output(self, plan: SchedulerOutput, sampled: ModelRunnerOutput) -> list[RequestOutput]:
        roster, checkpoints, tokens_per_block = (
            self.roster,
            self.kv_cache_manager.snapshots,
            self.settings.tokens_per_block,
        )
        for running in map(roster.running.get, plan.decode_slots):
            if running:
                request_blocks = running.request_blocks
                request_blocks.num_computed_tokens += 1
                if request_blocks.num_computed_tokens % tokens_per_block == 0 and not self._lookahead.has_moved_on(
                    plan, running
                ):
                    checkpoints.roll(request_blocks, request_blocks.num_computed_tokens)
        for prefill in plan.prefills:
            running = roster.running[prefill.slot]
            running.request_blocks.num_computed_tokens += len(prefill.token_ids)
            if prefill.samples and running.request_blocks.num_computed_tokens % tokens_per_block == 0:
                checkpoints.roll(running.request_blocks, running.request_blocks.num_computed_tokens)
            if running.sequence.prompt_logprobs is not None:
                running.sequence.prompt_logprobs += sampled.prompt_logprobs.get(prefill.slot, [])
        outputs = (self._runs.emit if self.settings.max_draft_len else self._emit_tokens)(plan, sampled)
        for prefill in plan.prefills:
            if prefill.snapshots and prefill.slot in roster.running:
                checkpoints.publish_saved(roster.running[prefill.slot].request_blocks)
        if sampled.transfers:
            roster.end_transfers(sampled.transfers)
        return outputs

    def _emit_tokens(self, plan: SchedulerOutput, sampled: ModelRunnerOutput) -> list[RequestOutput]:
        outputs, token_ids, logprobs = [], sampled.token_ids, sampled.logprobs
        for row, running in enumerate(map(self.roster.running.get, plan.plain_slots())):
            if running:
                outputs.append(output := running.sequence.extend(token_ids[row], logprobs.get(row)))
                if output.finish_reason:
                    self.roster.release(running, spoiled=output.finish_reason == "error")
        return outputs

    def _advance(self, running: Running, plan: SchedulerOutput, budget: int) -> int:
        """Plan as many of the sequence's uncached tokens as the budget allows, and return how many."""
        sequence, request_blocks = running.sequence, running.request_blocks
        start, length = request_blocks.num_computed_tokens, len(sequence.token_ids)
        end = min(length, start + budget)
        # A preempted sequence may have outgrown a whole step, and is then cut up whatever the setting.
        must_fit = not self.settings.enable_chunked_prefill and length - start <= self.settings.max_num_tokens
        if not budget or (must_fit and end < length):
            return 0
        if not running.started:
            self._start(running, plan)
        images = self._features.parts(sequence.request, start, end) if sequence.request.images else ()
        # A lone token may still be a prefill: only that starts a slot's state afresh, or takes an image's features.
        decodes, run = 0 < start == length - 1 and not images, None
        if drafting := sequence.drafting:
            self._runs.prepare(running, drafting, end, plan)
            run = self._runs.verify(running, drafting, budget) if decodes else None
        running.grant_pages(plan)
        if run:
            plan.verifies.append(run)
            end = start + len(run.token_ids)
        elif decodes:
            plan.decode_slots.append(request_blocks.slot)
            plan.decode_positions.append(start)
            plan.decode_token_ids.append(sequence.token_ids[start])
            running.plain = not (drafting or sequence.matcher)
        else:
            scored = [] if sequence.prompt_logprobs is None else sequence.token_ids[start + 1 : end + 1]
            checkpoints = self.kv_cache_manager.snapshots.plan(request_blocks, end)
            plan.prefills.append(
                Prefill(
                    request_blocks.slot,
                    start,
                    sequence.token_ids[start:end],
                    end == length,
                    scored,
                    checkpoints,
                    images,
                )
            )
        if end == length and sequence.matcher:
            plan.allowed[request_blocks.slot] = sequence.matcher.allowed()
        self._pages_wanted_soon += self.roster.wants_page_soon(running, end)
        return end - start

    def _start(self, running: Running, plan: SchedulerOutput) -> None:
        sequence, request = running.sequence, running.sequence.request
        history = (request.prompt, sequence.output_ids) if request.sampling.penalised else ([], [])
        plan.new_requests.append(
            NewRequestData(running.request_blocks.slot, request.sampling, *history, request.stop_ids)
        )
        if sequence.cached_tokens is None:
            sequence.cached_tokens = running.request_blocks.num_computed_tokens
        if request.constraint and sequence.matcher is None:
            assert self._matchers, "this engine was made without grammars"
            sequence.matcher = self._matchers(request.constraint)
        if self.settings.max_draft_len and sequence.drafting is None:
            sequence.drafting = self.drafts.start(sequence.token_ids)
        running.started = True
