"""Log-probabilities: worked out on the device, and read back once the step is done."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_launch.workers.messages import Logprobs
from kimi_launch.workers.model.layers.embedding import VocabShard


class Scores(NamedTuple):
    chosen: Tensor  # [rows]
    top_values: Tensor  # [rows, alternatives]
    top_ids: Tensor

    def read(self, alternatives: Sequence[int]) -> list[Logprobs]:
        """With each row cut to its own number of alternatives."""
        rows = zip(self.chosen.tolist(), self.top_ids.tolist(), self.top_values.tolist(), alternatives, strict=True)
        return [Logprobs(chosen, list(zip(ids[:n], values[:n], strict=True))) for chosen, ids, values, n in rows]


def score(share: VocabShard, logits: Tensor, token_ids: Tensor, alternatives: int) -> Scores:
    """The ranks exchange only their shares' sums and best tokens."""
    column = (token_ids - share.first)[:, None]
    here = column.clamp(0, share.width - 1)
    chosen = logits.gather(1, here).masked_fill_(column != here, -torch.inf)
    values, columns = logits.topk(best := min(alternatives, share.width))
    parts = logits.logsumexp(dim=1, keepdim=True), chosen, values, (columns + share.first).double()
    totals, chosen, values, ids = share.replica.all_gather(torch.cat(parts, dim=1)).split([1, 1, best, best], dim=2)

    total = totals.logsumexp(dim=0)
    values, places = values.transpose(0, 1).flatten(1).topk(min(alternatives, share.size))
    top_ids = ids.transpose(0, 1).flatten(1).gather(1, places).long()
    return Scores((chosen.amax(dim=0) - total).squeeze(1).float(), (values - total).float(), top_ids)
