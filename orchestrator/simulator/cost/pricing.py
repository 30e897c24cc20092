"""Prices turn counts into seconds: a time for each launch and peer, and then the bytes, the FLOPs and the serial steps.

Those three overlap, though not perfectly, so their times are combined as the root of the sum of their squares.

A kernel on the auxiliary stream shares the device, so it hides only its launch. A collective there takes no time for as
long as the routed experts run.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from kimi_launch.orchestrator.simulator.cost.profile import FAMILIES, Profile
from kimi_launch.orchestrator.simulator.cost.work import Collective, Count, Work

TERMS = ("launch_s", "bytes_per_s", "flops_per_s", "serial_s", "peer_s")  # in the order of the counts in `Work`
_OPERATORS_BY_PART = {
    "dense GEMMs": ("gemm", "fp8_linear", "sliced_linear"),
    "routed experts": ("experts", "experts_workspace"),
    "KDA": ("short_conv", "kda_prefill", "kda_decode", "kda_verify", "kda_replay"),
    "MLA": ("mla_store", "head_product", "mla_prefill", "mla_prefill_workspace", "mla_decode", "sparse_mla"),
    "indexer": (
        *("indexer_store", "indexer_merge"),
        *("indexer_prefill", "indexer_prefill_workspace", "indexer_decode", "indexer_decode_workspace"),
    ),
    "residual mix": ("residual_mix",),
    "other kernels": ("route", "gated_activation", "row_norm", "draw", "block_attention", "markov_draw", "torch"),
}
PARTS = {operator: part for part, operators in _OPERATORS_BY_PART.items() for operator in operators}
_AUX_COLLECTIVES = "collectives on the auxiliary stream"


class Price(NamedTuple):
    """A price is the device's time for some counts, and the launches that the host makes for them."""

    seconds: float
    launches: float
    parts: dict[str, float]


def link_work(collective: Collective) -> Work:
    """Returns a collective as work for the links within a node or an NVLink domain, by the bytes that a rank sends.

    A message is pipelined in chunks, whose best number grows as the root of its size.
    """
    kind, ranks, size, _, times, _ = collective
    from_one_rank = kind in ("broadcast", "receive")
    sent = size if from_one_rank else size * (ranks - 1) / ranks * (2 if kind.endswith("all_reduce") else 1)
    return Work(
        kind,
        "all_gather" if from_one_rank or kind == "reduce_scatter" else kind,  # Each is one pass round a ring.
        1,
        sent,
        serial=math.sqrt(sent),
        peers=ranks - 1,
        times=times,
    )


def network_work(collective: Collective, domain: int) -> Work | None:
    """Returns what a collective asks of each rank's own network adapter, if its ranks are in several domains."""
    near = max(domain // collective.stride, 1)
    if collective.ranks <= near:
        return None
    if collective.kind == "all_to_all":
        sent = collective.bytes * (collective.ranks - near) / collective.ranks
    else:  # rings cross between two nodes once each, and there is one for each adapter
        sent = link_work(collective).bytes / near
    return Work(collective.kind, "network", 1, sent, times=collective.times)


def overlapped(parts: dict[str, float]) -> dict[str, float]:
    """Returns a whole step's parts, less the time of the collectives that run beneath the routed experts."""
    parts = dict(parts)
    if (exposed_s := parts.pop(_AUX_COLLECTIVES, 0.0) - parts.get("routed experts", 0.0)) > 0:
        parts["collectives"] += exposed_s
    return parts


def _part_of(count: Count) -> str:
    if isinstance(count, Work):
        return PARTS[count.operator]
    return _AUX_COLLECTIVES if count.on_aux_stream else "collectives"


class Prices:
    """These are one profile's prices, for ranks of which `domain` neighbours need no network."""

    def __init__(self, profile: Profile, domain: int) -> None:
        self._domain = domain
        self._unit_s = {family: [profile.unit_s(f"{family}.{term}") for term in TERMS] for family in FAMILIES}

    def seconds(self, count: Count) -> float:
        if isinstance(count, Collective):
            within, across = self.seconds(link_work(count)), network_work(count, self._domain)
            return max(within, self.seconds(across)) if across else within
        _, family, launches, moved, flops, serial, peers, times, on_aux_stream = count
        launch_s, byte_s, flop_s, serial_s, peer_s = self._unit_s[family]
        overlapped_s = math.hypot(moved * byte_s, flops * flop_s, serial * serial_s)
        return times * (launches * launch_s * (not on_aux_stream) + peers * peer_s + overlapped_s)

    def of(self, counts: Iterable[Count], part: str | None = None) -> Price:
        """Adds up counts, under their operators' parts or all under one."""
        parts: dict[str, float] = {}
        launches = 0.0
        for count in counts:
            name = part or _part_of(count)
            parts[name] = parts.get(name, 0.0) + self.seconds(count)
            launches += count.times * (1 if isinstance(count, Collective) else count.launches)
        return Price(sum(parts.values()), launches, parts)
