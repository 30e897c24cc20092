"""These are FlashInfer's candidates for the attention operators, and the shapes that each takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from kimi_launch.kernels.registry.candidate import BLACKWELL, CUBINS, JIT_CACHE, FlashInferKernel

MlaDecodeBackend = Literal["auto", "triton", "torch", "trtllm-gen", "cute-dsl", "cake"]

FLASHINFER_ROW = (512, 64)  # latent and rope entries
FLASHINFER_HEADS = 128  # at most
SPLIT_BYTES = 32 << 20  # for the parts of split contexts, of which each backend makes at most one wave
LSE_BYTES = 256 * 8  # of trtllm-gen's scratch for a sequence's head: a peak and a sum, for a query padded to 256 tokens


class MlaDecodeShape(NamedTuple):
    """This shape decides whether a call can go to FlashInfer. None of it changes from one step to the next."""

    heads: int
    latent: int
    rope: int
    tokens_per_block: int
    dtype: str  # of the query
    fp8: bool  # the pages


@dataclass(frozen=True, kw_only=True)
class MlaDecodeKernel(FlashInferKernel[MlaDecodeShape]):
    """This entry says which calls one of FlashInfer's backends of MLA decode can take."""

    page_sizes: Sequence[int]
    rejected_heads: range = range(0)
    takes_fp8: bool = True
    needs_fp8: bool = False

    def objection(self, heads: int, *, fp8: bool) -> str | None:
        """Unlike a misfit, an objection of every permitted kernel refuses the recipe."""
        if heads in self.rejected_heads:
            return f"{self.name} rejects {self.rejected_heads[0]} to {self.rejected_heads[-1]} heads"
        if fp8 and not self.takes_fp8:
            return f"{self.name} cannot apply FP8 scales"
        if self.needs_fp8 and not fp8:
            return f"{self.name} takes only an FP8 cache"
        return None

    def folded_heads(self, heads: int, longest_run: int) -> int | None:
        """Returns the heads of a sequence that stands for a whole run, or None if each token must be one of its own."""
        folded = heads * longest_run
        if longest_run == 1 or folded > FLASHINFER_HEADS:
            return None
        return self.rejected_heads.stop if folded in self.rejected_heads else folded

    def misfit(self, shape: MlaDecodeShape) -> str | None:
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
        MlaDecodeKernel(
            name="cute-dsl",
            capabilities=BLACKWELL,
            modules=("mla", "cute_dsl.attention.monolithic.mla_decode"),
            cute_dsl=True,
            page_sizes=(16, 32, 64, 128),
            takes_fp8=False,
        ),
        MlaDecodeKernel(
            name="trtllm-gen",
            capabilities=BLACKWELL,
            modules=("mla",),
            packages=(CUBINS, JIT_CACHE),
            page_sizes=(32, 64),
            rejected_heads=range(65, 128),
        ),
        MlaDecodeKernel(
            name="cake",
            capabilities=BLACKWELL,
            modules=("mla.cake_kimi_k3_mla",),
            only_by_name=True,  # it needs nvcc on every node
            page_sizes=(64,),
            needs_fp8=True,
        ),
    )
}


class MlaPrefillShape(NamedTuple):
    """This shape is that of a head, once cached rows are expanded."""

    key: int
    value: int
    dtype: str


@dataclass(frozen=True, kw_only=True)
class MlaPrefillKernel(FlashInferKernel[MlaPrefillShape]):
    """This entry says which models FlashInfer's ragged attention takes."""

    def misfit(self, shape: MlaPrefillShape) -> str | None:
        if (shape.key, shape.value) != (192, 128):
            return f"{self.name} takes keys of 192 and values of 128, not {shape.key} and {shape.value}"
        return None if shape.dtype == "bfloat16" else f"{self.name} takes bfloat16, not {shape.dtype}"


class SparseMlaShape(NamedTuple):
    """This shape is that of a decode. A prefill's differs only under DCP, where it has fewer heads."""

    decode: MlaDecodeShape
    top_k: int | None  # None: the model's attention is dense


@dataclass(frozen=True, kw_only=True)
class SparseMlaKernel(FlashInferKernel[SparseMlaShape]):
    """This entry says which calls trtllm-gen's MLA decode takes with `sparse_mla_top_k`."""

    def padded_heads(self, heads: int) -> int:
        """Returns the heads that it is given, of which those past a token's own are zeros."""
        rejected = MLA_DECODE_KERNELS[self.name].rejected_heads
        return rejected.stop if heads in rejected else heads

    def misfit(self, shape: SparseMlaShape) -> str | None:
        if shape.top_k is None:
            return "the model has no sparse attention"
        if shape.top_k % 4:
            return f"{self.name} takes an index_topk that is a multiple of 4, not {shape.top_k}"
        return MLA_DECODE_KERNELS[self.name].misfit(shape.decode._replace(heads=self.padded_heads(shape.decode.heads)))

    def scratch_bytes(self, tokens: int, heads: int) -> int:
        return SPLIT_BYTES + tokens * self.padded_heads(heads) * LSE_BYTES

    def workspace_bytes(self, tokens: int, heads: int, top_k: int) -> int:
        """Counts the scratch, the copies of the queries and of the rows' numbers, and the padded results."""
        latent, rope = FLASHINFER_ROW
        per_head = 2 * (2 * latent + rope) + 8  # with a log-sum-exp, and a semaphore
        return self.scratch_bytes(tokens, heads) + tokens * (self.padded_heads(heads) * per_head + 4 * (top_k + 1))


SPARSE_MLA_KERNEL = SparseMlaKernel(
    name="trtllm-gen", capabilities=BLACKWELL, modules=("mla",), packages=(CUBINS, JIT_CACHE)
)


class KdaPrefillShape(NamedTuple):
    """This shape is that of a rank's part of a KDA layer."""

    heads: int
    dim: int
    dtype: str
    gate_lower_bound: float | None


@dataclass(frozen=True, kw_only=True)
class KdaPrefillKernel(FlashInferKernel[KdaPrefillShape]):
    """This entry says which models FlashInfer's chunked KDA takes."""

    def misfit(self, shape: KdaPrefillShape) -> str | None:
        if shape.dim != 128:
            return f"{self.name} takes heads of 128, not {shape.dim}"
        if shape.heads % 8 and shape.heads not in (*range(11), 12):
            return f"{self.name} takes up to 10 heads, 12 or a multiple of 8, not {shape.heads}"
        if shape.gate_lower_bound is None:
            return f"{self.name} takes only a gate with a lower bound"
        return None if shape.dtype == "bfloat16" else f"{self.name} takes bfloat16, not {shape.dtype}"


# An operator's candidates stand in the order of preference, which holds wherever they have not been timed.
ATTENTION_KERNELS: dict[str, Sequence[FlashInferKernel[Any]]] = {
    "mla_decode": tuple(MLA_DECODE_KERNELS.values()),
    "mla_prefill": [
        MlaPrefillKernel(name="trtllm-gen", capabilities=BLACKWELL, modules=("prefill",), packages=(CUBINS, JIT_CACHE))
    ],
    "sparse_mla": [SPARSE_MLA_KERNEL],
    "kda_prefill": [
        KdaPrefillKernel(
            name="cute-dsl", capabilities=BLACKWELL, modules=("kda", "kda_kernels.kda_chunked_bt16"), cute_dsl=True
        )
    ],
}
