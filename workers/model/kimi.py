"""This module defines the language model of Kimi K3 and Kimi-Linear."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.workers.distributed.communicator import LayerCommunicator
from kimi_launch.workers.distributed.moe_dispatch import TokenDispatcher
from kimi_launch.workers.model.aux_hidden_states import Taps
from kimi_launch.workers.model.aux_stream import AuxStream
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.forward_batch import ForwardBatch
from kimi_launch.workers.model.layers.attn_res import BlockInput, ResidualStream
from kimi_launch.workers.model.layers.embedding import LMHead, VocabParallelEmbedding
from kimi_launch.workers.model.layers.kda import KimiDeltaAttention
from kimi_launch.workers.model.layers.mla import MLAAttention
from kimi_launch.workers.model.layers.mlp import MLP
from kimi_launch.workers.model.layers.moe import KimiMoE
from kimi_launch.workers.model.vision import VisionTower
from kimi_launch.workers.model.weights import Weights, torch_dtype
from kimi_launch.workers.spec.memory.sizing import image_rows


class KimiDecoderLayer:
    """A decoder layer has an attention block (KDA or MLA) and a feed-forward block (an MLP or an MoE)."""

    def __init__(self, ctx: ModelContext, weights: Weights, index: int, aux_stream: AuxStream) -> None:
        config = ctx.config
        attention = KimiDeltaAttention if config.layer_types[index] == "kda" else MLAAttention
        self.index = index
        self.starts_block = config.attn_res_block_size is not None and index % config.attn_res_block_size == 0
        self.attention_input = BlockInput.of(weights.under("attention_input"))
        self.attention = attention(ctx, weights.under("attention"), index)
        self.ffn_input = BlockInput.of(weights.under("ffn_input"))
        self.ffn: MLP | KimiMoE
        if index < config.first_k_dense_replace:
            self.ffn = MLP(ctx, weights.under("ffn"), Activation(config.situ_caps))
        else:
            self.ffn = KimiMoE(ctx, weights.under("ffn"), aux_stream)

    def forward(
        self, stream: ResidualStream, batch: ForwardBatch, comm: LayerCommunicator, dispatcher: TokenDispatcher | None
    ) -> None:
        """Adds the outputs of both blocks to `stream`."""
        hidden_states = comm.gather(stream.read(self.attention_input))
        if self.starts_block:
            stream.start_block()
        stream.add(comm.reduce(self.attention(hidden_states, batch, out=comm.output_buffer())))

        hidden_states = stream.read(self.ffn_input)
        if isinstance(self.ffn, KimiMoE):
            stream.add(self.ffn(hidden_states, comm, dispatcher))
        else:
            stream.add(comm.reduce(self.ffn(comm.gather(hidden_states), out=comm.output_buffer())))

    __call__ = forward


class StageOutput(NamedTuple):
    """This is the result of one forward pass of a stage."""

    # The last stage gives every row's final hidden state. Any other gives what the next one takes, as vLLM's
    # `IntermediateTensors`: [vectors, the stream's rows, hidden], with the taps' sum, the running sum and the block
    # residuals.
    hidden_states: Tensor
    aux_hidden_states: Tensor | None = None  # of every row, in the last stage of a model with a drafter


class KimiModel:
    """The model holds this rank's share of its stage: decoder layers, and the embedding, tower or LM head."""

    embedding: VocabParallelEmbedding  # where the stage `has_embedding`
    lm_head: LMHead  # in the last stage

    def __init__(self, ctx: ModelContext, weights: Weights, drafter_weights: Weights | None = None) -> None:
        config, settings, stage = ctx.config, ctx.settings, ctx.settings.stage
        self.ctx, self.stage = ctx, stage
        aux_stream = AuxStream(ctx.parallel_state.device)
        self.layers = [
            KimiDecoderLayer(ctx, weights.under(f"layers.{index}"), index, aux_stream) for index in stage.layers
        ]
        self.taps = Taps(ctx, drafter_weights)
        if stage.has_embedding:
            self.embedding = VocabParallelEmbedding(ctx, weights)
        if stage.is_last:
            self.output = BlockInput.of(weights.under("output"))
            self.lm_head = LMHead(ctx, weights)
        self.tower = VisionTower(config.vision, weights) if config.vision and stage.is_first else None
        like = torch.empty(0, dtype=torch_dtype(settings.dtype), device=ctx.parallel_state.device)
        self.stream_buffer = like.new_empty(stage.num_vectors_held * settings.max_stream_rows, config.hidden_size)
        self.image_features = like.new_empty(image_rows(settings), config.hidden_size)

    def stage_input(self, num_rows: int) -> Tensor:
        """Returns the place to fill with the stage before's output, before a forward pass of so many rows."""
        return self._stream_vectors(num_rows)[: self.stage.num_vectors_received]

    def forward(self, batch: ForwardBatch, after_layer: Callable[[int], None] | None = None) -> StageOutput:
        """`after_layer` is told how many of the stage's layers have been queued."""
        comm, dispatcher = self._collectives(batch)
        stream, aux_hidden_states = self._open_stream(batch, comm)
        for count, layer in enumerate(self.layers, 1):
            aux_hidden_states = self.taps.add(aux_hidden_states, layer.index - 1, stream, layer.attention_input, comm)
            layer(stream, batch, comm, dispatcher)
            if after_layer:
                after_layer(count)
        if not self.stage.is_last:
            taps = [] if aux_hidden_states is None else [aux_hidden_states[None]]
            return StageOutput(torch.cat([*taps, stream.peek(None)[None], stream.block_residuals]))
        aux_hidden_states = self.taps.add(aux_hidden_states, self.layers[-1].index, stream, self.output, comm)
        hidden_states = comm.gather(stream.read(self.output))
        return StageOutput(
            hidden_states, None if aux_hidden_states is None else self.taps.whole(aux_hidden_states, comm)
        )

    __call__ = forward

    def _collectives(self, batch: ForwardBatch) -> tuple[LayerCommunicator, TokenDispatcher | None]:
        """There is no dispatcher where all of the stage's ranks route the same rows."""
        settings, parallel_state, num_rows = self.ctx.settings, self.ctx.parallel_state, len(batch.token_ids)
        comm = LayerCommunicator(
            parallel_state.attn_tp_group,
            num_rows,
            self.stream_buffer,
            sequence_parallel=settings.is_sequence_parallel(num_rows),
        )
        pieces = settings.dispatch_pieces(batch.num_tokens_across_dp or (num_rows,))
        return comm, TokenDispatcher(parallel_state.tp_group, pieces) if pieces else None

    def _open_stream(self, batch: ForwardBatch, comm: LayerCommunicator) -> tuple[ResidualStream, Tensor | None]:
        """Returns the stream as it enters the stage, and the sum of the earlier stages' taps."""
        stage, vectors, taps = self.stage, self._stream_vectors(comm.num_rows), None
        if stage.is_first:
            running = comm.reduce(self.embedding.partial_sum(batch.token_ids, batch.images))
        else:
            if stage.receives_taps:  # The drafter may keep these until after the buffer's next use.
                taps, vectors = vectors[0].clone(), vectors[1:]
            running, vectors = vectors[0], vectors[1:]
        kernel, eps = self.ctx.kernels.residual_mix, self.ctx.config.rms_norm_eps
        return ResidualStream(running, vectors, stage.num_block_residuals_received, kernel, eps), taps

    def _stream_vectors(self, num_rows: int) -> Tensor:
        """Returns the buffer as [vectors, the stream's rows, hidden]. It is contiguous, so a message can land in it."""
        shape = self.stage.num_vectors_held, self.ctx.settings.stream_rows(num_rows), self.stream_buffer.shape[1]
        return self.stream_buffer[: shape[0] * shape[1]].view(shape)
