"""This module says which version of each operator runs where. Preflight and the layers read it; it needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kimi_launch.kernels.registry.operators import OPERATORS

Capability = tuple[int, int]  # a GPU's compute capability
Backend = Literal["auto", "triton", "torch"]
MlaDecodeBackend = Literal["auto", "triton", "torch", "trtllm-gen", "cute-dsl"]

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

BLACKWELL = frozenset({(10, 0), (10, 3)})
FLASHINFER_ROW = (512, 64)  # latent and rope entries
FLASHINFER_HEADS = 128  # at most


class MlaDecodeShape(NamedTuple):
    """This shape decides whether a call can go to FlashInfer. None of it changes from one step to the next."""

    heads: int
    latent: int
    rope: int
    tokens_per_block: int
    dtype: str  # of the query
    fp8: bool  # the pages


@dataclass(frozen=True)
class MlaDecodeKernel:
    """This entry says which calls one backend of MLA decode can take."""

    name: str
    flashinfer: bool = False  # FlashInfer's kernels exist only for BLACKWELL
    rejected_heads: range = range(0)
    takes_fp8: bool = True
    page_sizes: Sequence[int] = ()  # those that FlashInfer's kernels take; ours take any

    def objection(self, heads: int, *, fp8: bool) -> str | None:
        if heads in self.rejected_heads:
            return f"{self.name} rejects {self.rejected_heads[0]} to {self.rejected_heads[-1]} heads"
        if fp8 and not self.takes_fp8:
            return f"{self.name} cannot apply FP8 scales"
        return None

    def misfit(self, shape: MlaDecodeShape) -> str | None:
        """Returns why calls of this shape go to our Triton kernel. Unlike an objection, it refuses no recipe."""
        if not self.flashinfer:
            return None
        if (shape.latent, shape.rope) != FLASHINFER_ROW:
            return (
                f"{self.name} takes rows of {' + '.join(map(str, FLASHINFER_ROW))}, not {shape.latent} + {shape.rope}"
            )
        if shape.dtype != "bfloat16":
            return f"{self.name} takes bfloat16, not {shape.dtype}"
        if shape.tokens_per_block not in self.page_sizes:
            sizes = " or ".join(map(str, self.page_sizes))
            return f"{self.name} takes pages of {sizes} tokens, not {shape.tokens_per_block}"
        if shape.heads > FLASHINFER_HEADS:
            return f"{self.name} takes up to {FLASHINFER_HEADS} heads, not {shape.heads}"
        return self.objection(shape.heads, fp8=shape.fp8)


MLA_DECODE_KERNELS = {
    kernel.name: kernel
    for kernel in (
        MlaDecodeKernel("torch"),
        MlaDecodeKernel("triton"),
        MlaDecodeKernel("trtllm-gen", flashinfer=True, rejected_heads=range(65, 128), page_sizes=(32, 64)),
        MlaDecodeKernel("cute-dsl", flashinfer=True, takes_fp8=False, page_sizes=(16, 32, 64, 128)),
    )
}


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

    @property
    def default_backend(self) -> str:
        if self.backend != "auto":
            return self.backend
        return "triton" if self.capability else "torch"

    def choose_mla_decode(self, heads: int, *, fp8: bool) -> str:
        """Chooses the backend for the heads that the kernel sees, which under DCP are not only the rank's own.

        One kernel serves every batch, since a verified token is a row with one query token, like a decoded one.
        """
        kernels = [MLA_DECODE_KERNELS[name] for name in self.permitted_mla_decode()]
        if kernels[0].flashinfer and self.capability not in BLACKWELL:
            raise NoKernelError(f"{kernels[0].name} runs only on sm_100 and sm_103 GPUs")
        objections = {kernel.name: kernel.objection(heads, fp8=fp8) for kernel in kernels}
        able = [name for name, objection in objections.items() if objection is None]
        if not able:
            raise HeadCountError("; ".join(sorted(filter(None, objections.values()), reverse=True)))
        return able[0]

    def backends(self) -> dict[str, str]:
        """Returns each operator's version on a machine without FlashInfer, where Triton stands in for its kernels."""
        preferred = MLA_DECODE_KERNELS[self.permitted_mla_decode()[0]]
        mla_decode = "triton" if preferred.flashinfer else preferred.name
        preferences = dict.fromkeys(OPERATORS, self.default_backend) | {"mla_decode": mla_decode}
        return preferences | dict.fromkeys(self.torch_operators, "torch")

    def names(self, operator: str) -> bool:
        """Returns whether the recipe names this operator's backend, so that no other may stand in for it."""
        return self.backend != "auto" or (operator == "mla_decode" and self.mla_decode != "auto")

    def permitted_mla_decode(self) -> tuple[str, ...]:
        """Returns the backends that MLA decode may use, in order of preference."""
        if self.mla_decode != "auto":
            return (self.mla_decode,)
        if self.backend == "auto" and self.capability in BLACKWELL:
            return ("cute-dsl", "trtllm-gen")
        return (self.default_backend,)


def expert_workspace_rows(pairs: int, held: int, num_experts: int) -> int:
    """Returns how many of a call's (token, expert) pairs the Triton experts' grouped GEMMs can take."""
    return min(pairs, max(MIN_EXPERT_ROWS, int(EXPERT_CAPACITY_FACTOR * pairs * held / num_experts)))
