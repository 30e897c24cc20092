"""This module says which version of each operator runs where. Preflight and the layers read it; it needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from kimi_launch.kernels.registry.attention_kernels import ATTENTION_KERNELS, MLA_DECODE_KERNELS, MlaDecodeBackend
from kimi_launch.kernels.registry.candidate import Capability, FlashInferKernel
from kimi_launch.kernels.registry.expert_kernels import EXPERT_KERNELS
from kimi_launch.kernels.registry.operators import ALL_PACKAGES, NUMBA_OPERATORS, OPERATORS

Backend = Literal["auto", "triton", "numba", "torch"]

FLASHINFER_KERNELS: dict[str, Mapping[str, FlashInferKernel[Any]]] = {
    operator: {kernel.name: kernel for kernel in ATTENTION_KERNELS.get(operator, ())} for operator in ALL_PACKAGES
} | {"experts": EXPERT_KERNELS}

MXFP4_GROUP = 32  # inputs that share one scale
MLA_PREFILL_ROWS = 16384  # cached rows expanded to keys and values at a time
TORCH_PREFILL_ROWS = 2048  # the same in torch, whose scores should stay in a CPU's cache
MIN_EXPERT_ROWS = 32768  # (token, expert) pairs for which the Triton experts always have room
EXPERT_CAPACITY_FACTOR = 1.5  # They have room for so many times the pairs that an even routing would bring.
# One program of `route` sorts up to this many (token, held expert) cells; beyond, a parallel sort takes over.
MAX_SORTED_CELLS = 16384
DRAW_TILE = 4096  # columns of scores
DRAW_UNSPLIT_TILES = 3  # up to here, a second launch would cost more than it saves

MULTICAST_MAJORS = (9, 10)  # the compute capabilities whose NVLink can carry a symmetric-memory all-reduce
# For other counts torch has no two-shot all-reduce with an output, and its one-shot waits for one peer after another.
UNROLLED_RANKS = (2, 4, 8)


class NoKernelError(ValueError):
    """No permitted kernel runs on this device."""


class HeadCountError(NoKernelError):
    """No permitted kernel takes this head count with this cache dtype."""


@dataclass(frozen=True)
class KernelPolicy:
    """The policy applies a recipe's `kernels` section to the device that the recipe names.

    Preflight's policy depends on nothing that is installed.
    """

    backend: Backend = "auto"
    mla_decode: MlaDecodeBackend = "auto"
    capability: Capability | None = None  # None: a CPU
    on_mismatch: Literal["fallback", "stop"] = "fallback"
    torch_operators: tuple[str, ...] = ()  # those that the recipe lists, and on a rank those that have fallen back
    experts_layout: str | None = None  # on a rank, the `weight_layout` of the experts' chosen kernels

    @property
    def default_backend(self) -> str:
        if self.backend in ("triton", "torch"):
            return self.backend
        return "triton" if self.capability else "torch"

    def choose_mla_decode(self, heads: int, *, fp8: bool) -> str:
        """Returns the preferred backend for the heads that it sees, which under DCP are not only the rank's own."""
        kernels = [MLA_DECODE_KERNELS[kernel.name] for kernel in self.permitted_flashinfer("mla_decode")]
        if not kernels:
            return self.backends()["mla_decode"]
        if self.capability not in kernels[0].capabilities:
            gpus = " and ".join(f"sm_{major}{minor}" for major, minor in sorted(kernels[0].capabilities))
            raise NoKernelError(f"{kernels[0].name} runs only on {gpus} GPUs")
        objections = {kernel.name: kernel.objection(heads, fp8=fp8) for kernel in kernels}
        able = [name for name, objection in objections.items() if objection is None]
        if not able:
            raise HeadCountError("; ".join(sorted(filter(None, objections.values()), reverse=True)))
        return able[0]

    def backends(self) -> dict[str, str]:
        """Returns each operator's version where Triton stands in for FlashInfer, and torch for Numba."""
        backends = dict.fromkeys(OPERATORS, self.default_backend)
        if self.mla_decode != "auto":
            backends["mla_decode"] = "triton" if self.mla_decode in MLA_DECODE_KERNELS else self.mla_decode
        return backends | dict.fromkeys(self.torch_operators, "torch")

    def names(self, operator: str) -> bool:
        """Returns whether the recipe names this operator's backend, so that no other may stand in for it."""
        return self.backend != "auto" or (operator == "mla_decode" and self.mla_decode != "auto")

    def permits_numba(self, operator: str) -> bool:
        is_free = operator not in self.torch_operators and (operator != "mla_decode" or self.mla_decode == "auto")
        return not self.capability and self.backend in ("auto", "numba") and operator in NUMBA_OPERATORS and is_free

    def permitted_flashinfer(self, operator: str) -> list[FlashInferKernel[Any]]:
        """Returns those of FlashInfer's kernels that the operator may use, in order of preference."""
        kernels = FLASHINFER_KERNELS[operator].values()
        if operator in self.torch_operators:
            return []
        if self.names(operator):
            return [kernel for kernel in kernels if operator == "mla_decode" and kernel.name == self.mla_decode]
        return [kernel for kernel in kernels if self.capability in kernel.capabilities and not kernel.only_by_name]


def weight_layout(operator: str, backend: str) -> str | None:
    """Returns the name of the layout in which a kernel reads the weights, or None for the checkpoint's."""
    kernel = FLASHINFER_KERNELS[operator].get(backend)
    return kernel.name if kernel and kernel.own_layout else None


def is_repeatable(operator: str, backend: str) -> bool:
    kernel = FLASHINFER_KERNELS[operator].get(backend)
    return kernel is None or kernel.repeatable


def expert_workspace_rows(pairs: int, held: int, num_experts: int) -> int:
    """Returns how many of a call's (token, expert) pairs the Triton experts' grouped GEMMs can take."""
    return min(pairs, max(MIN_EXPERT_ROWS, int(EXPERT_CAPACITY_FACTOR * pairs * held / num_experts)))
