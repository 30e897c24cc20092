"""A candidate is a version of an operator that may run in place of our Triton one. Declaring one needs no torch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, TypeVar

Capability = tuple[int, int]  # a GPU's compute capability
Shape = TypeVar("Shape")  # what an operator's calls have in common from one step to the next

HOPPER = frozenset({(9, 0)})
BLACKWELL = frozenset({(10, 0), (10, 3)})

OLDEST_FLASHINFER, TOO_NEW_FLASHINFER = (0, 7, 6), (0, 8)  # as the `flashinfer` extra has them
CUBINS, JIT_CACHE = "flashinfer-cubin", "flashinfer-jit-cache"  # trtllm-gen's kernels, and the compiled launchers


@dataclass(frozen=True, kw_only=True)
class FlashInferKernel(ABC, Generic[Shape]):
    """This entry says where one of FlashInfer's kernels runs, what it needs there, and which calls it takes.

    Its code is the operator's function in the module `<name>_impl` of the operator's package.
    """

    name: str
    capabilities: frozenset[Capability]
    modules: tuple[str, ...]  # of FlashInfer, which must import
    packages: tuple[str, ...] = ()  # which must be installed, in FlashInfer's own version
    oldest: tuple[int, ...] = OLDEST_FLASHINFER
    cute_dsl: bool = False  # nvidia-cutlass-dsl compiles it on the rank
    own_layout: bool = False  # it reads the weights in an order that no other kernel does
    only_by_name: bool = False  # `auto` never takes it
    autotunes: bool = False  # each process picks its tiles anew, so no pass of the self-check is remembered for it
    repeatable: bool = True  # the same call gives the same bits, which sums by atomics do not

    @abstractmethod
    def misfit(self, shape: Shape) -> str | None:
        """Returns why it cannot take calls of this shape, or None. That refuses no recipe: another kernel runs."""
