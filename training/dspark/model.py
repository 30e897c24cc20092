"""The trainable drafter has one layer, which fills in many blocks of a sequence at once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from training.dspark import shape, yarn
from training.dspark.shape import BLOCK, HEADS, HIDDEN, LATENT, NOPE_DIM, ROPE_DIM, VALUE_DIM
from training.dspark.traces import Trace
from training.layers import Weights, linear, rms_norm
from training.model import EMBEDDING, TrainableK3

MARKOV_IN, MARKOV_OUT = "markov_head.markov_w1", "markov_head.markov_w2"
CONFIDENCE, CONFIDENCE_BIAS = "confidence_head.proj", "confidence_head.proj.bias"
_LAYER = "layers.0."
_ATTENTION = f"{_LAYER}self_attn."
_SHAPES = {
    "context_proj": (HIDDEN, len(shape.TAPS) * HIDDEN),
    "context_norm": (HIDDEN,),
    f"{_LAYER}input_layernorm": (HIDDEN,),
    f"{_ATTENTION}q_a_proj": (shape.QUERY_RANK, HIDDEN),
    f"{_ATTENTION}q_a_layernorm": (shape.QUERY_RANK,),
    f"{_ATTENTION}q_b_proj": (HEADS * (NOPE_DIM + ROPE_DIM), shape.QUERY_RANK),
    f"{_ATTENTION}kv_a_proj_with_mqa": (LATENT + ROPE_DIM, HIDDEN),
    f"{_ATTENTION}kv_a_layernorm": (LATENT,),
    f"{_ATTENTION}kv_b_proj": (HEADS * (NOPE_DIM + VALUE_DIM), LATENT),
    f"{_ATTENTION}o_proj": (HIDDEN, HEADS * VALUE_DIM),
    f"{_LAYER}post_attention_layernorm": (HIDDEN,),
    f"{_LAYER}mlp.gate_proj": (shape.INTERMEDIATE, HIDDEN),
    f"{_LAYER}mlp.up_proj": (shape.INTERMEDIATE, HIDDEN),
    f"{_LAYER}mlp.down_proj": (HIDDEN, shape.INTERMEDIATE),
    "final_norm": (HIDDEN,),
    MARKOV_IN: (shape.VOCAB, shape.MARKOV_RANK),
    MARKOV_OUT: (shape.VOCAB, shape.MARKOV_RANK),
    CONFIDENCE: (1, HIDDEN + shape.MARKOV_RANK),
    CONFIDENCE_BIAS: (1,),
}
_FREQUENCIES = yarn.frequencies(ROPE_DIM, shape.ROPE_THETA)
_CONTEXT_ROUNDING = 256  # rows; torch prepares a BF16 product anew for each shape


class Drafts(NamedTuple):
    """The Markov head is given the right predecessor, so a row is what serving computes until a draft is refused."""

    logits: Tensor  # [blocks, BLOCK, vocab]
    features: Tensor  # [blocks, BLOCK, hidden + Markov rank]: what the confidence head reads
    wanted: Tensor  # [blocks, BLOCK]: the target's token, or IGNORED

    @property
    def accepted(self) -> Tensor:
        return (self.logits.argmax(-1) == self.wanted).cummin(1).values


class TrainableDSpark:
    """`parameters` has the checkpoint's names, less `.weight`."""

    def __init__(self, target: TrainableK3, seed: int) -> None:
        self.dtype = target.dtype  # of the matrix products
        self.embedding, self._head = target.stored(EMBEDDING).detach(), target.head().detach()
        generator = torch.Generator().manual_seed(seed)
        self.parameters: Weights = {
            name: _initial(name, sizes, generator).requires_grad_(not name.startswith(CONFIDENCE))
            for name, sizes in _SHAPES.items()
        }

    def forward(self, traces: Sequence[Trace], anchors: Sequence[Tensor]) -> Drafts:
        """Fills in one block for each of each trace's anchors."""
        w = {name: parameter.bfloat16().to(self.dtype) for name, parameter in self.parameters.items()}
        first = torch.cat([trace.tokens[at] for trace, at in zip(traces, anchors, strict=True)])[:, None]
        wanted = torch.cat([trace.continuations(at) for trace, at in zip(traces, anchors, strict=True)])

        x = self.embedding[F.pad(first, (0, BLOCK - 1), value=shape.MASK_ID).flatten()].float()
        x = x + _attention(_norm(x, w[f"{_LAYER}input_layernorm"]), traces, anchors, w)
        y = _norm(x, w[f"{_LAYER}post_attention_layernorm"])
        inner = F.silu(linear(y, w[f"{_LAYER}mlp.gate_proj"])) * linear(y, w[f"{_LAYER}mlp.up_proj"])
        hidden = _norm(x + linear(inner, w[f"{_LAYER}mlp.down_proj"]), w["final_norm"])

        previous = torch.cat([first, wanted[:, :-1].clamp(min=0)], 1).flatten()
        markov = F.embedding(previous, w[MARKOV_IN].float()).to(self.dtype)
        logits = torch.addmm(linear(hidden, self._head), markov, w[MARKOV_OUT].T).float()
        features = torch.cat([hidden, markov], -1).detach().float()
        return Drafts(logits.view(*wanted.shape, -1), features.view(*wanted.shape, -1), wanted)

    def confidence(self, features: Tensor) -> Tensor:
        weight, bias = (self.parameters[name].bfloat16().float() for name in (CONFIDENCE, CONFIDENCE_BIAS))
        return F.linear(features, weight, bias)[..., 0].sigmoid()


def _norm(x: Tensor, weight: Tensor) -> Tensor:
    return rms_norm(x, weight, shape.EPS).to(weight.dtype)


def _attention(x: Tensor, traces: Sequence[Trace], anchors: Sequence[Tensor], w: Weights) -> Tensor:
    """A block's rows see the context before its anchor, and each other."""
    lengths, rows = [int(at.max()) for at in anchors], [len(at) * BLOCK for at in anchors]
    padding = -sum(lengths) % _CONTEXT_ROUNDING
    taps = torch.cat([trace.taps[:length] for trace, length in zip(traces, lengths, strict=True)])
    context = _norm(linear(F.pad(taps, (0, 0, 0, padding)), w["context_proj"]), w["context_norm"])
    context_positions = torch.cat([torch.arange(length) for length in [*lengths, padding]])
    positions = (torch.cat(list(anchors))[:, None] + torch.arange(BLOCK)).flatten()

    queries = _queries(x, positions, w).split(rows)
    keys, values = (
        heads.split([*rows, *lengths, padding])
        for heads in _keys_and_values(torch.cat([x, context]), torch.cat([positions, context_positions]), w)
    )
    outputs = []
    for index, at in enumerate(anchors):
        k, v = (torch.cat([parts[index], parts[len(anchors) + index]]) for parts in (keys, values))
        blocks = torch.arange(len(at)).repeat_interleave(BLOCK)
        visible = torch.cat([blocks[:, None] == blocks, torch.arange(lengths[index]) < at[blocks, None]], 1)
        q, k, v = (heads[None].transpose(1, 2) for heads in (queries[index], k, v))
        attended = F.scaled_dot_product_attention(q, k, v, visible, scale=yarn.softmax_scale(NOPE_DIM + ROPE_DIM))
        outputs.append(attended.transpose(1, 2).reshape(rows[index], -1))
    return linear(torch.cat(outputs), w[f"{_ATTENTION}o_proj"])


def _queries(x: Tensor, positions: Tensor, w: Weights) -> Tensor:
    low_rank = _norm(linear(x, w[f"{_ATTENTION}q_a_proj"]), w[f"{_ATTENTION}q_a_layernorm"])
    heads = linear(low_rank, w[f"{_ATTENTION}q_b_proj"]).view(len(x), HEADS, -1)
    plain, rotary = torch.split(heads, [NOPE_DIM, ROPE_DIM], -1)
    return torch.cat([plain.float(), yarn.rotate(rotary, positions[:, None, None] * _FREQUENCIES)], -1)


def _keys_and_values(x: Tensor, positions: Tensor, w: Weights) -> tuple[Tensor, Tensor]:
    latent, rotary = torch.split(linear(x, w[f"{_ATTENTION}kv_a_proj_with_mqa"]), [LATENT, ROPE_DIM], -1)
    heads = linear(_norm(latent, w[f"{_ATTENTION}kv_a_layernorm"]), w[f"{_ATTENTION}kv_b_proj"]).view(len(x), HEADS, -1)
    plain, values = torch.split(heads.float(), [NOPE_DIM, VALUE_DIM], -1)
    shared = yarn.rotate(rotary, positions[:, None] * _FREQUENCIES)[:, None].expand(-1, HEADS, -1)
    return torch.cat([plain, shared], -1), values


def _initial(name: str, sizes: tuple[int, ...], generator: torch.Generator) -> Tensor:
    if name.endswith("norm"):
        return torch.ones(sizes)
    if name.startswith((CONFIDENCE, MARKOV_OUT)):
        return torch.zeros(sizes)
    spread = 0.3 if name == MARKOV_IN else 1 / math.sqrt(sizes[-1])
    return torch.randn(sizes, generator=generator) * spread
