"""This module holds the residual stream, with K3's attention residuals (AttnRes).

Every `attn_res_block_size` layers, the running sum is set aside as a block residual and a new sum starts. An attention
or feed-forward block then reads a learned mix of the running sum and all earlier block residuals.
"""

from typing import NamedTuple

from torch import Tensor

from kimi_launch.kernels.dense.attn_res import Mix, ResidualMix
from kimi_launch.kernels.dense.attn_res.torch_impl import mixture
from kimi_launch.workers.model.weights import Weights


class BlockInput(NamedTuple):
    """These are the weights with which one block reads the stream: its RMSNorm, and the scoring of its mix."""

    norm: Tensor
    scoring: tuple[Tensor, Tensor] | None = None

    @classmethod
    def of(cls, weights: Weights) -> "BlockInput":
        proj = weights.get("mix_proj")
        return cls(weights["norm"], None if proj is None else (weights["mix_norm"], proj.squeeze(0)))


class ResidualStream:
    """The residual stream holds one forward pass's running sum, and the block residuals so far.

    It keeps those in a buffer that it borrows from the model, [block residuals, rows, hidden], which already has
    the `count` of earlier stages.
    """

    def __init__(self, running: Tensor, buffer: Tensor, count: int, kernel: ResidualMix, eps: float) -> None:
        self.running = running
        self._buffer = buffer
        self._count = count
        self._update: Tensor | None = None
        self._kernel = kernel
        self._eps = eps

    @property
    def block_residuals(self) -> Tensor:
        return self._buffer[: self._count]

    def add(self, update: Tensor) -> None:
        """Adds a block's output. The addition is fused into the next `read`, until which `update` must last."""
        self._update = update

    def read(self, block: BlockInput) -> Tensor:
        """Returns the hidden states that `block` takes as its input, mixed and normalised."""
        update, self._update = self._update, None
        return self._kernel(self.running, update, self._mix(block), block.norm, self._eps)

    def peek(self, block: BlockInput | None) -> Tensor:
        """Returns the running sum, or what `block` would feed to its norm. It is valid until the next `read`."""
        if self._update is not None:
            self.running += self._update
            self._update = None
        mix = self._mix(block) if block else None
        return mixture(self.running, mix, self._eps).to(self.running.dtype) if mix else self.running

    def start_block(self) -> None:
        """Sets the running sum aside as a block residual, and starts a new one. Call this after a `read`."""
        self._buffer[self._count] = self.running
        self._count += 1
        self.running.zero_()

    def _mix(self, block: BlockInput) -> Mix | None:
        return Mix(self.block_residuals, *block.scoring) if block.scoring and self._count else None
