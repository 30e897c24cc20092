"""This module defines the language model of Kimi K3 and Kimi-Linear."""

from collections.abc import Callable

from torch import Tensor

from kimi_launch.workers.model.aux_hidden_states import AuxHiddenStates
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.forward_batch import ForwardBatch
from kimi_launch.workers.model.layers.attn_res import BlockInput, ResidualStream
from kimi_launch.workers.model.layers.embedding import VocabParallelEmbedding
from kimi_launch.workers.model.layers.kda import KimiDeltaAttention
from kimi_launch.workers.model.layers.mla import MLAAttention
from kimi_launch.workers.model.layers.mlp import MLP
from kimi_launch.workers.model.layers.moe import KimiMoE
from kimi_launch.workers.model.vision import VisionTower
from kimi_launch.workers.model.weights import Weights
from kimi_launch.workers.spec.memory.sizing import image_rows


class KimiDecoderLayer:
    """A decoder layer has an attention block (KDA or MLA) and a feed-forward block (an MLP or an MoE).

    Each block has its own tensor-parallel all-reduce, so under TEP a layer has two.
    """

    def __init__(self, ctx: ModelContext, weights: Weights, index: int) -> None:
        config = ctx.config
        attention = KimiDeltaAttention if config.layer_types[index] == "kda" else MLAAttention
        ffn = MLP if index < config.first_k_dense_replace else KimiMoE
        self.starts_block = config.attn_res_block_size is not None and index % config.attn_res_block_size == 0
        self.attention_input = BlockInput(weights.under("attention_input"))
        self.attention = attention(ctx, weights.under("attention"), index)
        self.ffn_input = BlockInput(weights.under("ffn_input"))
        self.ffn = ffn(ctx, weights.under("ffn"))

    def forward(self, stream: ResidualStream, batch: ForwardBatch) -> None:
        """Adds the outputs of both blocks to `stream`."""
        hidden_states = stream.read(self.attention_input)
        if self.starts_block:
            stream.start_block()
        stream.add(self.attention(hidden_states, batch))
        hidden_states = stream.read(self.ffn_input)
        stream.add(self.ffn(hidden_states, batch))

    __call__ = forward


class KimiModel:
    """The model holds this rank's share of the embedding, the decoder layers and the LM head, and the vision tower."""

    def __init__(self, ctx: ModelContext, weights: Weights) -> None:
        config = ctx.config
        self.ctx = ctx
        self.kernels, self.eps = ctx.kernels, config.rms_norm_eps
        self.embedding = VocabParallelEmbedding(ctx, weights)
        self.layers = [KimiDecoderLayer(ctx, weights.under(f"layers.{i}"), i) for i in range(len(config.layer_types))]
        self.output = BlockInput(weights.under("output"))
        self.block_residuals = weights["embed"].new_empty(
            config.num_block_residuals, ctx.settings.max_num_tokens, config.hidden_size
        )
        self.tower = VisionTower(config.vision, weights) if config.vision else None
        self.image_features = weights["embed"].new_empty(image_rows(ctx.settings), config.hidden_size)

    def forward(
        self,
        batch: ForwardBatch,
        aux_hidden_states: AuxHiddenStates | None = None,
        after_layer: Callable[[int], None] | None = None,
    ) -> Tensor:
        """Returns every token's final hidden state, ready for `embedding.logits`.

        A drafter passes `aux_hidden_states`, to collect the outputs of the layers that it reads.
        """
        embeddings = self.embedding.embed(batch.token_ids)
        if batch.images:
            embeddings.index_copy_(0, batch.images.rows, batch.images.features)
        stream = ResidualStream(embeddings, self.block_residuals, self.kernels.residual_mix, self.eps)
        for index, layer in enumerate(self.layers):
            layer(stream, batch)
            if after_layer:
                after_layer(index)
            if aux_hidden_states:
                following = self.layers[index + 1 : index + 2]
                aux_hidden_states.after_layer(index, stream, following[0].attention_input if following else self.output)
        return stream.read(self.output)

    __call__ = forward
