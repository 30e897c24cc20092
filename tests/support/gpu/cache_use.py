"""A step's kernels get whole pools, and the fake GPU cannot see which pages and slots they use. The plan says."""

from collections import defaultdict


def declare_cache_use(gpu, rank):
    """From now on, a step races with any host transfer of its own pages and slots that is not known to have ended."""
    runner, page_size, owners = rank.runner, rank.settings.page_size, rank.settings.layout.context_ranks
    launch, tables = runner.launch, defaultdict(dict)
    pages, states = rank.pools.byte_views("mla_attention"), rank.pools.byte_views("mamba")

    def own_pages(slot, entries):
        held = (tables[slot][entry] for entry in entries)
        return [pool[page // owners] for page in held if page % owners == rank.mesh.rank % owners for pool in pages]

    def declaring(plan):
        for slot, first, granted in plan.grants:
            tables[slot].update(enumerate(granted, first))
        spans = [(slot, past, 1) for slot, past in zip(plan.decode_slots, plan.decode_positions, strict=True)]
        spans += [(each.slot, each.past, len(each.token_ids)) for each in (*plan.prefills, *plan.verifies)]
        slots = [slot for slot, _, _ in spans] + [slot for each in plan.prefills for _, slot in each.checkpoints]
        slots += [each.checkpoint_slot for each in plan.verifies if each.checkpoint_slot is not None]
        reads, writes = [], [pool[slot] for slot in slots for pool in states]
        for slot, past, length in spans:
            reads += own_pages(slot, range(past // page_size))
            writes += own_pages(slot, range(past // page_size, -(-(past + length) // page_size)))
        gpu.touch("a step", reads, writes)
        return launch(plan)

    runner.launch = declaring
