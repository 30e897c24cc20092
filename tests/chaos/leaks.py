"""Once all requests have ended, nothing may be left of them in the router, the policies or the schedulers."""

from kimi_launch.workers.kv_cache.hashing import event_hashes


def assert_at_rest(router, instances):
    assert not router.in_flight
    for instance in instances:
        assert instance.link.silence_s() == 0, "it still owes outputs"
        for replica, ranks in zip(instance.link.replicas, instance.replicas, strict=True):
            assert not any((replica.exports, replica.imports, replica.carried_by, replica.resets)), "a router's table"
            scheduler, connector = ranks.scheduler, ranks.scheduler.kv_connector
            assert not any((scheduler.has_requests, connector._exports, connector._imports)), "a scheduler's table"
            assert (scheduler.stats.used_pages, scheduler.stats.used_bytes) == (0, 0), "pages or slots"
            assert replica.stats == scheduler.stats
            assert ranks.is_asleep
            if replica.policy:
                load = replica.policy._loads[replica.place]
                assert not any((load.contexts, load.prefills, load.context_tokens, load.prefill_tokens)), "a load"
                assert indexed(replica) == cached(scheduler), "the prefix index is out of step"


def assert_empty(instances):
    """The prefix cache has been reset."""
    for ranks in (ranks for instance in instances for ranks in instance.replicas):
        pool = ranks.scheduler.kv_cache_manager.block_pool
        used = pool.pages.num_used, pool.snapshot_slots.num_used, ranks.scheduler.stats.host_bytes
        assert used == (0, 0, 0), "pages, snapshots or host bytes"


def indexed(replica):
    held = replica.policy._index._replicas[replica.place]._hashes
    return {(*key, block) for key, blocks in held.items() for block in blocks}


def cached(scheduler):
    held = set()
    for node in scheduler.kv_cache_manager.block_pool.tree.nodes():
        hashes = event_hashes(node.digests)
        for medium, pages, state in (("GPU", node.pages, node.slot), ("CPU", node.host_pages, node.host_state)):
            held |= {("mla_attention", medium, block) for block in hashes if pages}
            held |= {("mamba", medium, block) for block in hashes[-1:] if state}
    return held
