"""Where each page and state snapshot of a transfer lies on the host."""

from kimi_launch.workers.kv_cache.extents import cut, joined


def units_of(transfer, owners):
    """Yields "pages" or "states", the unit's number, and its own runs for each owner."""
    for owner, extents in enumerate(transfer.host_pages):
        pages = [page for page in transfer.pages if page % owners == owner]
        for page, runs in zip(pages, shared_out(extents, len(pages)), strict=True):
            yield "pages", page, tuple(runs if other == owner else () for other in range(owners))
    by_owner = [shared_out(extents, len(transfer.states)) for extents in transfer.host_states]
    for slot, *copy in zip(transfer.states, *by_owner, strict=True):
        yield "states", slot, tuple(copy)


def shared_out(extents, count):
    total = sum(size for _, size in extents)
    assert total % count == 0 if count else total == 0
    for _ in range(count):
        runs, extents = cut(extents, total // count)
        yield joined((run,) for run in runs)
