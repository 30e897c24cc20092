"""A step's kernels get whole pools, and the fake GPU cannot see which pages and slots they use. The plan says."""

from collections import defaultdict


def declare_cache_use(gpu, rank):
    """From now on, a step races with any host transfer of its own pages and slots that is not known to have ended."""
    runner, tokens_per_block, owners = (
        rank.runner,
        rank.settings.tokens_per_block,
        rank.settings.parallel_config.dcp_size,
    )
    launch, tables = runner._forward, defaultdict(dict)
    pages, states = rank.kv_tensors.byte_views("mla_attention"), rank.kv_tensors.byte_views("mamba")

    def own_pages(slot, entries):
        held = (tables[slot][entry] for entry in entries)
        return [
            pool[page // owners]
            for page in held
            if page % owners == rank.parallel_state.rank % owners
            for pool in pages
        ]

    def declaring(step):
        plan = step.plan
        for slot, first, granted in plan.page_table_updates:
            tables[slot].update(enumerate(granted, first))
        spans = [
            (slot, prefix_len, 1) for slot, prefix_len in zip(plan.decode_slots, plan.decode_positions, strict=True)
        ]
        spans += [(each.slot, each.prefix_len, len(each.token_ids)) for each in plan.prefills]
        spans += [(run.slot, run.prefix_len, run.slack + len(run.token_ids)) for run in plan.verifies]
        slots = [slot for slot, _, _ in spans] + [slot for each in plan.prefills for _, slot in each.snapshots]
        slots += [each.snapshot_slot for each in plan.verifies if each.snapshot_slot is not None]
        reads, writes = [], [pool[slot] for slot in slots for pool in states]
        for slot, prefix_len, length in spans:
            reads += own_pages(slot, range(prefix_len // tokens_per_block))
            writes += own_pages(
                slot, range(prefix_len // tokens_per_block, -(-(prefix_len + length) // tokens_per_block))
            )
        gpu.touch("a step", reads, writes)
        return launch(step)

    runner._forward = declaring
