"""The Triton operators share these tile sizes, the chunk table and a few device functions.

Kernels that work head by head take `head` from `program_heads` and name axes from the end. On a GPU
a program has one head and its tiles are matrices; in the interpreter it may have a stack of them.
"""

import math
from functools import cache, lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kimi_launch.kernels.common.spans import PrefillMetadata
from kimi_launch.kernels.common.upload import upload

INTERPRETED = bool(triton.knobs.runtime.interpret)
IS_INTERPRETED = tl.constexpr(INTERPRETED)  # for kernels, which can read only constants
# The interpreter pays for each operation, whatever its size, so it is given fewer and wider tiles.
WIDENING = 16 if INTERPRETED else 1

AMPLE_SHARED_BYTES = 227 * 1024  # a block's on sm_90, sm_100 and sm_103; sm_120 allows 99 KiB
USUAL_SMS, USUAL_MAJOR = 148, 10  # a B200's multiprocessors and compute capability

MIN_DOT = 16  # the shortest side that tensor cores take
LOG2_E = math.log2(math.e)


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def padded(size: int, at_least: int = MIN_DOT) -> int:
    """Returns the side of a tile that covers `size`."""
    return max(1 << (size - 1).bit_length(), at_least)


def widened(block: int) -> int:
    return block * WIDENING


def heads_per_program(heads: int) -> int:
    """Returns a divisor of `heads`, so that no kernel needs a mask for them."""
    return math.gcd(heads, WIDENING)


@cache
def shared_bytes(device: torch.device) -> int:
    """Returns the most shared memory that a block may use, which is the figure by which Triton refuses a launch."""
    if device.type != "cuda":
        return AMPLE_SHARED_BYTES
    return int(triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"])


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else USUAL_SMS


@cache
def major_capability(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else USUAL_MAJOR


def unpacks_fp4(device: torch.device) -> bool:
    """Tells whether the GPU has an instruction that widens FP4 values, as Blackwell does."""
    return major_capability(device) >= 10


def has_tensor_memory(device: torch.device) -> bool:
    """Tells whether the tensor cores keep their sums outside the registers, as those of sm_100 and sm_103 do."""
    return major_capability(device) == 10


def has_ample_shared_memory(device: torch.device) -> bool:
    """Returns False on GPUs where kernels must take stages and tiles that fit in 99 KiB."""
    return shared_bytes(device) >= AMPLE_SHARED_BYTES


def operand_type(dtype: torch.dtype) -> tl.dtype:
    """Returns what `dot` multiplies for activations of this dtype. The interpreter cannot multiply BF16."""
    return tl.bfloat16 if dtype == torch.bfloat16 and not INTERPRETED else tl.float32


class ChunkTable(NamedTuple):
    """The chunk table lists a step's chunks on the device, as `chunk_indices` does in flash-linear-attention."""

    chunks: Tensor  # int32 [chunks, 4], read by `load_chunk`
    bounds: Tensor  # int32 [spans + 1]: each span's first chunk


@lru_cache(maxsize=4)
def chunk_table(spans: PrefillMetadata, size: int) -> ChunkTable:
    by_span = spans.chunks(size)
    rows = [(span, *chunk) for span, chunks in enumerate(by_span) for chunk in chunks]
    bounds = list(accumulate(map(len, by_span), initial=0))
    return ChunkTable(
        upload(rows, torch.int32, spans.device),
        upload(bounds, torch.int32, spans.device),
    )


@triton.jit
def load_chunk(chunks_ptr: tl.tensor, chunk: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns a chunk's span, first token, length and snapshot slot."""
    row = chunks_ptr + 4 * chunk
    return tl.load(row), tl.load(row + 1).to(tl.int64), tl.load(row + 2), tl.load(row + 3).to(tl.int64)


@triton.jit
def program_heads(AXIS: tl.constexpr, BLOCK_H: tl.constexpr) -> tl.tensor:
    """Returns this program's head: a scalar, or [BLOCK_H, 1, 1]."""
    head = tl.program_id(AXIS).to(tl.int64) * BLOCK_H
    if BLOCK_H > 1:
        head += tl.arange(0, BLOCK_H)[:, None, None]
    return head


@triton.jit
def only_if(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Returns `condition & mask` for a scalar condition, which the interpreter would turn into integers."""
    return tl.where(condition, mask, False)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    """Returns `acc + a @ b` in FP32, where `acc` may be None. FP32 operands keep all their bits."""
    return tl.dot(a.to(OPERAND), b.to(OPERAND), acc, input_precision="ieee")


@triton.jit
def finished(acc: tl.tensor) -> tl.tensor:
    """Makes the compiler wait here for the product in `acc`, by a use of it that is no instruction."""
    return tl.inline_asm_elementwise("", "=f,0", [acc], tl.float32, is_pure=True, pack=1)


@triton.jit
def uniform(count: tl.tensor) -> tl.tensor:
    """Shows the compiler that all threads have the same int32. A loop that it bounds can then use uniform registers."""
    if not IS_INTERPRETED:
        count = tl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [count], tl.int32, False, 1)
    return count


@triton.jit
def await_inputs() -> None:
    """Waits for the kernel before this one to end, and lets the next one start as far as its own such wait.

    This is programmatic dependent launch (PDL). Every program of a launch with `launch_pdl` must call it before it
    writes anything, or reads anything but weights.
    """
    if not IS_INTERPRETED:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def load_row_scale(row_scale_ptr: tl.tensor | None) -> tl.tensor | float:
    return 1.0 if row_scale_ptr is None else tl.load(row_scale_ptr)


@triton.jit
def load_rotated(x_ptrs: tl.tensor, rotation_ptrs: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads these columns of `x` as `rotary.rotate` leaves them. The pointers are to the rows' starts."""
    x, partner = tl.load(x_ptrs + column, mask, 0.0), tl.load(x_ptrs + (column ^ 1), mask, 0.0).to(tl.float32)
    cos, sin = tl.load(rotation_ptrs + column // 2 * 2, mask, 0.0), tl.load(rotation_ptrs + (column | 1), mask, 0.0)
    return (x.to(tl.float32) * cos + tl.where(column % 2 == 1, partner, -partner) * sin).to(x.dtype)


@triton.jit
def softmax_step(
    scores: tl.tensor,
    values: tl.tensor,
    acc: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    OPERAND: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Folds a block of base-2 scores into an online softmax that stands at `acc / total`, shifted by `peak`."""
    new_peak = tl.maximum(peak, tl.max(scores, -1, keep_dims=True))
    shrink = tl.exp2(peak - new_peak)
    weights = tl.exp2(scores - new_peak)
    total = total * shrink + tl.sum(weights, -1, keep_dims=True)
    return dot(weights, values, acc * shrink, OPERAND), new_peak, total


@triton.jit
def inverse_rms(x: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / WIDTH + eps)


@triton.jit
def _soft_cap(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """Returns `CAP * tanh(x / CAP)`, by a sigmoid since the interpreter has no tanh."""
    return CAP * (2.0 * tl.sigmoid(x * (2.0 / CAP)) - 1.0)


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr) -> tl.tensor:
    """Returns the gated activation: SiLU, or SiTU where there are caps."""
    opening = tl.sigmoid(gate)
    if GATE_CAP is not None:
        gate, up = _soft_cap(gate, GATE_CAP), _soft_cap(up, UP_CAP)
    return gate * opening * up
