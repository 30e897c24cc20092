"""The token dispatcher takes a rank's own tokens to the experts on all ranks of its stage, and their results back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kimi_launch.kernels.moe.topk import Routing
from kimi_launch.workers.distributed.group import Group, RunLocalExperts

_ROW_ALIGNMENT = 16  # bytes, for vector loads


class TokenDispatcher:
    """The dispatcher sends tokens out by an all-gather, and combines the experts' results by a reduce-scatter.

    A token thus goes once to each rank. With 16 experts chosen over 16 ranks most ranks hold one, and leaving out the
    rest would make NCCL's sizes depend on the routing, which the host would have to wait for in every layer. The
    group's routed dispatch keeps such counts on the device, and takes the steps for which it was found to be faster.
    """

    def __init__(self, tp_group: Group, pieces: Sequence[Sequence[int]]) -> None:
        """`pieces` has every rank's number of tokens, for each call of the experts. Usually there is one call."""
        self._group, self._pieces = tp_group, pieces

    def __call__(self, local_experts: RunLocalExperts, x: Tensor, routing: Routing) -> Tensor:
        """Returns the whole routed sum for this rank's tokens, and not a partial one.

        `local_experts` may be given rows that hold no token. Their ids are all -1, and their other values undefined.
        """
        routed_dispatch, sizes = self._group.routed_dispatch, self._pieces[0]
        if routed_dispatch and len(self._pieces) == 1 and routed_dispatch.takes(sizes):
            self._group.entered += 1
            return routed_dispatch(local_experts, x, routing, sizes)
        return self._gather_and_scatter(local_experts, x, routing)

    def _gather_and_scatter(self, local_experts: RunLocalExperts, x: Tensor, routing: Routing) -> Tensor:
        word = torch.int16 if x.itemsize == 2 else torch.int32  # a copy of single bytes would be slower
        x_row, id_row, weight_row = (part.view(word) for part in (x, routing.expert_ids, routing.weights))
        x_words, routing_words = x_row.shape[1], id_row.shape[1]
        padding = x_row.new_empty(len(x), -(x_words + 2 * routing_words) % (_ROW_ALIGNMENT // word.itemsize))
        packed = torch.cat([x_row, padding, id_row, weight_row], dim=1)  # these travel as one message, not three

        group, results = self._group, []
        for sizes, own in zip(self._pieces, packed.split([sizes[group.rank] for sizes in self._pieces]), strict=True):
            arrived = group.all_gather_rows(own, sizes)
            expert_ids = arrived[:, -2 * routing_words : -routing_words].view(torch.int32)
            weights = arrived[:, -routing_words:].view(torch.float32)
            partial_sum = local_experts(arrived[:, :x_words].view(x.dtype), Routing(expert_ids, weights))
            results.append(group.reduce_scatter_rows(partial_sum, sizes))
        return results[0] if len(results) == 1 else torch.cat(results)
