"""A replica's ranks without a model: every page, slot and host unit holds the tokens that made it.

Answers come from what the caches hold, so a stale, shared or half-copied unit fails an assertion.
"""

from dataclasses import replace
from types import SimpleNamespace

from kimi_launch.workers.step import NOT_FINITE, PLACEHOLDER, ModelRunnerOutput, Prefill, SchedulerOutput
from tests.support.workers.host_copies import units_of

IN_FLIGHT = "in flight"


def next_token(token_ids):
    return hash(tuple(token_ids)) % 3


class PretendRank:
    """It is a `Runner`, whose steps are done once they have started."""

    def __init__(self, settings):
        self.tokens_per_block, self.owners = settings.tokens_per_block, settings.parallel_config.dcp_size
        self.host_bytes, self.draft_len = settings.host_cache_size, settings.max_draft_len
        self.tables, self.pages, self.states, self.host = {}, {}, {}, {}
        self.ungathered = set()
        self.transfers = {}  # under way: (transfer, what its sources held when it started)
        self.stop_ids, self.newest = {}, {}  # by slot; the newest token is followed by its drafts
        self.poisoned = None  # a slot whose logits are not finite
        self.end = lambda transfer_id: True  # True or False ends an awaited transfer, and None leaves it under way

    def run(self, plan):
        return self.finish(self.start(plan))

    def start(self, plan):
        self.ungathered -= set(plan.cache.gathers)
        self.copy(plan.cache.copies)
        for transfer in plan.cache.transfers:
            self.start_transfer(transfer)
        step = SimpleNamespace(plan=plan, sampled=self.forward(plan), transfers={})
        assert plan.cache.awaited == list(self.transfers)
        for transfer_id in plan.cache.awaited:
            if (succeeded := self.end(transfer_id)) is not None:
                self.finish_transfer(transfer_id, succeeded)
                step.transfers[transfer_id] = succeeded
        return step

    def is_done(self, step):
        return True

    def finish(self, step):
        return step.sampled

    def copy(self, pairs):
        for source, target in pairs:
            assert self.states[source] != IN_FLIGHT
            self.write(self.states, target, self.states[source])

    def write(self, pool, unit, contents):
        assert pool.get(unit) != IN_FLIGHT
        pool[unit] = contents

    def forward(self, plan):
        for slot, first, pages in plan.page_table_updates:
            self.tables[slot] = self.tables.get(slot, [])[:first] + pages
        for request in plan.new_requests:
            self.stop_ids[request.slot], self.newest[request.slot] = request.stop_ids, []
        assert all(plan.decode_positions)  # only prefill resets a slot
        decodes = zip(plan.decode_slots, plan.decode_positions, plan.decode_token_ids, strict=True)
        chunks = [(slot, prefix_len, self.filled(slot, [token_id]), ()) for slot, prefix_len, token_id in decodes]
        sampled = ModelRunnerOutput()
        for run in plan.verifies:
            chunks.append(self.verify(run, sampled))
        for slot, prefix_len, token_ids, checkpoints in chunks + [(*p[:3], p.snapshots) for p in plan.prefills]:
            seen = self.states[slot] if prefix_len else ()
            assert len(seen) == prefix_len, "a hit without its checkpoint"
            for tokens, snapshot_slot in checkpoints:
                self.write(self.states, snapshot_slot, seen + tuple(token_ids[:tokens]))
            self.write(self.states, slot, seen := seen + tuple(token_ids))
            for index, page in enumerate(self.tables[slot][: -(-len(seen) // self.tokens_per_block)]):
                assert page >= self.owners, "a reserved page"
                start, end = index * self.tokens_per_block, (index + 1) * self.tokens_per_block
                if start < prefix_len:
                    assert page not in self.ungathered
                    assert self.pages[page] == seen[: min(end, prefix_len)]
                if end > prefix_len:
                    self.write(self.pages, page, seen[:end])
                    self.ungathered.discard(page)
        for slot in plan.sampled_requests()[0][len(plan.verifies) :]:
            sampled.token_ids.append(self.sample(slot, self.states[slot]))
            self.newest[slot] = [max(sampled.token_ids[-1], 0)]
        for slot in plan.proposing:
            sampled.drafts[slot] = self.draft(self.states[slot] + tuple(self.newest[slot]))
            sampled.draft_lengths[slot] = len(self.states[slot]) % (1 + self.draft_len)
            self.newest[slot] += sampled.drafts[slot]
        return sampled

    def filled(self, slot, token_ids):
        return [self.newest[slot][row] if each == PLACEHOLDER else each for row, each in enumerate(token_ids)]

    def draft(self, seen):
        """About three drafts in four are right."""
        for _ in range(self.draft_len):
            seen += ((next_token(seen) + (hash(seen) % 4 == 0)) % 3,)
        return list(seen[-self.draft_len :])

    def sample(self, slot, seen):
        return NOT_FINITE if slot == self.poisoned else next_token(seen)

    def verify(self, run, sampled):
        """Returns the kept tokens as a chunk. A page that has only rejected ones is spoiled."""
        seen, token_ids, size = self.states[run.slot], self.filled(run.slot, run.token_ids), self.tokens_per_block
        assert run.prefix_len <= len(seen) <= run.prefix_len + run.slack
        samples = [self.sample(run.slot, (*seen, *token_ids[: row + 1])) for row in range(len(token_ids))]
        stands = [
            each == sample and each not in self.stop_ids[run.slot]
            for each, sample in zip(token_ids, [token_ids[0], *samples], strict=False)
        ]
        kept = [*stands, False].index(False)
        sampled.token_ids += samples
        sampled.num_kept.append(kept)
        self.newest[run.slot] = [max(samples[max(kept - 1, 0)], 0)]
        for index in range(-(-(len(seen) + kept) // size), -(-(len(seen) + len(samples)) // size)):
            self.write(self.pages, self.tables[run.slot][index], "rejected")
        to_boundary = kept - (len(seen) + kept) % size
        checkpoints = [(to_boundary, run.snapshot_slot)] if run.snapshot_slot and to_boundary > 0 else []
        return run.slot, len(seen), token_ids[:kept], checkpoints

    def units(self, transfer):
        for kind, unit, copy in units_of(transfer, self.owners):
            yield self.pages if kind == "pages" else self.states, unit, copy

    def start_transfer(self, transfer):
        sources = []
        for pool, unit, copy in self.units(transfer):
            sources.append(pool[unit] if transfer.to_host else self.host[copy])
            assert sources[-1] != IN_FLIGHT
            if transfer.to_host:
                assert pool is self.states or unit not in self.ungathered
                assert all(0 <= start < start + size <= self.host_bytes for runs in copy for start, size in runs)
                for overwritten in [other for other in self.host if overlap(copy, other)]:
                    assert self.host.pop(overwritten) != IN_FLIGHT
                self.host[copy] = IN_FLIGHT
            else:
                self.write(pool, unit, IN_FLIGHT)
        self.transfers[transfer.id] = transfer, sources

    def finish_transfer(self, transfer_id, succeeded):
        transfer, sources = self.transfers.pop(transfer_id)
        for (pool, unit, copy), source in zip(self.units(transfer), sources, strict=True):
            assert (pool[unit] if transfer.to_host else self.host[copy]) == source, "reused in flight"
            if transfer.to_host:
                self.host[copy] = source if succeeded else "torn"
            else:
                pool[unit] = source if succeeded else "torn"
                self.ungathered |= {unit} if pool is self.pages else set()


class PretendPipeline(PretendRank):
    """It is the last stage, and also runs an earlier one, which learns only from the plans which drafts were kept."""

    def __init__(self, settings):
        super().__init__(settings)
        self.earlier, self.records = PretendRank(settings), {}

    def start(self, plan):
        assert PLACEHOLDER not in plan.decode_rows()[2]
        earlier, kept = self.earlier, [each for each in plan.replays if each.target_slot == each.slot]
        for num_tokens, slot, _ in kept:
            saves = tuple(
                (each.num_tokens, each.target_slot) for each in plan.replays if each.slot == slot != each.target_slot
            )
            chunk = Prefill(slot, len(earlier.states[slot]), self.records.pop(slot)[:num_tokens], False, [], saves)
            earlier.forward(SchedulerOutput(prefills=[chunk]))
        self.records |= {run.slot: run.token_ids for run in plan.verifies}
        step = super().start(plan)
        earlier.end = step.transfers.get
        earlier.start(replace(plan, verifies=[], proposing=[]))
        return step


def overlap(one, other):
    by_owner = zip(one, other, strict=True)
    return any(a < b + m and b < a + n for ours, theirs in by_owner for a, n in ours for b, m in theirs)
