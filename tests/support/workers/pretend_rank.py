"""A replica's ranks without a model: every page, slot and host unit holds the tokens that made it.

Answers come from what the caches hold, so a stale, shared or half-copied unit fails an assertion.
"""

from kimi_launch.workers.step import NOT_FINITE, ModelRunnerOutput

IN_FLIGHT = "in flight"


def next_token(token_ids):
    return hash(tuple(token_ids)) % 3


class PretendRank:
    def __init__(self, settings):
        self.tokens_per_block, self.owners = settings.tokens_per_block, settings.parallel_config.dcp_size
        self.host_bytes = settings.host_cache_size
        self.tables, self.pages, self.states, self.host = {}, {}, {}, {}
        self.ungathered = set()
        self.transfers = {}  # under way: (transfer, what its sources held when it started)
        self.samples = []  # the last step's
        self.poisoned = None  # a slot whose logits are not finite

    def run(self, plan, end=lambda transfer_id: True):
        """`end` decides each awaited transfer: True or False ends it, and None leaves it under way."""
        self.ungathered -= set(plan.cache.gathers)
        self.copy(plan.cache.copies)
        for transfer in plan.cache.transfers:
            self.start(transfer)
        sampled = self.forward(plan)
        assert [each for each in plan.cache.awaited if each in self.transfers or not plan.ahead] == list(self.transfers)
        for transfer_id in list(self.transfers):
            if (succeeded := end(transfer_id)) is not None:
                self.finish(transfer_id, succeeded)
                sampled.transfers[transfer_id] = succeeded
        return sampled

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
        assert all(plan.decode_positions)  # only prefill resets a slot
        token_ids = [self.samples[row] for row in plan.decode_token_ids] if plan.ahead else plan.decode_token_ids
        decodes = zip(plan.decode_slots, plan.decode_positions, token_ids, strict=True)
        chunks = [(slot, prefix_len, [token_id], ()) for slot, prefix_len, token_id in decodes]
        verified = [token_id for run in plan.verifies for token_id in self.verify(run, chunks)]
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
        slots = plan.sampled_rows()[0][len(verified) :]
        self.samples = verified + [self.sample(slot, self.states[slot]) for slot in slots]
        return ModelRunnerOutput(self.samples)

    def sample(self, slot, seen):
        return NOT_FINITE if slot == self.poisoned else next_token(seen)

    def verify(self, run, chunks):
        """The samples. The kept tokens join `chunks`, and a page that has only rejected ones is spoiled."""
        seen = self.states[run.slot]
        samples = [self.sample(run.slot, (*seen, *run.token_ids[: row + 1])) for row in range(len(run.token_ids))]
        kept = len(run.rejection_sample(samples))
        to_boundary = kept - (run.prefix_len + kept) % self.tokens_per_block
        checkpoints = [(to_boundary, run.snapshot_slot)] if run.snapshot_slot and to_boundary > 0 else []
        chunks.append((run.slot, run.prefix_len, run.token_ids[:kept], checkpoints))
        for index in range(
            -(-(run.prefix_len + kept) // self.tokens_per_block),
            -(-(run.prefix_len + len(samples)) // self.tokens_per_block),
        ):
            self.write(self.pages, self.tables[run.slot][index], "rejected")
        return samples

    def units(self, transfer):
        for pool, units in ((self.pages, transfer.pages), (self.states, transfer.states)):
            for unit, copy in units:
                assert copy.owner == (unit % self.owners if pool is self.pages else None)
                yield pool, unit, copy

    def start(self, transfer):
        sources = []
        for pool, unit, copy in self.units(transfer):
            sources.append(pool[unit] if transfer.to_host else self.host[copy])
            assert sources[-1] != IN_FLIGHT
            if transfer.to_host:
                assert pool is self.states or unit not in self.ungathered
                assert all(
                    0 <= start < start + size <= self.host_bytes for runs in copy.extents for start, size in runs
                )
                for overwritten in [other for other in self.host if overlap(copy, other)]:
                    assert self.host.pop(overwritten) != IN_FLIGHT
                self.host[copy] = IN_FLIGHT
            else:
                self.write(pool, unit, IN_FLIGHT)
        self.transfers[transfer.id] = transfer, sources

    def finish(self, transfer_id, succeeded):
        transfer, sources = self.transfers.pop(transfer_id)
        for (pool, unit, copy), source in zip(self.units(transfer), sources, strict=True):
            assert (pool[unit] if transfer.to_host else self.host[copy]) == source, "reused in flight"
            if transfer.to_host:
                self.host[copy] = source if succeeded else "torn"
            else:
                pool[unit] = source if succeeded else "torn"
                self.ungathered |= {unit} if pool is self.pages else set()


def overlap(one, other):
    by_owner = zip(one.extents, other.extents, strict=True)
    return any(a < b + m and b < a + n for ours, theirs in by_owner for a, n in ours for b, m in theirs)
