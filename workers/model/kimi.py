"""The language model of Kimi K3 and Kimi-Linear."""

from torch import Tensor

from kimi_launch.workers.model.aux_hidden_states import TapSum
from kimi_launch.workers.model.context import Rig
from kimi_launch.workers.model.forward_batch import Batch
from kimi_launch.workers.model.layers.attn_res import BlockInput, ResidualStream
from kimi_launch.workers.model.layers.embedding import Vocabulary
from kimi_launch.workers.model.layers.kda import DeltaAttention
from kimi_launch.workers.model.layers.mla import LatentAttention
from kimi_launch.workers.model.layers.mlp import FeedForward
from kimi_launch.workers.model.layers.moe import MixtureOfExperts
from kimi_launch.workers.model.vision import VisionTower
from kimi_launch.workers.model.weights import Weights
from kimi_launch.workers.spec.memory.sizing import image_rows


class DecoderLayer:
    def __init__(self, rig: Rig, weights: Weights, index: int) -> None:
        config = rig.config
        attention = DeltaAttention if config.layers[index] == "kda" else LatentAttention
        ffn = FeedForward if index < config.dense_layers else MixtureOfExperts
        self.starts_block = config.residual_block is not None and index % config.residual_block == 0
        self.attention_input = BlockInput(weights.under("attention_input"))
        self.attention = attention(rig, weights.under("attention"), index)
        self.ffn_input = BlockInput(weights.under("ffn_input"))
        self.ffn = ffn(rig, weights.under("ffn"))

    def __call__(self, stream: ResidualStream, batch: Batch) -> None:
        x = stream.read(self.attention_input)
        if self.starts_block:
            stream.snapshot()
        stream.add(self.attention(x, batch))
        stream.add(self.ffn(stream.read(self.ffn_input), batch))


class Decoder:
    def __init__(self, rig: Rig, weights: Weights) -> None:
        config = rig.config
        self.rig = rig
        self.vocabulary = Vocabulary(rig, weights)
        self.layers = [DecoderLayer(rig, weights.under(f"layers.{i}"), i) for i in range(len(config.layers))]
        self.output = BlockInput(weights.under("output"))
        self.bank = weights["embed"].new_empty(config.bank_rows, rig.settings.max_num_tokens, config.hidden)
        self.tower = VisionTower(config.vision, weights) if config.vision else None
        self.image_features = weights["embed"].new_empty(image_rows(rig.settings), config.hidden)

    def __call__(self, batch: Batch, taps: TapSum | None = None) -> Tensor:
        """Every token's final hidden state, ready for `vocabulary.logits`."""
        embeddings = self.vocabulary.embed(batch.token_ids)
        if batch.images:
            embeddings.index_copy_(0, batch.images.rows, batch.images.features)
        stream = ResidualStream(embeddings, self.bank, self.rig.kernels.residual_mix, self.rig.config.eps)
        for index, layer in enumerate(self.layers):
            layer(stream, batch)
            if taps:
                following = self.layers[index + 1 : index + 2]
                taps.after_layer(index, stream, following[0].attention_input if following else self.output)
        return stream.read(self.output)
