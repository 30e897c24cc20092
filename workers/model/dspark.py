"""DSpark is a small transformer that reads the target's hidden states and fills in a block of masked tokens.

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
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.forward_batch import LayerArrays
from kimi_launch.workers.model.kimi import KimiModel
from kimi_launch.workers.model.layers.rope import Rope, rotate
from kimi_launch.workers.model.weights import Weights
from kimi_launch.workers.spec.drafter_config import DrafterConfig


class DraftKV(NamedTuple):
    """The drafter's KV cache holds the context rows that each sequence's block attends to."""

    arrays: LayerArrays
    table: Tensor  # int32 [sequences, width]: the block table
    seq_lens: Tensor  # int32 [sequences]


class BlockAttention:
    """This is MLA with rotary keys, in which a block's tokens all see the whole context and each other.

    Its output projection is row-parallel, so `forward` returns a partial sum.
    """

    def __init__(self, ctx: ModelContext, config: DrafterConfig, weights: Weights, rope: Rope, layer: int) -> None:
        self.layer = layer  # its index in the KV cache, where the drafter's layers follow the target's
        self.kernels, self.mla, self.eps = ctx.kernels, config.mla, config.rms_norm_eps
        self.dcp_group = ctx.parallel_state.dcp_group
        self.heads = ctx.settings.parallel_config.own_heads(self.mla.num_attention_heads)
        self.scale = (self.mla.qk_nope_head_dim + self.mla.qk_rope_head_dim) ** -0.5 * rope.score_factor
        self.in_proj = weights["in_proj"]
        self.sections = weights.sections("in_proj")
        self.row_proj = self.in_proj[self.sections[0] :]
        self.query_norm = weights.get("query_norm")
        self.query_up = weights.get("query_up")
        self.latent_norm = weights["latent_norm"]
        kv_up = weights["kv_up"].view(self.heads, -1, self.mla.kv_lora_rank)
        self.key_up, self.value_up = kv_up.split([self.mla.qk_nope_head_dim, self.mla.v_head_dim], dim=1)
        self.out_proj = weights["out_proj"]

    def write_context_kv(
        self, hidden_states: Tensor, freqs_cis: Tensor, arrays: LayerArrays, slot_mapping: Tensor
    ) -> None:
        store_rows(arrays[self.layer][0], slot_mapping, self._row(linear(hidden_states, self.row_proj), freqs_cis))

    def forward(self, hidden_states: Tensor, freqs_cis: Tensor, draft_kv: DraftKV) -> Tensor:
        mla, sequences = self.mla, len(draft_kv.seq_lens)
        query, row = linear(hidden_states, self.in_proj).split(self.sections, dim=1)
        if self.query_up is not None:
            query = linear(F.rms_norm(query, query.shape[1:], self.query_norm, self.eps), self.query_up)
        own, shared = query.unflatten(1, (self.heads, -1)).split([mla.qk_nope_head_dim, mla.qk_rope_head_dim], dim=2)
        folded = torch.cat([per_head_product(own, self.key_up), rotate(shared, freqs_cis[:, None])], dim=2)
        # A block's tokens share one length, so they go to the kernel as further heads of one token.
        folded = folded.view(sequences, -1, mla.row_width)
        block = self._row(row, freqs_cis).view(sequences, -1, mla.row_width).float()

        def attend(queries: Tensor) -> tuple[Tensor, Tensor]:
            (pages,) = draft_kv.arrays[self.layer]
            return self.kernels.mla_decode(
                queries, pages, draft_kv.table, draft_kv.seq_lens, mla.kv_lora_rank, self.scale
            )

        cached, owners_lse = attend_at_owners(self.dcp_group, attend, folded)
        scores = torch.cat([owners_lse.permute(1, 2, 0), (folded.float() @ block.mT).mul_(self.scale)], dim=2)
        of_context, of_block = scores.softmax(dim=2).split([len(owners_lse), block.shape[1]], dim=2)
        mixed = torch.baddbmm(cached * of_context.sum(dim=2, keepdim=True), of_block, block[..., : mla.kv_lora_rank])
        heads = per_head_product(
            mixed.to(hidden_states.dtype).view(len(hidden_states), self.heads, -1), self.value_up.mT
        )
        return linear(heads.flatten(1), self.out_proj)

    __call__ = forward

    def _row(self, projected: Tensor, freqs_cis: Tensor) -> Tensor:
        latent, key = projected.split([self.mla.kv_lora_rank, self.mla.qk_rope_head_dim], dim=1)
        return torch.cat(
            [F.rms_norm(latent, latent.shape[1:], self.latent_norm, self.eps), rotate(key, freqs_cis)], dim=1
        )


class DraftLayer:
    """A drafter's layer has block attention and a gated MLP, each of which ends in a tensor-parallel all-reduce."""

    def __init__(self, ctx: ModelContext, config: DrafterConfig, weights: Weights, rope: Rope, layer: int) -> None:
        self.attn_tp_group, self.eps = ctx.parallel_state.attn_tp_group, config.rms_norm_eps
        self.attention_norm = weights["input_layernorm.weight"]
        self.attention = BlockAttention(ctx, config, weights.under("attention"), rope, layer)
        self.ffn_norm = weights["post_attention_layernorm.weight"]
        self.activation = Activation(None)  # SiLU, whatever the target's is
        self.gate_up, self.down = weights["ffn.gate_up"], weights["ffn.down"]

    def forward(self, hidden_states: Tensor, freqs_cis: Tensor, draft_kv: DraftKV) -> Tensor:
        attended = self.attention(self._norm(hidden_states, self.attention_norm), freqs_cis, draft_kv)
        hidden_states = hidden_states + self.attn_tp_group.all_reduce(attended)
        gated = self.activation(linear(self._norm(hidden_states, self.ffn_norm), self.gate_up))
        return hidden_states + self.attn_tp_group.all_reduce(linear(gated, self.down))

    __call__ = forward

    def _norm(self, hidden_states: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(hidden_states, weight.shape, weight, self.eps)


class DSpark:
    """The DSpark draft model proposes K tokens in one pass. It borrows the target's embedding and LM head."""

    def __init__(self, target: KimiModel, config: DrafterConfig, weights: Weights) -> None:
        ctx = self.ctx = target.ctx
        self.config = config
        self.embedding, self.lm_head = target.embedding, target.lm_head
        self.rope = Rope(config, ctx.parallel_state.device)
        self.context_norm = weights["context_norm.weight"]
        self.layers = [
            DraftLayer(ctx, config, weights.under(f"layers.{index}"), self.rope, len(ctx.config.layer_types) + index)
            for index in range(config.num_hidden_layers)
        ]
        self.final_norm = weights["final_norm.weight"]
        self.markov_in = weights["markov_head.markov_w1.weight"]
        self.markov_out = weights["markov_head.markov_w2.weight"][self.lm_head.vocab_shard.ids]
        self.confidence = weights.get("confidence_head.proj.weight")
        self.confidence_bias = weights.get("confidence_head.proj.bias")

    def write_context_kv(
        self, aux_hidden_states: Tensor, positions: Tensor, slot_mapping: Tensor, arrays: LayerArrays
    ) -> None:
        """Caches the context rows of tokens that the target has processed."""
        eps = self.config.rms_norm_eps
        hidden_states = F.rms_norm(aux_hidden_states, aux_hidden_states.shape[1:], self.context_norm, eps)
        freqs_cis = self.rope.freqs_cis(positions)
        for layer in self.layers:
            layer.attention.write_context_kv(hidden_states, freqs_cis, arrays, slot_mapping)

    def draft(
        self, block: Tensor, positions: Tensor, draft_kv: DraftKV, noise: Sequence[Noise | None]
    ) -> tuple[Tensor, Tensor]:
        """Returns the draft tokens, and the chance of each given its predecessors. All tensors are [sequences, K]."""
        hidden_states = self.ctx.parallel_state.attn_tp_group.all_reduce(self.embedding.partial_sum(block.flatten()))
        freqs_cis = self.rope.freqs_cis(positions.flatten())
        for layer in self.layers:
            hidden_states = layer(hidden_states, freqs_cis, draft_kv)
        normed = F.rms_norm(hidden_states, hidden_states.shape[1:], self.final_norm, self.config.rms_norm_eps)
        scores = self.lm_head.logits(normed).unflatten(0, block.shape)

        vocab_shard, drafts, previous = self.lm_head.vocab_shard, [block[:, 0]], []
        for row, row_noise in zip(scores.unbind(1), noise, strict=True):
            previous.append(self.markov_in.index_select(0, drafts[-1]))
            row[:, vocab_shard.columns].add_(F.linear(previous[-1], self.markov_out))
            is_local = row_noise is None and vocab_shard.attn_tp_group.size == 1  # A draft need not detect a NaN.
            drafts.append(row.argmax(dim=1) if is_local else vocab_shard.pick(row, row_noise, None, failed=0))
        return torch.stack(drafts[1:], dim=1), self._chances(normed.unflatten(0, block.shape), previous)

    def _chances(self, normed: Tensor, previous: list[Tensor]) -> Tensor:
        if self.confidence is None or self.confidence_bias is None:
            return normed.new_ones(normed.shape[:2], dtype=torch.float32)
        if self.config.confidence == "with_markov":
            normed = torch.cat([normed, torch.stack(previous, dim=1)], dim=2)
        return F.linear(normed.float(), self.confidence.float(), self.confidence_bias.float()).squeeze(2).sigmoid_()
