"""These functions count the KV cache's copies on one rank, as `workers/runner/offload.py` makes them."""

import math
from collections import Counter

from kimi_launch.orchestrator.simulator.cost.rank import Rank
from kimi_launch.orchestrator.simulator.cost.work import Collective, Counts, Work, repeated, torch_kernels
from kimi_launch.workers.spec.memory.sizing import TRANSFER_PIECE_BYTES
from kimi_launch.workers.step import KVLoad, KVTransfer


def state_copies(rank: Rank, copies: int) -> Counts:
    for group in rank.cache_groups:
        if group.kind == "mamba" and copies:
            yield torch_kernels(copies * len(group.arrays), 2 * copies * group.unit_bytes)


def gathers(rank: Rank, pages: int) -> Counts:
    """Counts the gathering of restored pages from the ranks that each kept a share. Owners hold them evenly."""
    holders, owners = rank.layout.num_kv_replicas, rank.layout.dcp_size
    sizes = [group.unit_bytes for group in rank.cache_groups if group.kind == "mla_attention"]
    if holders == 1 or not pages or not sizes:
        return
    own = math.ceil(pages / owners)
    pieces = math.ceil(own / max(1, TRANSFER_PIECE_BYTES // sum(sizes)))
    yield torch_kernels(pieces)
    for page_bytes in sizes:
        gathered = own * page_bytes / pieces
        scattered = torch_kernels(1 + holders, 2 * gathered * (1 + 1 / holders))
        yield from repeated(pieces, [Collective("all_gather", holders, gathered, stride=owners), scattered])


def transfer(rank: Rank, copies: KVTransfer) -> Counts:
    """Counts a transfer on the rank that has the most to move. It packs the units on the device, in pieces."""
    by_owner = Counter(page % rank.layout.dcp_size for page in copies.pages)
    shares = {
        "mla_attention": max(by_owner.values(), default=0) / rank.layout.num_kv_replicas,
        "mamba": len(copies.states),
    }
    for group in rank.cache_groups:
        if moved := shares[group.kind] * group.unit_bytes:
            pieces = math.ceil(moved / TRANSFER_PIECE_BYTES)
            yield torch_kernels(pieces * (2 + len(group.arrays)), (4 if copies.to_host else 2) * moved)
            yield Work("torch", "host_link", pieces, moved)


def load(rank: Rank, pages: KVLoad) -> Counts:
    """Counts a load on the rank that has the most to read. It is priced as over the network, even within a rack."""
    by_owner = Counter(page % rank.layout.dcp_size for page in pages.pages)
    shares = {"mla_attention": max(by_owner.values(), default=0), "mamba": int(pages.remote_slot is not None)}
    for group in rank.cache_groups:
        if moved := shares[group.kind] * group.unit_bytes:
            pieces = max(math.ceil(moved / TRANSFER_PIECE_BYTES), len(group.arrays))
            yield Work("torch", "network", pieces, moved)
            yield torch_kernels(pieces, 2 * moved)
