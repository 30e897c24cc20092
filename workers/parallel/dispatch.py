"""Under DEP, carry tokens to the ranks that hold their experts, and the results back."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kimi_launch.workers.parallel.group import Group

# (tokens, expert ids, weights) to the weighted sum over the experts that this rank holds
LocalExperts = Callable[[Tensor, Tensor, Tensor], Tensor]

_ROW_ALIGNMENT = 16  # bytes, for vector loads


def run_on_expert_ranks(
    group: Group,
    local_experts: LocalExperts,
    routed: tuple[Tensor, Tensor, Tensor],
    rank_tokens: Sequence[int],
    max_tokens: int,
) -> Tensor:
    """The whole routed sum for this rank's tokens, in pieces that bring a rank at most `max_tokens`.

    A token goes once to each rank, however many of its experts that rank holds. With 16 experts chosen
    over 16 ranks most ranks hold one, and leaving out the rest would make the splits depend on the
    routing, which the host would have to wait for in every layer. They depend on `rank_tokens` alone.
    """
    x, expert_ids, weights = routed
    x_row, id_row, weight_row = (part.contiguous().view(torch.uint8) for part in routed)
    x_bytes, routing_bytes = x_row.shape[1], id_row.shape[1]
    padding = x_row.new_empty(len(x), -(x_bytes + 2 * routing_bytes) % _ROW_ALIGNMENT)
    packed = torch.cat([x_row, padding, id_row, weight_row], dim=1)  # one message, not three

    piece = max(1, max_tokens // group.size)
    results = []
    for first in range(0, max(rank_tokens), piece):
        theirs = [min(max(tokens - first, 0), piece) for tokens in rank_tokens]
        mine = theirs[group.rank]
        copies = [mine] * group.size
        arrived = group.all_to_all(packed[first : first + mine].repeat(group.size, 1), copies, theirs)
        partial = local_experts(
            arrived[:, :x_bytes].view(x.dtype),
            arrived[:, -2 * routing_bytes : -routing_bytes].view(expert_ids.dtype),
            arrived[:, -routing_bytes:].view(weights.dtype).contiguous(),
        )
        results.append(group.all_to_all(partial, theirs, copies).view(group.size, mine, x.shape[1]).sum(dim=0))
    return results[0] if len(results) == 1 else torch.cat(results)
