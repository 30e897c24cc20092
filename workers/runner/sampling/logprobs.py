"""Log-probabilities are worked out on the device, and read back once the step is done."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_launch.workers.messages import Logprobs, LogprobTable
from kimi_launch.workers.model.layers.embedding import VocabShard


class Scores(NamedTuple):
    """Scores hold each row's log-probability of its chosen token, and its top log-probabilities with their ids."""

    chosen: Tensor  # [rows]
    top_values: Tensor  # [rows, top log-probabilities]
    top_ids: Tensor

    def read(self, num_top_logprobs: Sequence[int]) -> list[Logprobs]:
        """Returns the rows as Python values, each cut to its own number of top log-probabilities."""
        rows = zip(self.chosen.tolist(), self.top_ids.tolist(), self.top_values.tolist(), num_top_logprobs, strict=True)
        return [Logprobs(chosen, list(zip(ids[:n], values[:n], strict=True))) for chosen, ids, values, n in rows]

    def read_table(self) -> LogprobTable:
        columns = self.chosen[:, None].view(torch.int32), self.top_ids.int(), self.top_values.view(torch.int32)
        return LogprobTable(self.top_ids.shape[1], bytearray(torch.cat(columns, dim=1).cpu().numpy().tobytes()))


def score(shard: VocabShard, logits: Tensor, token_ids: Tensor, num_top_logprobs: int) -> Scores:
    """Computes the log-probabilities. The ranks exchange only their vocabulary shards' sums and best tokens."""
    column = (token_ids - shard.first)[:, None]
    here = column.clamp(0, shard.width - 1)
    chosen = logits.gather(1, here).masked_fill_(column != here, -torch.inf)
    values, columns = logits.topk(best := min(num_top_logprobs, shard.width))
    parts = logits.logsumexp(dim=1, keepdim=True), chosen, values, (columns + shard.first).double()
    totals, chosen, values, ids = shard.attn_tp_group.all_gather(torch.cat(parts, dim=1)).split(
        [1, 1, best, best], dim=2
    )

    total = totals.logsumexp(dim=0)
    values, places = values.transpose(0, 1).flatten(1).topk(min(num_top_logprobs, shard.size))
    top_ids = ids.transpose(0, 1).flatten(1).gather(1, places).long()
    return Scores((chosen.amax(dim=0) - total).squeeze(1).float(), (values - total).float(), top_ids)
