"""The scheduler and both tiers under any traffic, in tiny pools, with slow and failing transfers."""

import random
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kimi_launch.workers.engine.core import EngineCore
from kimi_launch.workers.engine.pipeline import PipelinedEngineCore
from kimi_launch.workers.engine.sync import StepSync
from kimi_launch.workers.kv_cache.hashing import event_hashes
from kimi_launch.workers.messages import Request
from kimi_launch.workers.scheduler.scheduler import Scheduler
from kimi_launch.workers.spec.drafter_config import read_drafter_config
from kimi_launch.workers.spec.memory.sizing import PoolSizes, host_page_bytes, host_state_bytes
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from tests.support.golden import K3_SHAPES
from tests.support.workers.engines import settings_for
from tests.support.workers.pretend_rank import PretendPipeline, PretendRank, next_token

pytestmark = pytest.mark.slow

MAX_SEQ_LEN = 24
HOSTS = [(0, 0), (3, 0), (1, 1), (6, 2), (20, 5), (200, 50)]  # room for (pages, checkpoints)
RUNS = 90
PARTITIONS = [(), (), (), (5, 4), (1, 6, 2)]
DRAFT_MODEL = read_drafter_config(K3_SHAPES.with_name("kimi-k3-dspark-shapes"))
DRAFTING = [(0, None), (0, None), (2, None), (7, None), (1, DRAFT_MODEL), (3, DRAFT_MODEL), (7, DRAFT_MODEL)]


class Traffic(RuleBasedStateMachine):
    scheduler = None

    @initialize(
        tokens_per_block=st.integers(1, 5),
        owners=st.sampled_from([1, 1, 2, 4]),
        spare_pages=st.integers(0, 5),
        checkpoints=st.sampled_from([0, 1, 2, 4, 30]),
        host=st.sampled_from(HOSTS),
        batch=st.integers(1, 4),
        budget=st.integers(1, 30),
        chunked=st.booleans(),
        interval=st.sampled_from([0, 3, 8]),
        seed=st.integers(0, 2**16),
        drafts=st.sampled_from(DRAFTING),
    )
    def launch(
        self, tokens_per_block, owners, spare_pages, checkpoints, host, batch, budget, chunked, interval, seed, drafts
    ):
        limits = {"max_batch_size": batch, "max_num_tokens": budget, "max_seq_len": MAX_SEQ_LEN}
        limits |= {
            "tokens_per_block": tokens_per_block,
            "enable_chunked_prefill": chunked,
            "periodic_snapshot_interval": interval,
        }
        partition = PARTITIONS[seed % len(PARTITIONS)]
        layout = ParallelConfig(4, 4, dcp_size=owners, pp_size=len(partition) or 1)
        limits |= {"parallel_config": layout, "pp_partition": partition, "cache_events": "full"}
        limits |= {"max_draft_len": drafts[0], "drafter": drafts[1], "draft_backoff": False}
        limits |= {"disable_overlap_scheduler": seed % 8 == 7}
        bare = settings_for(**limits)
        host_bytes = host[0] * host_page_bytes(bare) + host[1] * host_state_bytes(bare)
        self.settings = settings_for(**limits, host_cache_size=host_bytes)
        sizes = PoolSizes(bare.rank_pages_for(MAX_SEQ_LEN) + spare_pages, checkpoints)
        self.scheduler, self.rank = (
            Scheduler(self.settings, sizes),
            (PretendPipeline if partition else PretendRank)(self.settings),
        )
        self.pool, self.random = self.scheduler.kv_cache_manager.block_pool, random.Random(seed)
        self.engine = (PipelinedEngineCore if partition else EngineCore)(
            self.scheduler, self, StepSync(lambda plan: None)
        )
        self.texts, self.open, self.announced, self.seen = [[]], {}, set(), Counter()
        self.admitted_before_reset, self.may_have_cached = set(), False

    @rule(kept=st.integers(0, MAX_SEQ_LEN), added=st.integers(0, 12), max_tokens=st.integers(0, 15))
    def arrive(self, kept, added, max_tokens):
        """Part or all of an earlier conversation, and something new."""
        prompt = self.random.choice(self.texts)[:kept] + self.random.choices(range(3), k=added) or [0]
        prompt = prompt[: min(self.settings.max_prompt_tokens, MAX_SEQ_LEN - 1)]
        salt = self.random.choice([None, None, None, "other"])
        stop_ids = frozenset(self.random.choice([[], [], [2]]))
        request = Request(id=len(self.texts), prompt=prompt, max_tokens=max_tokens, cache_salt=salt, stop_ids=stop_ids)
        self.texts.append(list(prompt))
        self.open[request.id] = request
        self.scheduler.add_request(request)

    @precondition(lambda self: self.open)
    @rule()
    def cancel(self):
        self.scheduler.abort_request(self.open.pop(self.random.choice(list(self.open))).id)

    @rule()
    def reset_prefix_cache(self):
        self.scheduler.reset_prefix_cache()
        self.announced.clear()
        self.admitted_before_reset = {state.blocks for state in self.scheduler.running.values()}
        self.may_have_cached = False
        self.events_describe_the_tree()

    @rule(steps=st.integers(1, 12), slow=st.booleans(), failing=st.booleans())
    def run(self, steps, slow, failing):
        for _ in range(steps):
            self.step([True] * 4 + [None] * 8 * slow + [False] * failing)

    @rule(slot=st.integers(1, 4))
    def meet_a_nan(self, slot):
        self.rank.poisoned = slot
        self.step([True, None])
        self.rank.poisoned = None

    def start(self, plan):
        """This and the next two make it the engine's runner."""
        admitted = {state.blocks for state in self.scheduler.running.values()}
        self.may_have_cached |= not admitted <= self.admitted_before_reset
        assert plan.tokens <= self.settings.max_num_tokens
        self.plan = plan
        self.seen["prefilled ahead"] += plan.ahead and bool(plan.prefills)
        self.seen["decoded ahead"] += plan.ahead and bool(plan.decode_slots)
        self.seen["verified ahead"] += any(run.slack for run in plan.verifies)
        self.seen["replayed into a snapshot"] += any(each.target_slot != each.slot for each in plan.replays)
        self.seen["three in flight"] += len(self.engine._in_flight) > 1
        return self.rank.start(plan)

    def is_done(self, step):
        return self.random.random() < 0.3

    def finish(self, step):
        return self.rank.finish(step)

    def step(self, endings):
        self.rank.end = lambda _: self.random.choice(endings)
        for output in self.engine.step():
            request, text = self.open[output.request_id], self.texts[output.request_id]
            assert output.cached_tokens < len(request.prompt)
            for token_id in output.token_ids:
                assert token_id == next_token(text)
                assert len(text) == len(request.prompt) or text[-1] not in request.stop_ids
                text.append(token_id)
            if output.finish_reason == "length":
                assert len(text) == min(len(request.prompt) + request.max_tokens, MAX_SEQ_LEN)
            if output.finish_reason:
                del self.open[request.id]
        self.events_describe_the_tree()

    @invariant()
    def events_describe_the_tree(self):
        if self.scheduler is None:
            return
        for event in self.scheduler.take_events():
            units = {(event.kind, event.medium, block) for block in event.hashes}
            if event.stored:
                assert not units & self.announced
                parent = {("mla_attention", medium, event.parent) for medium in ("GPU", "CPU")}
                assert event.parent is None or parent & self.announced
                assert len(event.token_ids) == len(event.hashes) * self.settings.tokens_per_block
                self.announced |= units
            else:
                assert units <= self.announced
                self.announced -= units
        nodes, pool, held = self.pool.tree.nodes(), self.pool, set()
        assert self.may_have_cached or not nodes
        for node in nodes:
            assert len(node.pages) == node.size or (node.host_pages and not node.pages)
            assert node.host_pages is None or len(node.host_pages.owners) == node.size
            assert node.ref_count or node.children or node.resumable
            assert node.in_tree
            assert node.start == (node.parent.end if node.parent else 0) < node.end
            assert node.slot is None or node.pages or node.state_ref_count
            assert (node in pool.evictable) == bool(node.pages and not node.ref_count)
            hashes = event_hashes(node.digests)
            for medium, pages, state in (("GPU", node.pages, node.slot), ("CPU", node.host_pages, node.host_state)):
                held |= {("mla_attention", medium, block) for block in hashes if pages}
                held |= {("mamba", medium, block) for block in hashes[-1:] if state}
        assert held == self.announced
        assert pool.num_evictable == sum(node.size for node in pool.evictable)
        for units in ([page for node in nodes for page in node.pages], [node.slot for node in nodes if node.slot]):
            assert len(set(units)) == len(units)

    def teardown(self):
        if self.scheduler is None:
            return
        for _ in range(3000):
            self.step([True])
            if not (self.plan.has_work or self.scheduler.has_requests):
                break
        assert not self.open, "stalled"
        assert (self.scheduler.stats.used_pages, self.scheduler.stats.used_bytes) == (0, 0)
        self.reset_prefix_cache()
        load = self.scheduler.stats
        assert (self.pool.pages.num_used, self.pool.snapshot_slots.num_used, load.cached_bytes, load.host_bytes) == (
            0,
        ) * 4


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=300, stateful_step_count=60, derandomize=True, deadline=None)


def test_long_runs_reach_every_path():
    """Hypothesis favours short histories, in which the host seldom fills or gives anything back."""
    seen = Counter()
    for seed in range(RUNS):
        draw, traffic = random.Random(seed), Traffic()
        pools = [draw.choice([1, 2, 4]), draw.randint(0, 5), draw.choice([1, 2, 4, 30]), draw.choice(HOSTS[1:])]
        steps = [draw.randint(1, 4), draw.randint(1, 30), draw.random() < 0.8, draw.choice([0, 3, 8])]
        traffic.launch(draw.randint(1, 5), *pools, *steps, seed, drafts=DRAFTING[seed % len(DRAFTING)])
        for _ in range(80):
            for _ in range(draw.choice([1, 1, 3])):
                traffic.arrive(draw.choice([3, 12, 40]), draw.randint(0, 12), draw.randint(0, 14))
            traffic.run(draw.randint(1, 14), slow=draw.random() < 0.5, failing=draw.random() < 0.2)
            restoring = [each for each in traffic.scheduler.running.values() if each.blocks.restoring]
            if restoring and draw.random() < 0.5:
                traffic.scheduler.abort_request(traffic.open.pop(restoring[0].request.id).id)
                seen["cancelled in mid-transfer"] += 1
            elif draw.random() < 0.03:
                traffic.meet_a_nan(1)
            if draw.random() < (0.3 if restoring else 0.03):
                under_way = [transfer.to_host for transfer, _ in traffic.rank.transfers.values()]
                seen["reset in mid-offload"] += True in under_way
                seen["reset in mid-restore"] += False in under_way
                seen["reset in mid-step"] += bool(traffic.engine._in_flight)
                traffic.reset_prefix_cache()
        load = traffic.scheduler.stats
        seen.update(device=load.device_hit_tokens, host=load.host_hit_tokens, preempted=load.preemptions)
        seen.update(accepted=load.accepted_tokens, rejected=load.drafted_tokens - load.accepted_tokens)
        seen.update(traffic.seen)
        traffic.teardown()
    assert len(seen) == 14
    assert min(seen.values()) >= 10, seen
