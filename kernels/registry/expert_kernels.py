"""These are FlashInfer's candidates for the `experts` operator, the shapes that each takes, and its workspace."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kimi_launch.kernels.registry.candidate import BLACKWELL, CUBINS, HOPPER, JIT_CACHE, FlashInferKernel

ExpertsFormat = Literal["plain", "mxfp4", "nvfp4"]
NVFP4_GROUP = 16  # inputs that share one scale


class ExpertsShape(NamedTuple):
    """This shape decides whether a rank's experts can run on one of FlashInfer's kernels."""

    hidden: int
    width: int  # of the rank's share of an expert
    held: int
    num_experts: int
    top_k: int
    soft_caps: tuple[float, float] | None  # SiTU's; None for SwiGLU
    dtype: str
    mxfp4: bool
    fp8_activations: bool
    capability: tuple[int, int] | None


@dataclass(frozen=True, kw_only=True)
class ExpertsKernel(FlashInferKernel[ExpertsShape]):
    """These kernels keep room for every pair of a call, whichever rank it belongs to, so a call is cut into pieces."""

    most_tokens: int  # in one piece

    def misfit(self, shape: ExpertsShape) -> str | None:
        if not shape.mxfp4 or shape.dtype != "bfloat16":
            return f"{self.name} takes MXFP4 experts in a bfloat16 model"
        return None

    def workspace_bytes(self, shape: ExpertsShape, tokens: int) -> int:
        """Returns what a call of so many tokens borrows, with contiguous copies of a piece's arguments and result."""
        tokens = min(tokens, self.most_tokens)
        return self._own_bytes(shape, tokens) + tokens * (4 * shape.hidden + 12 * shape.top_k)

    @abstractmethod
    def _own_bytes(self, shape: ExpertsShape, tokens: int) -> int:
        """Returns what FlashInfer itself borrows for one piece."""


class _TrtllmGen(ExpertsKernel):
    def misfit(self, shape: ExpertsShape) -> str | None:
        if reason := super().misfit(shape):
            return reason
        if shape.hidden % 512 or shape.width % 128:
            return f"{self.name} takes experts of multiples of 512 by 128, not {shape.hidden} by {shape.width}"
        if shape.num_experts > 2048 or shape.top_k > 32:
            return f"{self.name} takes up to 32 of 2,048 experts, not {shape.top_k} of {shape.num_experts:,}"
        if not shape.fp8_activations and (shape.soft_caps or shape.capability != (10, 0)):
            return f"without fp8_activations, {self.name} has only SwiGLU, and only on sm_100"
        return None

    def _own_bytes(self, shape: ExpertsShape, tokens: int) -> int:
        """Every expert of the model may leave a tile nearly empty. The load borrows one expert's gate and up."""
        pairs, tile = tokens * shape.top_k, 256 if shape.fp8_activations else 64
        rows = pairs + min(pairs, shape.num_experts) * (tile - 1)
        activated = shape.width + shape.width // 32 if shape.fp8_activations else 2 * shape.width
        quantised = tokens * (shape.hidden + shape.hidden // 32) if shape.fp8_activations else 0
        return max(rows * (activated + 2 * shape.hidden + 8) + quantised, shape.width * shape.hidden)


class _W4a16(ExpertsKernel):
    def misfit(self, shape: ExpertsShape) -> str | None:
        if reason := super().misfit(shape):
            return reason
        if (shape.held, shape.hidden, shape.width, shape.top_k, shape.soft_caps) != (56, 3584, 3072, 16, (4, 25)):
            return f"{self.name} takes only 56 whole experts of Kimi K3"
        return f"{self.name} takes bfloat16 activations" if shape.fp8_activations else None

    def _own_bytes(self, shape: ExpertsShape, tokens: int) -> int:
        return 1024 + tokens * (shape.top_k * (2 * shape.width + 12) + 4 * shape.hidden)


TRTLLM_GEN = _TrtllmGen(
    name="trtllm-gen",
    capabilities=BLACKWELL,
    modules=("fused_moe.core", "quantization.fp8_quantization"),
    packages=(CUBINS, JIT_CACHE),
    own_layout=True,
    autotunes=True,
    most_tokens=8192,
)
W4A16 = _W4a16(
    name="w4a16",
    capabilities=HOPPER,
    modules=("fused_moe.w4a16_mxfp4_moe",),
    packages=(JIT_CACHE,),
    oldest=(0, 7, 8),
    repeatable=False,
    most_tokens=3072,  # which keeps its workspace within that of our own kernel
)
EXPERT_KERNELS = {kernel.name: kernel for kernel in (TRTLLM_GEN, W4A16)}
