"""The feed-forward blocks use one of two gated activations, which are computed here in torch."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Activation:
    """An activation is SiLU-and-mul (SwiGLU), or SiTU where `soft_caps` limits the gate and the linear branch."""

    soft_caps: tuple[float, float] | None = None

    def __call__(self, gate_up: Tensor) -> Tensor:
        """Maps [..., 2 * width], gate first, to [..., width]."""
        if self.soft_caps is None:
            gate, up = gate_up.chunk(2, dim=-1)
            return F.silu(gate).mul_(up)
        gate_cap, up_cap = self.soft_caps
        gate, up = gate_up.float().chunk(2, dim=-1)
        capped = (gate / gate_cap).tanh_().mul_(torch.sigmoid(gate)).mul_((up / up_cap).tanh_())
        return capped.mul_(gate_cap * up_cap).to(gate_up.dtype)
