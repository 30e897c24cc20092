"""K3's blocks are differentiable functions of their weights, which keep the checkpoint's names.

Matrices arrive in the dtype to multiply in; all else is computed in FP32. `Fused` functions have static shapes.
"""

from collections.abc import Callable, Sequence
from typing import Generic, ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_launch.workers.spec.model_config import ModelConfig
from training.batch import CHUNK, Batch

Weights = dict[str, Tensor]
P = ParamSpec("P")
R = TypeVar("R")

_LATENT_EPS = 1e-6


class Fused(Generic[P, R]):
    """This function runs eagerly until `compile_all` is called."""

    _all: list["Fused[..., object]"] = []  # noqa: RUF012

    def __init__(self, function: Callable[P, R]) -> None:
        self._function = function
        self._all.append(self)  # type: ignore[arg-type]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)

    @classmethod
    def compile_all(cls) -> None:
        for fused in cls._all:
            fused._function = torch.compile(fused._function, dynamic=False, fullgraph=True)


def linear(x: Tensor, *weights: Tensor) -> Tensor:
    """Several weights make one product, with their outputs side by side."""
    return F.linear(x.to(weights[0].dtype), torch.cat(weights) if len(weights) > 1 else weights[0])


def project(x: Tensor, w: Weights, *names: str) -> Sequence[Tensor]:
    weights = [w[name] for name in names]
    return torch.split(linear(x, *weights).float(), [len(weight) for weight in weights], -1)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight.float()


@Fused
def block_input(rows: list[Tensor], mix_norm: Tensor, mix_proj: Tensor, norm: Tensor, eps: float) -> Tensor:
    """Returns the normalised mix of the block residuals and the running sum."""
    mixed = rows[0]
    if len(rows) > 1:
        scores = [(rms_norm(row, mix_norm, eps) * mix_proj.float()).sum(-1, keepdim=True) for row in rows]
        shares = torch.stack(scores).softmax(0)
        mixed = sum((share * row for share, row in zip(shares[1:], rows[1:], strict=True)), shares[0] * rows[0])
    return rms_norm(mixed, norm, eps).to(norm.dtype)


def kda(x: Tensor, w: Weights, batch: Batch, config: ModelConfig) -> Tensor:
    transition, written, reader, local, gate = _kda_chunks(x, w, batch.positions, config)
    transitions, writes = (
        terms.index_select(0, batch.scan_order).split(batch.scan_sizes) for terms in (transition, written)
    )
    states = [torch.zeros_like(writes[0])]
    for step, going_on in enumerate(batch.scan_sizes[1:]):
        states.append(transitions[step][:going_on] @ states[-1][:going_on] + writes[step][:going_on])
    return _kda_output(torch.cat(states).index_select(0, batch.scan_order.argsort()), reader, local, gate, w, config)


def _convolve(x: Tensor, weight: Tensor, positions: Tensor) -> Tensor:
    taps = weight[:, 0].T.contiguous()
    padded = F.pad(x, (0, 0, len(taps) - 1, 0))
    result = x * taps[-1]
    for back in range(1, len(taps)):
        result = result + padded[len(taps) - 1 - back : -back] * taps[-1 - back] * (positions >= back)[:, None]
    return F.silu(result)


@Fused
def _kda_chunks(x: Tensor, w: Weights, positions: Tensor, config: ModelConfig) -> tuple[Tensor, ...]:
    """A chunk takes the state `S` to `transition @ S + written`, and puts out `reader @ S + local`."""
    heads, width = config.kda.num_heads, config.kda.head_dim
    assert config.kda.gate_lower_bound is not None

    def chunked(values: Tensor) -> Tensor:
        return values.reshape(len(x) // CHUNK, CHUNK, heads, -1).transpose(1, 2)  # [chunks, heads, CHUNK, width]

    q, k, v = (
        chunked(_convolve(linear(x, w[f"{name}_proj"]).float(), w[f"{name}_conv1d"], positions)) for name in "qkv"
    )
    q = q * torch.rsqrt(q.square().sum(-1, keepdim=True) + 1e-6) * width**-0.5
    k = k * torch.rsqrt(k.square().sum(-1, keepdim=True) + 1e-6)
    low_rank, beta = project(x, w, "f_a_proj", "b_proj")
    beta = chunked(beta.sigmoid())
    rate = w["A_log"][:heads, None, None].exp() * chunked(linear(low_rank, w["f_b_proj"]) + w["dt_bias"])
    log_decay = torch.ones(CHUNK, CHUNK).tril() @ (config.kda.gate_lower_bound * rate.sigmoid())  # cumulative
    # Measured from half the chunk's decay, no factor passes exp(40).
    half = log_decay[:, :, -1:].detach() / 2
    falling, to_start = (log_decay - half).exp(), half.exp()
    q, weighted, k = q * falling, k * beta * falling, k / falling
    inverse = torch.linalg.solve_triangular(weighted @ k.mT, torch.eye(CHUNK), upper=False, unitriangular=True)
    erased, added = inverse @ (weighted * to_start), inverse @ (v * beta)
    scores, at_end = (q @ k.mT).tril(), (k * falling[:, :, -1:]).mT
    transition = torch.eye(width) * log_decay[:, :, -1:].exp() - at_end @ erased
    return transition, at_end @ added, q * to_start - scores @ erased, scores @ added, linear(x, w["g_proj"])


@Fused
def _kda_output(states: Tensor, reader: Tensor, local: Tensor, gate: Tensor, w: Weights, config: ModelConfig) -> Tensor:
    heads = rms_norm(reader @ states + local, w["o_norm"], config.rms_norm_eps)
    return linear(heads.transpose(1, 2).reshape(gate.shape) * gate.float().sigmoid(), w["o_proj"]).float()


def mla(x: Tensor, w: Weights, batch: Batch, config: ModelConfig) -> Tensor:
    *inputs, gate = _mla_inputs(x, w, config)
    outputs = [
        F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True)
        for q, k, v in zip(*(values[None].split(batch.lengths, 1) for values in inputs), strict=True)
    ]
    return _mla_output(torch.cat([heads.transpose(1, 2) for heads in outputs], 1), gate, w)


@Fused
def _mla_inputs(x: Tensor, w: Weights, config: ModelConfig) -> tuple[Tensor, ...]:
    shape = config.mla
    query, row = project(x, w, "q_a_proj", "kv_a_proj_with_mqa")
    q = (
        linear(rms_norm(query, w["q_a_layernorm"], _LATENT_EPS), w["q_b_proj"])
        .float()
        .unflatten(-1, (shape.num_attention_heads, -1))
    )
    latent, shared_key = row.split([shape.kv_lora_rank, shape.qk_rope_head_dim], -1)
    expanded = linear(rms_norm(latent, w["kv_a_layernorm"], _LATENT_EPS), w["kv_b_proj"]).float()
    own_key, v = expanded.unflatten(-1, (shape.num_attention_heads, -1)).split(
        [shape.qk_nope_head_dim, shape.v_head_dim], -1
    )
    k = torch.cat([own_key, shared_key[:, None].expand(-1, shape.num_attention_heads, -1)], -1)
    return q, k, v.contiguous(), linear(x, w["g_proj"])


@Fused
def _mla_output(heads: Tensor, gate: Tensor, w: Weights) -> Tensor:
    return linear(heads.reshape(gate.shape) * gate.float().sigmoid(), w["o_proj"]).float()


def _situ(gate: Tensor, up: Tensor, config: ModelConfig) -> Tensor:
    def capped(x: Tensor, cap: float) -> Tensor:
        return cap * (2 * torch.sigmoid(x * (2 / cap)) - 1)  # cap * tanh(x / cap), which is slower

    assert config.situ_caps is not None
    gate, up = gate.float(), up.float()
    return capped(gate, config.situ_caps[0]) * gate.sigmoid() * capped(up, config.situ_caps[1])


def _feed_forward(x: Tensor, w: Weights, prefix: str, config: ModelConfig) -> Tensor:
    inner = _situ(linear(x, w[f"{prefix}gate_proj"]), linear(x, w[f"{prefix}up_proj"]), config)
    return linear(inner, w[f"{prefix}down_proj"]).float()


@Fused
def dense(x: Tensor, w: Weights, config: ModelConfig) -> Tensor:
    return _feed_forward(x, w, "", config)


@Fused
def moe(x: Tensor, w: Weights, config: ModelConfig) -> tuple[Tensor, Tensor]:
    """Returns the output and each expert's share of the tokens. All experts see all tokens, as sorting costs more."""
    scores = F.linear(x.float(), w["gate"].float()).sigmoid()
    ranked = scores.detach() + w["gate.e_score_correction_bias"]
    chosen = (ranked >= ranked.topk(config.moe.num_experts_per_token).values[:, -1:]).float()
    shares = scores * chosen / (scores * chosen).sum(-1, keepdim=True) * config.moe.routed_scaling_factor
    latent = linear(x, w["routed_expert_down_proj"])
    inner = _situ(linear(latent, w["experts.w1"].flatten(0, 1)), linear(latent, w["experts.w3"].flatten(0, 1)), config)
    weighted = (inner.unflatten(-1, (config.moe.num_experts, -1)) * shares[..., None]).flatten(1)
    summed = linear(weighted, w["experts.w2"].transpose(0, 1).flatten(1))
    routed = linear(rms_norm(summed, w["routed_expert_norm"], config.rms_norm_eps), w["routed_expert_up_proj"])
    return routed + _feed_forward(x, w, "shared_experts.", config), chosen.mean(0)
