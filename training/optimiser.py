"""Muon trains the matrices and Adam the rest. The routers' biases balance the experts, as in K3."""

from collections import defaultdict
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from training.model import EMBEDDING

MATRIX_RATE = 0.012
EMBEDDING_RATE = 0.03
OTHER_RATE = 0.006
BALANCE_RATE = 0.002
MOMENTUM = 0.9
WEIGHT_DECAY = 0.03  # of matrices
_LEAST_MATRIX_SIDE = 16


class Optimiser:
    """`torch.optim.Muon` takes one 2D matrix at a time. Ours are small, so those of one shape go together."""

    def __init__(
        self, parameters: dict[str, Tensor], dtype: torch.dtype, tables: Container[str] = (EMBEDDING,)
    ) -> None:
        """`tables` names the matrices that have a row for each token."""
        self._parameters, self._dtype = parameters, dtype
        by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        embeddings, others = [], []
        for name, parameter in parameters.items():
            if name in tables:
                embeddings.append(parameter)
            elif parameter.dim() > 1 and min(parameter.shape[-2:]) >= _LEAST_MATRIX_SIDE:
                by_shape[parameter.shape].append(parameter)
            elif parameter.requires_grad:
                others.append(parameter)
        self._matrices = list(by_shape.values())
        self._momenta = [torch.zeros(len(alike), *shape) for shape, alike in by_shape.items()]
        self._adam = torch.optim.Adam([{"params": embeddings}, {"params": others}], betas=(0.9, 0.98), fused=True)

    @torch.no_grad()
    def step(self, pace: float, expert_loads: dict[str, Tensor]) -> None:
        """`pace` is the share of the full learning rates."""
        torch.nn.utils.clip_grad_norm_(self._parameters.values(), 1.0, error_if_nonfinite=True, foreach=True)
        for group, rate in zip(self._adam.param_groups, (EMBEDDING_RATE, OTHER_RATE), strict=True):
            group["lr"] = rate * pace
        self._adam.step()
        for alike, momentum in zip(self._matrices, self._momenta, strict=True):
            gradients = torch.stack([matrix.grad for matrix in alike if matrix.grad is not None])
            updates = _orthogonalise(gradients.lerp(momentum.lerp_(gradients, 1 - MOMENTUM), MOMENTUM).to(self._dtype))
            tallness = max(1.0, updates.shape[-2] / updates.shape[-1]) ** 0.5
            for matrix, update in zip(alike, updates.float(), strict=True):
                matrix.mul_(1 - MATRIX_RATE * pace * WEIGHT_DECAY).sub_(update, alpha=MATRIX_RATE * pace * tallness)
        for name, load in expert_loads.items():
            self._parameters[name].add_((load.mean() - load).sign(), alpha=BALANCE_RATE * pace)
        for parameter in self._parameters.values():
            parameter.grad = None

    def state(self) -> dict[str, Any]:
        return {"momenta": self._momenta, "adam": self._adam.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        self._momenta = state["momenta"]
        self._adam.load_state_dict(state["adam"])


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Takes Muon's five Newton-Schulz steps, which bring every singular value near 1."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = (matrices.mT if tall else matrices).flatten(0, -3)
    x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)).contiguous()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return (x.mT if tall else x).reshape(matrices.shape)
