"""Under DEP, an all-to-all dispatches tokens to the ranks that hold their experts, and another combines the results."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kimi_launch.kernels.moe.topk import Routing
from kimi_launch.workers.distributed.group import Group

# It maps tokens and their routing to the weighted sum over the experts that this rank holds.
RunLocalExperts = Callable[[Tensor, Routing], Tensor]

_ROW_ALIGNMENT = 16  # bytes, for vector loads


def run_on_expert_ranks(
    group: Group,
    local_experts: RunLocalExperts,
    x: Tensor,
    routing: Routing,
    num_tokens_across_dp: Sequence[int],
    max_tokens: int,
) -> Tensor:
    """Returns the whole routed sum for this rank's tokens. It works in pieces that bring a rank at most `max_tokens`.

    A token goes once to each rank, however many of its experts that rank holds. With 16 experts chosen
    over 16 ranks most ranks hold one, and leaving out the rest would make the splits depend on the
    routing, which the host would have to wait for in every layer. They depend on `num_tokens_across_dp` alone.
    """
    word = torch.int16 if x.itemsize == 2 else torch.int32  # a copy of single bytes would be slower
    x_row, id_row, weight_row = (part.view(word) for part in (x, routing.expert_ids, routing.weights))
    x_words, routing_words = x_row.shape[1], id_row.shape[1]
    padding = x_row.new_empty(len(x), -(x_words + 2 * routing_words) % (_ROW_ALIGNMENT // word.itemsize))
    fields = [x_row, padding, id_row, weight_row]  # these travel as one message, not three

    piece = max(1, max_tokens // group.size)
    results = []
    for first in range(0, max(num_tokens_across_dp), piece):
        theirs = [min(max(tokens - first, 0), piece) for tokens in num_tokens_across_dp]
        mine = theirs[group.rank]
        copies = [mine] * group.size
        packed = torch.cat([field[first : first + mine].expand(group.size, -1, -1) for field in fields], dim=2)
        arrived = group.all_to_all(packed.contiguous().flatten(0, 1), copies, theirs)
        expert_ids = arrived[:, -2 * routing_words : -routing_words].view(torch.int32)
        weights = arrived[:, -routing_words:].view(torch.float32)
        partial = local_experts(arrived[:, :x_words].view(x.dtype), Routing(expert_ids, weights))
        results.append(group.all_to_all(partial, theirs, copies).view(group.size, mine, x.shape[1]).sum(dim=0))
    return results[0] if len(results) == 1 else torch.cat(results)
