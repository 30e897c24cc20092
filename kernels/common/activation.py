"""The gated activations of the feed-forward blocks."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Activation:
    """SiLU, or SiTU where `soft_caps` gives the limits of the gate and of the linear branch."""

    soft_caps: tuple[float, float] | None = None

    def __call__(self, gate_up: Tensor) -> Tensor:
        """[..., 2 * width], gate first, to [..., width]."""
        if self.soft_caps is None:
            gate, up = gate_up.chunk(2, dim=-1)
            return F.silu(gate).mul_(up)
        gate_cap, up_cap = self.soft_caps
        gate, up = gate_up.float().chunk(2, dim=-1)
        capped = (gate / gate_cap).tanh_().mul_(torch.sigmoid(gate)).mul_((up / up_cap).tanh_())
        return capped.mul_(gate_cap * up_cap).to(gate_up.dtype)
