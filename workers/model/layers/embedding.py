"""The embedding and the LM head work on this rank's shard of the vocabulary."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_launch.kernels.sampling import Noise, TopKTopP, unpack_argmax
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.forward_batch import ImageRows
from kimi_launch.workers.model.layers.linear import plain_projection
from kimi_launch.workers.model.weights import Weights


class VocabShard:
    """A vocabulary shard is the range of token ids that this rank embeds and scores.

    All ranks' shards have one width, so the last may end in padding.
    """

    def __init__(self, ctx: ModelContext) -> None:
        self.attn_tp_group = ctx.parallel_state.attn_tp_group
        self.size = ctx.config.vocab_size
        self.width = -(-self.size // self.attn_tp_group.size)
        self.first = self.attn_tp_group.rank * self.width
        self.ids = slice(min(self.first, self.size), min(self.first + self.width, self.size))
        self.columns = slice(self.ids.stop - self.ids.start)  # those of the logits that are not padding
        self._draw = ctx.kernels.draw

    def peaks(self, scores: Tensor) -> Tensor:
        """Returns each row's greatest score over all the shards, as [rows, 1]."""
        return self.attn_tp_group.all_gather(scores.amax(dim=1, keepdim=True)).amax(dim=0)

    def pick(self, scores: Tensor, noise: Noise | None, limits: TopKTopP | None, *, failed: int) -> Tensor:
        """Samples each row's token over all the shards, and returns the same ids on every rank.

        The ranks exchange only their best tokens, unless top-k or top-p (`limits`) needs the scores gathered.
        """
        if limits is None:
            return unpack_argmax(self.attn_tp_group.all_gather(self._draw(scores, self.first, noise)), failed)
        whole = self.attn_tp_group.all_gather(scores).transpose(0, 1).flatten(1)
        return unpack_argmax(self._draw(whole, 0, noise, limits)[None], failed)


class VocabParallelEmbedding:
    """This layer holds the rank's rows of the embedding."""

    def __init__(self, ctx: ModelContext, weights: Weights) -> None:
        self.attn_tp_group = ctx.parallel_state.attn_tp_group
        self.embedding = weights["embed"]

    def partial_sum(self, token_ids: Tensor, images: ImageRows | None = None) -> Tensor:
        """Looks up the tokens of this rank's shard, and leaves the others zero. The first rank has the images."""
        group, width = self.attn_tp_group, len(self.embedding)
        if group.size == 1:
            rows = F.embedding(token_ids, self.embedding)
        else:
            elsewhere = token_ids // width != group.rank
            rows = F.embedding(token_ids % width, self.embedding).masked_fill_(elsewhere[:, None], 0.0)
        if images is None:
            return rows
        return (
            rows.index_fill_(0, images.rows, 0.0) if group.rank else rows.index_copy_(0, images.rows, images.features)
        )


class LMHead:
    """This layer holds the rank's rows of the LM head, as vLLM's `ParallelLMHead` does."""

    def __init__(self, ctx: ModelContext, weights: Weights) -> None:
        self.vocab_shard = VocabShard(ctx)
        self.matrix = plain_projection(ctx, weights["lm_head"])

    def logits(self, hidden_states: Tensor) -> Tensor:
        """Returns [rows, the shard's width], with -inf for its padding. It is FP32, since BF16 would make ties."""
        logits = self.matrix.fp32(hidden_states)
        shard = self.vocab_shard
        if shard.columns.stop < shard.width:
            logits[:, shard.columns.stop :] = -torch.inf
        return logits
