"""In the Triton version of the draw with a Markov bias, a program takes a tile of the vocabulary.

The programs meet in an atomic maximum of integers, whose result does not depend on their order.
"""

import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.triton_common import MIN_DOT, await_inputs, cdiv, dot, operand_type, padded, widened
from kimi_launch.kernels.draft.markov_draw import MarkovHead
from kimi_launch.kernels.sampling import Noise
from kimi_launch.kernels.sampling.triton_impl import NO_ARGMAX, gumbel, tile_argmax

BLOCK_V = 64  # tokens; a sixteenth of K3's vocabulary then has about one program for each multiprocessor


def markov_draw(scores: Tensor, previous: Tensor, head: MarkovHead, noise: Noise | None, best: Tensor) -> None:
    sequences, (width, rank) = len(scores), head.unembeddings.shape
    if width == 0:
        return
    block_v = min(padded(width), widened(BLOCK_V))
    _markov_kernel[cdiv(width, block_v), cdiv(sequences, MIN_DOT)](
        scores,
        previous,
        head.embeddings,
        head.unembeddings,
        *(noise or (None, None)),
        best,
        sequences,
        scores.stride(0),
        head.first_id,
        RANKS=len(previous),
        WIDTH=width,
        RANK=rank,
        BLOCK_S=MIN_DOT,
        BLOCK_V=block_v,
        BLOCK_R=padded(rank),
        BLOCK_RANKS=padded(len(previous), 1),
        OPERAND=operand_type(head.embeddings.dtype),
        num_warps=8,
        launch_pdl=True,
    )


@triton.jit(do_not_specialize=["previous_ptr", "temperature_ptr", "keys_ptr", "best_ptr", "sequences", "first_id"])
def _markov_kernel(
    scores_ptr: tl.tensor,
    previous_ptr: tl.tensor,
    embeddings_ptr: tl.tensor,
    unembeddings_ptr: tl.tensor,
    temperature_ptr: tl.tensor | None,
    keys_ptr: tl.tensor | None,
    best_ptr: tl.tensor,
    sequences: int,
    scores_stride: int,
    first_id: int,
    RANKS: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_RANKS: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    first, inner = tl.program_id(0) * BLOCK_V, tl.arange(0, BLOCK_R)[None, :]
    column, own = first + tl.arange(0, BLOCK_V), tl.program_id(1) * BLOCK_S + tl.arange(0, BLOCK_S)
    sequence = tl.minimum(own, sequences - 1).to(tl.int64)[:, None]
    unembeddings = tl.load(unembeddings_ptr + tl.minimum(column, WIDTH - 1)[:, None] * RANK + inner, inner < RANK, 0.0)
    await_inputs()

    peer = tl.arange(0, BLOCK_RANKS)[None, :]
    packed = tl.max(tl.load(previous_ptr + peer * sequences + sequence, peer < RANKS, NO_ARGMAX), 1, keep_dims=True)
    token = (packed ^ -1).to(tl.int32).to(tl.int64)
    embeddings = tl.load(embeddings_ptr + token * RANK + inner, inner < RANK, 0.0)
    bias = dot(embeddings, tl.trans(unembeddings), None, OPERAND).to(embeddings.dtype)

    scores = tl.load(scores_ptr + sequence * scores_stride + column[None, :], column[None, :] < WIDTH, float("-inf"))
    scores += bias.to(tl.float32)
    if keys_ptr is not None:
        scores += tl.load(temperature_ptr + sequence) * gumbel(tl.load(keys_ptr + sequence), first_id + column[None, :])
    tl.atomic_max(best_ptr + own, tile_argmax(scores, first_id + first, BLOCK_V), own < sequences, sem="relaxed")
