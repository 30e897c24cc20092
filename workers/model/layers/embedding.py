"""The embedding and the LM head, over this rank's share of the vocabulary."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_launch.kernels.dense.linear import Dense
from kimi_launch.kernels.sampling import Noise, TopKTopP, unpack_argmax
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.weights import Weights


class VocabShard:
    """The token ids that this rank scores. All shares have one width, so the last may end in padding."""

    def __init__(self, ctx: ModelContext) -> None:
        self.replica = ctx.parallel_state.attn_tp_group
        self.size = ctx.config.vocab_size
        self.width = -(-self.size // self.replica.size)
        self.first = self.replica.rank * self.width
        self.ids = slice(min(self.first, self.size), min(self.first + self.width, self.size))
        self.columns = slice(self.ids.stop - self.ids.start)  # those of the logits that are not padding
        self._draw = ctx.kernels.draw

    def pick(self, scores: Tensor, noise: Noise | None, limits: TopKTopP | None, *, failed: int) -> Tensor:
        """Each row's token over all the shares, the same on every rank. Only `limits` need the scores gathered."""
        if limits is None:
            return unpack_argmax(self.replica.all_gather(self._draw(scores, self.first, noise)), failed)
        whole = self.replica.all_gather(scores).transpose(0, 1).flatten(1)
        return unpack_argmax(self._draw(whole, 0, noise, limits)[None], failed)


class VocabParallelEmbedding:
    def __init__(self, ctx: ModelContext, weights: Weights) -> None:
        self.share = VocabShard(ctx)
        self.embedding = weights["embed"]
        self.lm_head = Dense(weights["lm_head"])

    def embed(self, token_ids: Tensor) -> Tensor:
        replica, width = self.share.replica, self.share.width
        if replica.size == 1:
            return F.embedding(token_ids, self.embedding)
        elsewhere = token_ids // width != replica.rank
        rows = F.embedding(token_ids % width, self.embedding)
        return replica.all_reduce(rows.masked_fill_(elsewhere[:, None], 0.0))

    def logits(self, hidden: Tensor) -> Tensor:
        """FP32, since BF16 would make ties: [rows, the share's width], with -inf for its padding."""
        logits = self.lm_head.fp32(hidden)
        if self.share.columns.stop < self.share.width:
            logits[:, self.share.columns.stop :] = -torch.inf
        return logits
