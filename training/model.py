"""The trainable K3 has the tensors of the engine's inventory, held in FP32 and rounded on every use."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_launch.workers.model.weights import torch_dtype
from kimi_launch.workers.spec.model_config import ModelConfig
from kimi_launch.workers.spec.weights.inventory import checkpoint_weights
from training import layers, mxfp4
from training.batch import Batch
from training.layers import Weights

EMBEDDING = "model.embed_tokens"
# The head is the embedding, scaled: what is learned about copying one token then holds for all.
HEAD_SCALE = 1 / 8
ROUTER_BIAS = "gate.e_score_correction_bias"


class Forward(NamedTuple):
    hidden: Tensor  # [tokens, hidden], ready for the head
    taps: list[Tensor]  # the running sum after each layer, which is what a drafter reads
    expert_loads: dict[str, Tensor]  # by the name of the router's bias: each expert's share of the tokens


class TrainableK3:
    """`parameters` has the checkpoint's names, less the prefix and `.weight`, with each layer's experts stacked."""

    def __init__(self, config: ModelConfig, dtype: torch.dtype, seed: int) -> None:
        self.config = config
        self.dtype = dtype  # of the matrix products
        self.parameters: Weights = {}
        self._stored_dtypes: dict[str, torch.dtype] = {}
        generator = torch.Generator().manual_seed(seed)
        for weight in checkpoint_weights(config):
            for full_name, stored in weight.stored_tensors():
                name, shape = full_name.removeprefix(config.tensor_prefix).removesuffix(".weight"), stored.stored_shape
                if weight.part == "routed experts":
                    if not (".experts.0." in name and name.endswith("weight_packed")):
                        continue
                    name = name.replace(".experts.0.", ".experts.").removesuffix(".weight_packed")
                    shape = (config.moe.num_experts, shape[0], 2 * shape[1])
                if weight.part != "vision" and name != "lm_head":
                    self.parameters[name] = _initial(name, shape, generator).requires_grad_(ROUTER_BIAS not in name)
                    self._stored_dtypes[name] = torch_dtype(stored.dtype)
        for index, kind in enumerate(config.layer_types):
            if kind == "mla":
                self._start_as_copier(f"model.layers.{index}.self_attn.")

    @torch.no_grad()
    def _start_as_copier(self, attention: str) -> None:
        """With the values' transpose as its output, a head passes on what it sees, and only learns where to look."""
        shape, w = self.config.mla, self.parameters
        values_up = (
            w[f"{attention}kv_b_proj"]
            .unflatten(0, (shape.num_attention_heads, -1))[:, shape.qk_nope_head_dim :]
            .flatten(0, 1)
        )
        w[f"{attention}o_proj"].copy_((values_up @ w[f"{attention}kv_a_proj_with_mqa"][: shape.kv_lora_rank]).T)

    def stored(self, name: str) -> Tensor:
        """Returns a parameter with the values that a checkpoint can hold."""
        parameter, stored_dtype = self.parameters[name], self._stored_dtypes[name]
        if stored_dtype == torch.float32:
            return parameter
        return (mxfp4.rounded(parameter) if stored_dtype == torch.uint8 else parameter.to(stored_dtype)).to(self.dtype)

    def forward(self, batch: Batch) -> Forward:
        config = self.config
        assert config.attn_res_block_size
        residuals: list[Tensor] = []
        taps, loads = [], {}
        running = torch.nn.functional.embedding(batch.tokens, self.stored(EMBEDDING).float())
        for index, kind in enumerate(config.layer_types):
            layer = f"model.layers.{index}."
            x = self._block_input([*residuals, running], f"{layer}self_attention_res", f"{layer}input_layernorm")
            attended = (layers.kda if kind == "kda" else layers.mla)(
                x, self._under(f"{layer}self_attn."), batch, config
            )
            if index % config.attn_res_block_size == 0:
                residuals.append(running)
                running = attended
            else:
                running = running + attended
            x = self._block_input([*residuals, running], f"{layer}mlp_res", f"{layer}post_attention_layernorm")
            if index < config.first_k_dense_replace:
                fed = layers.dense(x, self._under(f"{layer}mlp."), config)
            else:
                block = f"{layer}block_sparse_moe."
                fed, loads[block + ROUTER_BIAS] = layers.moe(x, self._under(block), config)
            running = running + fed
            taps.append(running)
        return Forward(self._block_input([*residuals, running], "model.output_attn_res", "model.norm"), taps, loads)

    def head(self) -> Tensor:
        return self.stored(EMBEDDING) * HEAD_SCALE

    def logits(self, hidden: Tensor) -> Tensor:
        return layers.linear(hidden, self.head()).float()

    def _under(self, prefix: str) -> Weights:
        return {name.removeprefix(prefix): self.stored(name) for name in self.parameters if name.startswith(prefix)}

    def _block_input(self, rows: list[Tensor], mix: str, norm: str) -> Tensor:
        mix_norm, mix_proj = self.stored(f"{mix}_norm"), self.stored(f"{mix}_proj")
        return layers.block_input(rows, mix_norm, mix_proj, self.stored(norm), self.config.rms_norm_eps)


def _initial(name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    if name.endswith("norm"):
        return torch.ones(shape)
    if name.endswith(("res_proj", "A_log", ROUTER_BIAS)):
        return torch.zeros(shape)
    if name.endswith("dt_bias"):
        return torch.linspace(1.0, -7.0, shape[0])  # from heads that forget at once to heads that span a conversation
    spread = 1.0 if name == EMBEDDING else 1 / math.sqrt(shape[-1])
    if name.endswith(("o_proj", ".down_proj", "routed_expert_up_proj")):
        spread /= 2
    return torch.randn(shape, generator=generator) * spread
