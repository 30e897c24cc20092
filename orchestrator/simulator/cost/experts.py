"""These functions count the routed experts' work on one rank, with their dispatch."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kimi_launch.kernels.registry.support import (
    MAX_SORTED_CELLS,
    MXFP4_GROUP,
    expert_workspace_rows,
)
from kimi_launch.kernels.registry.tuning_file import MAX_COMBINED_TOKENS
from kimi_launch.orchestrator.simulator.cost.operators import (
    FP32,
)
from kimi_launch.orchestrator.simulator.cost.rank import Rank
from kimi_launch.orchestrator.simulator.cost.routing import ExpertLoad, busiest_load
from kimi_launch.orchestrator.simulator.cost.work import Collective, Counts, Work, repeated, torch_kernels


class Experts(NamedTuple):
    """These are the routed experts of one layer, as a rank holds each of them."""

    hidden: int
    width: int
    expert_bytes: int
    top_k: int
    value_bytes: int
    ep_size: int
    fp8_activations: bool = False

    def call(self, tokens: int, load: ExpertLoad, *, sorts: bool) -> Iterator[Work]:
        """Counts a sort, two grouped GEMMs and a sum. The kernel for an overflow is launched, and finds none.

        The family's time for a launch is a third of a whole call's fixed time. So where the second GEMM takes over the
        sum, what is taken off is one small kernel's launch.
        """
        may_overflow = expert_workspace_rows(tokens * self.top_k, 1, self.ep_size) < tokens * self.top_k
        rows = (tokens + load.tokens) * self.hidden * self.value_bytes + 2 * tokens * self.top_k * FP32
        flops = 6 * load.pairs * self.hidden * self.width
        family = "experts_fp8" if self.fp8_activations else "experts"
        other_launches = sorts + may_overflow + self.fp8_activations - (tokens <= MAX_COMBINED_TOKENS)
        yield Work("experts", family, 3, load.experts * self.expert_bytes + rows, flops)
        yield Work("experts", "elementwise", other_launches, 0)
        yield self._workspace(tokens, load.pairs)

    def _workspace(self, tokens: int, pairs: int) -> Work:
        """In MXFP8, every token is rounded and written once more, and only the results keep the model's dtype."""
        work = experts_workspace(pairs, self.hidden, self.width, self.value_bytes)
        if not self.fp8_activations:
            return work
        rounded = tokens * self.hidden + pairs * (self.hidden + 2 * self.width)
        return work._replace(bytes=rounded * (1 + 1 / MXFP4_GROUP) + 2 * pairs * self.hidden * self.value_bytes)


def experts_workspace(pairs: float, hidden: int, width: int, value_bytes: int) -> Work:
    """Each pair gathers its token, and its activations and its result are written and read again."""
    return Work("experts_workspace", "elementwise", 0, pairs * (3 * hidden + 2 * width) * value_bytes)


def routed_experts(rank: Rank, rows: Sequence[int], own_rows: int, distinct: int) -> Counts:
    """Counts all layers' routed experts, given each replica's rows, of which `distinct` in all differ."""
    if pieces := rank.settings.dispatch_pieces(rows):
        return repeated(rank.moe.layers, _dispatched_experts(rank, pieces, rank.layout.own_rows(own_rows), distinct))
    held = rank.model.moe.num_experts // rank.layout.ep_size
    routed_in_order = own_rows * max(16, 1 << (held - 1).bit_length()) <= MAX_SORTED_CELLS
    return repeated(rank.moe.layers, _local_experts(rank, own_rows, distinct, sorts=not routed_in_order))


def _dispatched_experts(rank: Rank, pieces: Sequence[Sequence[int]], own_tokens: int, distinct: int) -> Counts:
    """Every token goes to every rank of the stage. Each piece reads its experts' weights again."""
    ranks, result_bytes = rank.layout.tp_size, rank.model.expert_hidden_size * rank.value_bytes
    packed_bytes = 16 * math.ceil((result_bytes + 2 * rank.model.moe.num_experts_per_token * FP32) / 16)
    yield torch_kernels(1, 2 * own_tokens * packed_bytes)
    for arrived in map(sum, pieces):
        yield Collective("all_gather", ranks, arrived * packed_bytes)
        yield from _local_experts(rank, arrived, distinct, sorts=True)
        yield Collective("reduce_scatter", ranks, arrived * result_bytes)
    if len(pieces) > 1:
        yield torch_kernels(1, 2 * own_tokens * result_bytes)


def _local_experts(rank: Rank, tokens: int, distinct: int, *, sorts: bool) -> Counts:
    config, weights = rank.model.moe, rank.moe.weights
    held, gate_up, _ = weights["experts.gate_up"].shape
    expert_bytes = sum(each.bytes for name, each in weights.items() if name.startswith("experts.")) // held
    experts = Experts(
        rank.model.expert_hidden_size,
        gate_up // 2,
        expert_bytes,
        config.num_experts_per_token,
        rank.value_bytes,
        rank.layout.ep_size,
        rank.settings.fp8_activations,
    )
    pieces = math.ceil(tokens / rank.settings.max_expert_tokens)
    for piece in range(pieces):
        own = tokens // pieces + (piece < tokens % pieces)
        load = busiest_load(config, rank.layout.ep_size, own, min(own, distinct))
        yield from experts.call(own, load, sorts=sorts or pieces > 1)
