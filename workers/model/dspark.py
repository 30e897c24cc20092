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
from kimi_launch.kernels.dense.linear import linear_fp32
from kimi_launch.kernels.draft.markov_draw import MarkovHead, as_packed, draft_tokens
from kimi_launch.kernels.mla.store import InnerNorms
from kimi_launch.kernels.sampling import NO_ARGMAX, Noise
from kimi_launch.workers.distributed.communicator import LayerCommunicator
from kimi_launch.workers.distributed.dcp import attend_at_owners
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.forward_batch import LayerArrays
from kimi_launch.workers.model.kimi import KimiModel
from kimi_launch.workers.model.layers.attn_res import BlockInput, ResidualStream
from kimi_launch.workers.model.layers.linear import optional_projection, projection
from kimi_launch.workers.model.layers.mlp import MLP
from kimi_launch.workers.model.layers.rope import Rope
from kimi_launch.workers.model.weights import Weights
from kimi_launch.workers.spec.drafter_config import DrafterConfig


class DraftKV(NamedTuple):
    """The drafter's KV cache holds the context rows that each sequence's block attends to."""

    arrays: LayerArrays
    table: Tensor  # int32 [sequences, width]: the block table
    seq_lens: Tensor  # int32 [sequences]


class Block(NamedTuple):
    """These tensors have an entry for each token of the blocks that are being drafted."""

    rotations: Tensor
    slot_mapping: Tensor  # into a layer's scratch pages, of which each holds one block


class DraftAttention:
    """This is MLA with rotary keys, in which a block's tokens see the whole context and each other.

    In a causal block they see no later token. The output projection is row-parallel: `forward` returns a partial sum.
    """

    def __init__(self, ctx: ModelContext, config: DrafterConfig, weights: Weights, rope: Rope, layer: int) -> None:
        self.layer = layer  # its index in the KV cache, where the drafter's layers follow the target's
        self.kernels, self.mla = ctx.kernels, config.mla
        self.causal = not self.mla.non_causal_multi_token_decode
        self.dcp_group = ctx.parallel_state.dcp_group
        self.heads = ctx.settings.parallel_config.own_heads(self.mla.num_attention_heads)
        self.scale = (self.mla.qk_nope_head_dim + self.mla.qk_rope_head_dim) ** -0.5 * rope.score_factor
        self.in_proj = projection(ctx, weights, "in_proj")
        self.sections = weights.sections("in_proj")
        self.norms = InnerNorms(weights.get("query_norm"), weights["latent_norm"], config.rms_norm_eps)
        self.query_up = optional_projection(ctx, weights, "query_up")
        kv_up = weights["kv_up"].view(self.heads, -1, self.mla.kv_lora_rank)
        key_up, value_up = kv_up.split([self.mla.qk_nope_head_dim, self.mla.v_head_dim], dim=1)
        self.into_latent, self.out_of_latent = key_up, value_up.mT
        self.out_proj = projection(ctx, weights, "out_proj")

    def write_context_kv(
        self, hidden_states: Tensor, rotations: Tensor, arrays: LayerArrays, slot_mapping: Tensor
    ) -> None:
        rows, (pages,) = self.in_proj.part(hidden_states, slice(self.sections[0], None)), arrays[self.layer]
        no_query, norms = rows[:, :0], self.norms._replace(query=None)
        self.kernels.mla_store(no_query, rows, norms, pages, slot_mapping, None, rotations)

    def forward(self, hidden_states: Tensor, block: Block, draft_kv: DraftKV, out: Tensor | None) -> Tensor:
        mla, kernels, sequences = self.mla, self.kernels, len(draft_kv.seq_lens)
        query, rows = self.in_proj(hidden_states).split(self.sections, dim=1)
        own_rows = rows.new_empty(sequences, len(rows) // sequences, mla.row_width)
        query = kernels.mla_store(query, rows, self.norms, own_rows, block.slot_mapping, None, block.rotations)
        query = torch.unflatten(self.query_up(query) if self.query_up else query, 1, (self.heads, -1))
        # A block's tokens share one length, so they go to the kernel as further heads of one token.
        folded = kernels.head_product(query, self.into_latent, None, block.rotations).reshape(
            sequences, -1, mla.row_width
        )

        def attend(queries: Tensor) -> tuple[Tensor, Tensor]:
            (pages,) = draft_kv.arrays[self.layer]
            return kernels.mla_decode(queries, pages, draft_kv.table, draft_kv.seq_lens, mla.kv_lora_rank, self.scale)

        cached, owners_lse = attend_at_owners(self.dcp_group, attend, folded)
        mixed = kernels.block_attention(folded, own_rows, cached, owners_lse, self.scale, self.causal)
        heads = kernels.head_product(mixed.view(len(rows), self.heads, -1), self.out_of_latent)
        return self.out_proj(heads.flatten(1), out=out)

    __call__ = forward


class DraftLayer:
    """A drafter's layer has block attention and a gated MLP, each of which ends in a tensor-parallel all-reduce."""

    def __init__(self, ctx: ModelContext, config: DrafterConfig, weights: Weights, rope: Rope, layer: int) -> None:
        self.attention_input = BlockInput(weights["input_layernorm.weight"])
        self.attention = DraftAttention(ctx, config, weights.under("attention"), rope, layer)
        self.ffn_input = BlockInput(weights["post_attention_layernorm.weight"])
        self.ffn = MLP(ctx, weights.under("ffn"), Activation())  # SiLU, whatever the target's is

    def forward(self, stream: ResidualStream, block: Block, draft_kv: DraftKV, comm: LayerCommunicator) -> None:
        hidden_states = stream.read(self.attention_input)
        stream.add(comm.reduce(self.attention(hidden_states, block, draft_kv, comm.output_buffer())))
        stream.add(comm.reduce(self.ffn(stream.read(self.ffn_input), comm.output_buffer())))

    __call__ = forward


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
        self.output = BlockInput(weights["final_norm.weight"])
        shard, unembeddings = self.lm_head.vocab_shard, weights["markov_head.markov_w2.weight"]
        self.markov_head = MarkovHead(weights["markov_head.markov_w1.weight"], unembeddings[shard.ids], shard.first)
        self.confidence = weights.get("confidence_head.proj.weight")
        self.confidence_bias = weights.get("confidence_head.proj.bias")

    def write_context_kv(
        self, aux_hidden_states: Tensor, positions: Tensor, slot_mapping: Tensor, arrays: LayerArrays
    ) -> None:
        """Caches the context rows of tokens that the target has processed."""
        hidden_states = self.ctx.kernels.row_norm(aux_hidden_states, self.context_norm, self.config.rms_norm_eps)
        rotations = self.rope.rotations(positions)
        for layer in self.layers:
            layer.attention.write_context_kv(hidden_states, rotations, arrays, slot_mapping)

    def draft(
        self, token_ids: Tensor, positions: Tensor, draft_kv: DraftKV, noise: Sequence[Noise | None]
    ) -> tuple[Tensor, Tensor]:
        """Returns the draft tokens, and the chance of each given its predecessors. All tensors are [sequences, K]."""
        embedded = self.embedding.partial_sum(token_ids.flatten())
        comm = LayerCommunicator(
            self.ctx.parallel_state.attn_tp_group, len(embedded), embedded, sequence_parallel=False
        )
        no_block_residuals, kernel = embedded[None][:0], self.ctx.kernels.residual_mix
        stream = ResidualStream(comm.reduce(embedded), no_block_residuals, 0, kernel, self.config.rms_norm_eps)
        block = Block(self.rope.rotations(positions.flatten()), torch.arange(len(embedded), device=embedded.device))
        for layer in self.layers:
            layer(stream, block, draft_kv, comm)
        normed = stream.read(self.output)
        chain = self._draw_in_turn(token_ids[:, 0], self.lm_head.logits(normed).unflatten(0, token_ids.shape), noise)
        return chain[1:].T, self._chances(normed.unflatten(0, token_ids.shape), chain[:-1])

    def _draw_in_turn(self, anchors: Tensor, scores: Tensor, noise: Sequence[Noise | None]) -> Tensor:
        """Returns the anchors and then the drafts, [1 + K, sequences]. Each token biases the draw of the next."""
        shard, group = self.lm_head.vocab_shard, self.ctx.parallel_state.attn_tp_group
        own_bests = anchors.new_full((len(noise), len(anchors)), NO_ARGMAX)
        packed = [as_packed(anchors.expand(group.size, -1)).contiguous()]
        for row, row_noise, best in zip(scores[..., shard.columns].unbind(1), noise, own_bests, strict=True):
            self.ctx.kernels.markov_draw(row, packed[-1], self.markov_head, row_noise, best)
            packed.append(group.all_gather(best))
        return draft_tokens(torch.stack(packed))

    def _chances(self, normed: Tensor, previous: Tensor) -> Tensor:
        if self.confidence is None or self.confidence_bias is None:
            return normed.new_ones(normed.shape[:2], dtype=torch.float32)
        if self.config.confidence == "with_markov":
            normed = torch.cat([normed, F.embedding(previous, self.markov_head.embeddings).transpose(0, 1)], dim=2)
        logits = linear_fp32(normed.flatten(0, 1), self.confidence).add_(self.confidence_bias)
        return logits.sigmoid_().view(normed.shape[:2])
