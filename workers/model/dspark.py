"""DSpark: a small transformer that reads the target's hidden states and fills in a block of masked tokens.

The block's own rows never enter a page. They are attended to beside the cached ones and then dropped, so the
draft group holds only rows that are final, and needs no rule of its own in any tier.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.kernels.dense.linear import linear, per_head_product
from kimi_launch.kernels.mla.cache_rows import store_rows
from kimi_launch.kernels.sampling import Noise
from kimi_launch.workers.distributed.dcp import attend_at_owners
from kimi_launch.workers.model.aux_hidden_states import AuxHiddenStates
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.forward_batch import LayerArrays
from kimi_launch.workers.model.layers.embedding import VocabParallelEmbedding
from kimi_launch.workers.model.layers.rope import Rope, rotate
from kimi_launch.workers.model.weights import Weights
from kimi_launch.workers.spec.drafter_config import DrafterConfig


class DraftKV(NamedTuple):
    """The cached rows that each sequence's block sees."""

    arrays: LayerArrays
    table: Tensor  # int32 [sequences, width]
    lengths: Tensor  # int32 [sequences]


class BlockAttention:
    """MLA with rotary keys, in which a block's tokens all see the whole context and each other."""

    def __init__(self, ctx: ModelContext, config: DrafterConfig, weights: Weights, rope: Rope, layer: int) -> None:
        self.layer = layer  # among the cache's, where the drafter's follow the target's
        self.ctx, self.shape, self.eps = ctx, config.mla, config.rms_norm_eps
        self.heads = self.shape.num_attention_heads // ctx.parallel_state.attn_tp_group.size
        self.scale = (self.shape.qk_nope_head_dim + self.shape.qk_rope_head_dim) ** -0.5 * rope.score_factor
        self.in_proj = weights["in_proj"]
        self.sections = weights.sections("in_proj")
        self.row_proj = self.in_proj[self.sections[0] :]
        self.query_norm = weights.get("query_norm")
        self.query_up = weights.get("query_up")
        self.latent_norm = weights["latent_norm"]
        kv_up = weights["kv_up"].view(self.heads, -1, self.shape.kv_lora_rank)
        self.key_up, self.value_up = kv_up.split([self.shape.qk_nope_head_dim, self.shape.v_head_dim], dim=1)
        self.out_proj = weights["out_proj"]

    def remember(self, x: Tensor, turns: Tensor, arrays: LayerArrays, places: Tensor) -> None:
        store_rows(arrays[self.layer][0], places, self._row(linear(x, self.row_proj), turns))

    def __call__(self, x: Tensor, turns: Tensor, context: DraftKV) -> Tensor:
        shape, sequences = self.shape, len(context.lengths)
        query, row = linear(x, self.in_proj).split(self.sections, dim=1)
        if self.query_up is not None:
            query = linear(F.rms_norm(query, query.shape[1:], self.query_norm, self.eps), self.query_up)
        own, shared = query.unflatten(1, (self.heads, -1)).split(
            [shape.qk_nope_head_dim, shape.qk_rope_head_dim], dim=2
        )
        folded = torch.cat([per_head_product(own, self.key_up), rotate(shared, turns[:, None])], dim=2)
        # A block's tokens share one length, so they go to the kernel as further heads of one token.
        folded = folded.view(sequences, -1, shape.row_width)
        block = self._row(row, turns).view(sequences, -1, shape.row_width).float()

        def attend(queries: Tensor) -> tuple[Tensor, Tensor]:
            (pages,) = context.arrays[self.layer]
            return self.ctx.kernels.mla_decode(
                queries, pages, context.table, context.lengths, shape.kv_lora_rank, self.scale
            )

        cached, owners_lse = attend_at_owners(self.ctx.parallel_state.dcp_group, attend, folded)
        scores = torch.cat([owners_lse.permute(1, 2, 0), (folded.float() @ block.mT).mul_(self.scale)], dim=2)
        of_context, of_block = scores.softmax(dim=2).split([len(owners_lse), block.shape[1]], dim=2)
        mixed = torch.baddbmm(cached * of_context.sum(dim=2, keepdim=True), of_block, block[..., : shape.kv_lora_rank])
        heads = per_head_product(mixed.to(x.dtype).view(len(x), self.heads, -1), self.value_up.mT)
        return self.ctx.parallel_state.attn_tp_group.all_reduce(linear(heads.flatten(1), self.out_proj))

    def _row(self, projected: Tensor, turns: Tensor) -> Tensor:
        latent, key = projected.split([self.shape.kv_lora_rank, self.shape.qk_rope_head_dim], dim=1)
        return torch.cat([F.rms_norm(latent, latent.shape[1:], self.latent_norm, self.eps), rotate(key, turns)], dim=1)


class DraftLayer:
    def __init__(self, ctx: ModelContext, config: DrafterConfig, weights: Weights, rope: Rope, layer: int) -> None:
        self.replica, self.eps = ctx.parallel_state.attn_tp_group, config.rms_norm_eps
        self.attention_norm = weights["input_layernorm.weight"]
        self.attention = BlockAttention(ctx, config, weights.under("attention"), rope, layer)
        self.ffn_norm = weights["post_attention_layernorm.weight"]
        self.activation = Activation(None)  # SiLU, whatever the target's is
        self.gate_up, self.down = weights["ffn.gate_up"], weights["ffn.down"]

    def __call__(self, x: Tensor, turns: Tensor, context: DraftKV) -> Tensor:
        x = x + self.attention(F.rms_norm(x, x.shape[1:], self.attention_norm, self.eps), turns, context)
        gated = self.activation(linear(F.rms_norm(x, x.shape[1:], self.ffn_norm, self.eps), self.gate_up))
        return x + self.replica.all_reduce(linear(gated, self.down))


class DSpark:
    def __init__(
        self, ctx: ModelContext, config: DrafterConfig, weights: Weights, vocabulary: VocabParallelEmbedding
    ) -> None:
        self.ctx, self.config = ctx, config
        self.vocabulary = vocabulary  # the target's
        self.rope = Rope(config, ctx.parallel_state.device)
        self.tap_projections = dict(
            zip(
                config.target_layer_ids,
                weights["context_proj.weight"].chunk(len(config.target_layer_ids), 1),
                strict=True,
            )
        )
        self.context_norm = weights["context_norm.weight"]
        self.layers = [
            DraftLayer(ctx, config, weights.under(f"layers.{index}"), self.rope, len(ctx.config.layer_types) + index)
            for index in range(config.num_hidden_layers)
        ]
        self.final_norm = weights["final_norm.weight"]
        self.markov_in = weights["markov_head.markov_w1.weight"]
        self.markov_out = weights["markov_head.markov_w2.weight"][vocabulary.share.ids]
        self.confidence = weights.get("confidence_head.proj.weight")
        self.confidence_bias = weights.get("confidence_head.proj.bias")

    def taps(self) -> AuxHiddenStates:
        return AuxHiddenStates(self.tap_projections, mixture=self.config.taps == "mixture")

    def write_context_kv(self, tapped: Tensor, positions: Tensor, places: Tensor, arrays: LayerArrays) -> None:
        """Cache the context rows of tokens that the target has processed."""
        x, turns = (
            F.rms_norm(tapped, tapped.shape[1:], self.context_norm, self.config.rms_norm_eps),
            self.rope.turns(positions),
        )
        for layer in self.layers:
            layer.attention.remember(x, turns, arrays, places)

    def draft(
        self, block: Tensor, positions: Tensor, context: DraftKV, noise: Sequence[Noise | None]
    ) -> tuple[Tensor, Tensor]:
        """Drafts, and the chance of each given its predecessors. All tensors are [sequences, K]."""
        x, turns = self.vocabulary.embed(block.flatten()), self.rope.turns(positions.flatten())
        for layer in self.layers:
            x = layer(x, turns, context)
        hidden = F.rms_norm(x, x.shape[1:], self.final_norm, self.config.rms_norm_eps)
        scores = self.vocabulary.logits(hidden).unflatten(0, block.shape)

        share, drafts, previous = self.vocabulary.share, [block[:, 0]], []
        for row, row_noise in zip(scores.unbind(1), noise, strict=True):
            previous.append(self.markov_in.index_select(0, drafts[-1]))
            row[:, share.columns].add_(F.linear(previous[-1], self.markov_out))
            drafts.append(share.pick(row, row_noise, None, failed=0))
        return torch.stack(drafts[1:], dim=1), self._chances(hidden.unflatten(0, block.shape), previous)

    def _chances(self, hidden: Tensor, previous: list[Tensor]) -> Tensor:
        if self.confidence is None or self.confidence_bias is None:
            return hidden.new_ones(hidden.shape[:2], dtype=torch.float32)
        if self.config.confidence == "with_markov":
            hidden = torch.cat([hidden, torch.stack(previous, dim=1)], dim=2)
        return F.linear(hidden.float(), self.confidence.float(), self.confidence_bias.float()).squeeze(2).sigmoid_()
