"""The residual stream. In K3 a block reads a learned mix of the running sum and its earlier snapshots."""

from torch import Tensor

from kimi_launch.kernels.dense.attn_res import Mix, ResidualMix
from kimi_launch.kernels.dense.attn_res.torch_impl import mixture
from kimi_launch.workers.model.weights import Weights


class BlockInput:
    """The weights with which one block reads the stream."""

    def __init__(self, weights: Weights) -> None:
        self.norm = weights["norm"]
        proj = weights.get("mix_proj")
        self.scoring = None if proj is None else (weights["mix_norm"], proj.squeeze(0))


class ResidualStream:
    """One forward pass's running sum. It borrows the model's bank, [rows, max tokens, hidden]."""

    def __init__(self, embeddings: Tensor, block_residuals: Tensor, kernel: ResidualMix, eps: float) -> None:
        self.running = embeddings
        self._block_residuals = block_residuals[:, : len(embeddings)]
        self._rows = 0
        self._update: Tensor | None = None
        self._kernel = kernel
        self._eps = eps

    @property
    def snapshots(self) -> Tensor:
        return self._block_residuals[: self._rows]

    def add(self, update: Tensor) -> None:
        """Add a block's output. The addition itself is fused into the next `read`."""
        self._update = update

    def read(self, block: BlockInput) -> Tensor:
        update, self._update = self._update, None
        return self._kernel(self.running, update, self._mix(block), block.norm, self._eps)

    def peek(self, block: BlockInput | None) -> Tensor:
        """The running sum, or what `block` would feed to its norm. Valid until the next `read`."""
        if self._update is not None:
            self.running += self._update
            self._update = None
        mix = self._mix(block) if block else None
        return mixture(self.running, mix, self._eps).to(self.running.dtype) if mix else self.running

    def snapshot(self) -> None:
        """Move the running sum into the bank and start a new one. Call this after a `read`."""
        self._block_residuals[self._rows] = self.running
        self._rows += 1
        self.running.zero_()

    def _mix(self, block: BlockInput) -> Mix | None:
        return Mix(self.snapshots, *block.scoring) if block.scoring and self._rows else None
