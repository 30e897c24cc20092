"""The embedding and the LM head, over this rank's share of the vocabulary."""

import torch.nn.functional as F
from torch import Tensor

from kimi_launch.kernels.linear import linear_fp32
from kimi_launch.workers.model.rig import Rig
from kimi_launch.workers.model.weights import Weights


class Vocabulary:
    def __init__(self, rig: Rig, weights: Weights) -> None:
        self.replica = rig.mesh.replica
        self.size = rig.config.vocab
        self.embedding = weights["embed"]
        self.lm_head = weights["lm_head"]

    def embed(self, token_ids: Tensor) -> Tensor:
        if self.replica.size == 1:
            return F.embedding(token_ids, self.embedding)
        share = len(self.embedding)
        elsewhere = token_ids // share != self.replica.rank
        rows = F.embedding(token_ids % share, self.embedding)
        return self.replica.all_reduce(rows.masked_fill_(elsewhere[:, None], 0.0))

    def logits(self, hidden: Tensor) -> Tensor:
        """FP32 [rows, vocabulary], on every rank of the replica."""
        shares = self.replica.all_gather(linear_fp32(hidden, self.lm_head))  # BF16 would make ties
        return shares.transpose(0, 1).flatten(1)[:, : self.size]
