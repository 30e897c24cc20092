"""Chunked KDA prefill in torch: all chunks are prepared at once, then the states advance round by round."""

from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_launch.kernels.kda import KdaInputs, KdaWeights, delta_rule_inputs, gated_norm
from kimi_launch.kernels.spans import Spans

CHUNK = 32  # tokens; a power of two
NEGLIGIBLE_DECAY = 1e-10  # smaller factors become 0, since subnormal products are slow on CPUs


class _Rounds(NamedTuple):
    """Round r holds chunk r of each span that has one. Spans are taken longest first, so the spans of a
    round are always the first few.
    """

    order: Tensor  # [spans]
    sizes: list[int]  # chunks in each round
    checkpoints: list[list[tuple[int, int]]]  # for each round: (place in the round, slot)
    places: Tensor  # [tokens]: each token's row in the chunks, which are padded to full size


@lru_cache(maxsize=1)
def _plan_rounds(spans: Spans) -> _Rounds:
    chunks = spans.chunks(CHUNK)
    order = sorted(range(len(chunks)), key=lambda span: -len(chunks[span]))
    rounds = [[chunks[s][r] for s in order if r < len(chunks[s])] for r in range(len(chunks[order[0]]))]
    places = torch.empty(sum(spans.lengths), dtype=torch.int64)
    for index, chunk in enumerate(chunk for members in rounds for chunk in members):
        places[chunk.start : chunk.start + chunk.length] = torch.arange(chunk.length) + index * CHUNK
    return _Rounds(
        torch.tensor(order, device=spans.device),
        [len(members) for members in rounds],
        [[(i, c.checkpoint_slot) for i, c in enumerate(members) if c.checkpoint_slot >= 0] for members in rounds],
        places.to(spans.device),
    )


def _decayed_products(qk: Tensor, decay: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each query's and key's product with the earlier keys of its chunk, decayed over the gap.

    Blocks are merged in pairs, from single tokens up to the chunk. Rows of a right block are decayed from
    its start and keys of the left block up to its end, so decays are only ever multiplied: nothing can
    overflow, however strong they are.

    qk [chunks, 2, CHUNK, dim] and decay [chunks, CHUNK, dim] give the strictly lower triangular products
    [chunks, 2, CHUNK, CHUNK], qk decayed from the chunk's start, keys decayed to its end, and the whole
    chunk's decay [chunks, 1, dim].
    """
    chunks, _, _, dim = qk.shape
    decay = F.threshold(decay, NEGLIGIBLE_DECAY, 0.0)
    from_start, to_end = qk * decay[:, None], qk[:, 1].clone()
    products = qk.new_zeros(chunks, 2, CHUNK, CHUNK)
    size = 1
    while size < CHUNK:
        pairs = CHUNK // (2 * size)
        right = from_start.view(chunks, 2, pairs, 2, size, dim)[:, :, :, 1]
        left = to_end.view(chunks, pairs, 2, size, dim)[:, :, 0]
        blocks = products.view(chunks, 2, pairs, 2, size, pairs, 2, size)[:, :, :, 1, :, :, 0]
        blocks = blocks.diagonal(dim1=2, dim2=4).permute(0, 1, 4, 2, 3)
        for which in range(2):
            blocks[:, which] = right[:, which] @ left.mT
        left_decay, right_decay = decay.view(chunks, pairs, 2, 1, dim).unbind(2)
        right.mul_(left_decay[:, None])
        left.mul_(right_decay)
        decay = F.threshold(left_decay * right_decay, NEGLIGIBLE_DECAY, 0.0).squeeze(2)
        size *= 2
    return products, from_start, to_end, decay


def kda_prefill(inputs: KdaInputs, weights: KdaWeights, state: Tensor, slots: Tensor, spans: Spans) -> Tensor:
    _, heads, dim, _ = state.shape
    rounds = _plan_rounds(spans)
    chunk, row = rounds.places // CHUNK, rounds.places % CHUNK

    def in_chunks(x: Tensor, padding: float) -> Tensor:
        """[tokens, heads, ..., width] to [chunks * heads, ..., CHUNK, width]."""
        out = x.new_full((sum(rounds.sizes), *x.shape[1:-1], CHUNK, x.shape[-1]), padding)
        out.movedim(-2, 1)[chunk, row] = x
        return out.flatten(0, 1)

    qk, value, log_decay, beta = delta_rule_inputs(inputs, weights)
    qk, value, beta = (in_chunks(x, 0.0) for x in (qk.transpose(1, 2), value, beta))
    products, from_start, to_end, decay = _decayed_products(qk, in_chunks(log_decay.exp_(), 1.0))
    attend = products[:, 0]
    attend.diagonal(dim1=1, dim2=2).copy_(torch.linalg.vecdot(qk[:, 0], qk[:, 1]))
    # What a chunk writes is (I + beta K K^T)^-1 beta (V - K S), as each key also recalls the earlier writes.
    untangle = torch.linalg.solve_triangular(
        products[:, 1] * beta, torch.diag_embed(beta[..., 0]), upper=False, unitriangular=True
    )

    ordered_slots = slots[rounds.order].long()
    has_past = spans.table[2][rounds.order] > 0
    memories = torch.where(has_past[:, None, None, None], state[ordered_slots], 0.0)
    readout = torch.empty_like(value)
    done = 0
    for size, checkpoints in zip(rounds.sizes, rounds.checkpoints, strict=True):
        now, memory = slice(done, done + size * heads), memories[:size].flatten(0, 1)
        read, recalled = torch.bmm(from_start[now].flatten(1, 2), memory).chunk(2, dim=1)
        written = torch.bmm(untangle[now], value[now] - recalled)
        torch.baddbmm(read, attend[now], written, out=readout[now])
        memory.mul_(decay[now].mT).baddbmm_(to_end[now].mT, written)
        for place, slot in checkpoints:
            state[slot] = memories[place]
        done = now.stop
    state[ordered_slots] = memories
    return gated_norm(readout.view(-1, heads, CHUNK, dim).transpose(1, 2)[chunk, row], inputs.gate, weights)
