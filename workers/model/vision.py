"""K3's vision tower and projector encode one image at a time.

Attention does not depend on the patches' order, so they are put from the start in the order in which they merge.
Everything else takes them in pieces, which leaves the queries, keys and values as the only large temporaries.
"""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kimi_launch.workers.model.weights import Weights
from kimi_launch.workers.spec.memory.sizing import TOWER_PIECE_PATCHES
from kimi_launch.workers.spec.model_config import VisionConfig

NORM_EPS = 2.0**-23  # in every dtype
ROTARY_BASE = 10000.0
# The plain backend, which torch would fall back to, makes a matrix of patches by patches for each head.
_FUSED_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


class VisionBlock:
    """A vision block is one transformer layer of the tower, with two-dimensional RoPE."""

    def __init__(self, heads: int, weights: Weights) -> None:
        self.heads = heads
        self.attention_norm, self.qkv, self.out = weights["norm0"], weights["wqkv"], weights["wo"]
        self.mlp_norm, self.up, self.down = weights["norm1"], weights["mlp.fc0"], weights["mlp.fc1"]

    def forward(self, hidden_states: Tensor, freqs_cis: Tensor) -> None:
        """Updates `hidden_states` [patches, hidden] in place."""
        for piece, attended in zip(
            _pieces(hidden_states), _pieces(self._attend(hidden_states, freqs_cis)), strict=True
        ):
            piece += F.linear(attended.flatten(1), self.out)
            piece += F.linear(F.gelu(F.linear(_norm(piece, self.mlp_norm), self.up), approximate="tanh"), self.down)

    __call__ = forward

    def _attend(self, hidden_states: Tensor, freqs_cis: Tensor) -> Tensor:
        """Returns the attention's output, [patches, heads, head width]."""
        qkv = hidden_states.new_empty(len(hidden_states), 3, self.heads, 2 * freqs_cis.shape[1])
        for piece, piece_freqs, projected in zip(_pieces(hidden_states), _pieces(freqs_cis), _pieces(qkv), strict=True):
            torch.mm(_norm(piece, self.attention_norm), self.qkv.T, out=projected.flatten(1))
            pairs = torch.view_as_complex(projected[:, :2].float().unflatten(-1, (-1, 2)))
            projected[:, :2] = torch.view_as_real(pairs * piece_freqs[:, None, None]).flatten(-2)
        queries, keys, values = qkv.permute(1, 2, 0, 3)[:, None]
        with sdpa_kernel(_FUSED_ATTENTION) if hidden_states.is_cuda else nullcontext():
            return F.scaled_dot_product_attention(queries, keys, values)[0].transpose(0, 1)


class VisionTower:
    """The vision tower and its projector turn an image into embeddings. Every rank holds them whole."""

    def __init__(self, config: VisionConfig, weights: Weights) -> None:
        tower, projector = weights.under("vision_tower"), weights.under("mm_projector")
        self.config = config
        self.patch_projection, self.positions = tower["patch_embed.proj"], tower["patch_embed.pos_emb"]
        self.blocks = [
            VisionBlock(config.vt_num_attention_heads, tower.under(f"encoder.blocks.{i}"))
            for i in range(config.vt_num_hidden_layers)
        ]
        self.final_norm = tower["encoder.final_layernorm"]
        self.mix, self.project, self.post_norm = projector["proj.0"], projector["proj.2"], projector["post_norm"]

    def forward(self, rgb: Tensor, mean: Tensor, std: Tensor, *, out: Tensor) -> None:
        """Writes a vector for each token of `rgb`, uint8 [height, width, 3], to the first rows of `out`."""
        config = self.config
        rows, columns = rgb.shape[0] // config.patch_size, rgb.shape[1] // config.patch_size
        hidden_states, freqs_cis = self._embed(rgb, mean, std, rows, columns), self._freqs_cis(rows, columns)
        for block in self.blocks:
            block(hidden_states, freqs_cis)
        tokens, at_once = (
            hidden_states.unflatten(0, (-1, config.merged_patches)),
            TOWER_PIECE_PATCHES // config.merged_patches,
        )
        for piece, target in zip(tokens.split(at_once), out[: len(tokens)].split(at_once), strict=True):
            mixed = F.gelu(F.linear(_norm(piece, self.final_norm).flatten(1), self.mix))
            target.copy_(_norm(F.linear(mixed, self.project), self.post_norm, config.projector_ln_eps))

    __call__ = forward

    def _embed(self, rgb: Tensor, mean: Tensor, std: Tensor, rows: int, columns: int) -> Tensor:
        table, side = self.positions.permute(2, 0, 1)[None].float(), self.config.patch_size
        positions = F.interpolate(table, (rows, columns), mode="bilinear", align_corners=False).to(self.positions.dtype)
        hidden_states = self._in_merge_order(positions[0].permute(1, 2, 0)).contiguous()
        patches = self._in_merge_order(rgb.view(rows, side, columns, side, 3).permute(0, 2, 4, 1, 3))
        for piece, pixels in zip(_pieces(hidden_states), _pieces(patches), strict=True):
            values = (pixels / 255 - mean[:, None, None]) / std[:, None, None]
            piece += F.linear(values.flatten(1).to(hidden_states.dtype), self.patch_projection.flatten(1))
        return hidden_states

    def _freqs_cis(self, rows: int, columns: int) -> Tensor:
        """Returns complex [patches, head width / 2]. Even pairs turn with the column, and odd ones with the row."""
        device, width = self.positions.device, self.config.qkv_hidden_size // self.config.vt_num_attention_heads
        frequencies = ROTARY_BASE ** (torch.arange(0, width, 4, device=device) / -width)
        row, column = torch.meshgrid(*(torch.arange(size, device=device) for size in (rows, columns)), indexing="ij")
        places = self._in_merge_order(torch.stack([column, row], dim=-1))
        angles = (places[:, None, :] * frequencies[:, None]).flatten(1)
        return torch.complex(angles.cos(), angles.sin())

    def _in_merge_order(self, grid: Tensor) -> Tensor:
        """Turns [rows, columns, ...] into [patches, ...], with one token's square of patches after another's."""
        merge = self.config.merge_kernel_size
        return grid.reshape(len(grid) // merge, merge, -1, merge, *grid.shape[2:]).transpose(1, 2).flatten(0, 3)


def _pieces(x: Tensor) -> tuple[Tensor, ...]:
    return torch.split(x, TOWER_PIECE_PATCHES)


def _norm(x: Tensor, weight: Tensor, eps: float = NORM_EPS) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)
