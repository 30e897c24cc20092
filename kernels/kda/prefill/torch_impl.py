"""The torch version of KDA prefill prepares all chunks at once, and then advances the states round by round."""

from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_launch.kernels.common.cpu.rms import padded_length
from kimi_launch.kernels.common.spans import KdaSpans, PaddedSpans, PrefillMetadata
from kimi_launch.kernels.kda.types import QK_NORM_EPS, KdaInputs, KdaWeights, gated_norm, log_decays

CHUNK = 32  # tokens; a power of two
NEGLIGIBLE_DECAY = 1e-10  # smaller factors become 0, since subnormal products are slow on CPUs
STEEPEST_LOG_DECAY = -40.0  # of a chunk, down to which its decays can be divided by


class _Rounds(NamedTuple):
    """Round r holds chunk r of each span that has one. Spans are taken longest first, so the spans of a
    round are always the first few.
    """

    order: Tensor  # [spans]
    sizes: list[int]  # chunks in each round
    snapshots: list[list[tuple[int, int]]]  # for each round: (place in the round, slot)
    padding: "_Padding | None"  # None: the tokens are in full chunks, and in that order


class _Padding(NamedTuple):
    """A short chunk repeats its own last token: a neighbour's might be NaN, which a weight of 0 would not remove."""

    tokens: Tensor  # [chunks * CHUNK]: each row's token
    real: Tensor  # FP32 [chunks * CHUNK, 1]: 0 for a repeat
    places: Tensor  # [tokens]: each token's row


@lru_cache(maxsize=1)
def _plan_rounds(spans: PrefillMetadata) -> _Rounds:
    chunks = spans.chunks(CHUNK)
    order = sorted(range(len(chunks)), key=lambda span: -len(chunks[span]))
    rounds = [[chunks[s][r] for s in order if r < len(chunks[s])] for r in range(len(chunks[order[0]]))]
    starts, lengths = torch.tensor([chunk[:2] for members in rounds for chunk in members]).T[..., None]
    tokens = (starts + torch.arange(CHUNK).minimum(lengths - 1)).flatten()
    real = (torch.arange(CHUNK) < lengths).flatten()
    places = real.nonzero()[tokens[real].argsort(), 0]
    in_order = torch.equal(tokens, torch.arange(len(tokens)))
    return _Rounds(
        torch.tensor(order, device=spans.device),
        [len(members) for members in rounds],
        [[(i, c.snapshot_slot) for i, c in enumerate(members) if c.snapshot_slot >= 0] for members in rounds],
        None if in_order else _Padding(*(x.to(spans.device) for x in (tokens, real[:, None].float(), places))),
    )


def _decayed_products(qk: Tensor, log_decay: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns each query's and key's product with the keys of its chunk so far, decayed over the gap.

    qk [chunks, 2, CHUNK, dim], which it overwrites, and log_decay [chunks, CHUNK, dim] give the lower triangular
    products [chunks, 2, CHUNK, CHUNK], qk decayed from the chunk's start, keys decayed to its end, and the whole
    chunk's decay [chunks, 1, dim].

    The decay over a gap is a quotient of two decays from the start, where those are not too small. Only a CPU
    can see for free where they are.
    """
    if not qk.is_cpu:
        return _merged_products(qk, log_decay.exp_())
    so_far = qk.new_ones(CHUNK, CHUNK).tril_()
    since_start = torch.bmm(so_far.expand(len(qk), -1, -1), log_decay)
    steep = (since_start[:, -1].amin(dim=1) < STEEPEST_LOG_DECAY).nonzero()[:, 0]
    if len(steep) == len(qk):
        return _merged_products(qk, log_decay.exp_())
    merged = _merged_products(qk[steep], log_decay[steep].exp_()) if len(steep) else None
    decays = since_start.index_fill_(0, steep, 0.0).exp_()
    undecayed, whole = qk[:, 1] / decays, decays[:, -1:]
    products = torch.bmm(qk.mul_(decays[:, None]).flatten(1, 2), undecayed.mT).view(-1, 2, CHUNK, CHUNK).mul_(so_far)
    results = products, qk, undecayed.mul_(whole), whole
    if merged:
        for result, replacement in zip(results, merged, strict=True):
            result[steep] = replacement
    return results


def _merged_products(qk: Tensor, decay: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns what `_decayed_products` does, for any decays.

    Blocks are merged in pairs, from single tokens up to the chunk. Rows of a right block are decayed from
    its start and keys of the left block up to its end, so decays are only ever multiplied: nothing can
    overflow, however strong they are.
    """
    chunks, _, _, dim = qk.shape
    decay = F.threshold(decay, NEGLIGIBLE_DECAY, 0.0)
    from_start, to_end = qk * decay[:, None], qk[:, 1].clone()
    products = torch.diag_embed(torch.linalg.vecdot(qk, qk[:, 1:]))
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


def kda_prefill(inputs: KdaInputs, weights: KdaWeights, state: Tensor, slots: Tensor, spans: KdaSpans) -> Tensor:
    if not isinstance(spans, PaddedSpans):
        return _prefill(inputs, weights, state, slots, spans)
    (rows, real), out = spans.read(), inputs.gate.new_zeros(inputs.gate.shape)
    if real.lengths:
        out[rows] = _prefill(inputs.rows(rows), weights, state, slots[: len(real.lengths)], real)
    return out


def _prefill(inputs: KdaInputs, weights: KdaWeights, state: Tensor, slots: Tensor, spans: PrefillMetadata) -> Tensor:
    _, heads, dim, _ = state.shape
    rounds = _plan_rounds(spans)
    padding, qkv, gates, beta = rounds.padding, inputs.qkv, inputs.decay, inputs.beta
    if padding:
        qkv, gates, beta = (x.index_select(0, padding.tokens) for x in (qkv, gates, beta))
    log_decay, beta = log_decays(gates, weights), beta.float().sigmoid()
    if padding:
        log_decay, beta = log_decay.mul_(padding.real), beta.mul_(padding.real)

    def in_chunks(x: Tensor) -> Tensor:
        """Turns [rows, parts, heads, width] into a new FP32 [chunks * heads, parts, CHUNK, width]."""
        chunked = x.unflatten(0, (-1, CHUNK)).permute(0, 3, 2, 1, 4)
        return state.new_empty(chunked.shape).copy_(chunked).flatten(0, 1)

    qkv = qkv.unflatten(1, (3, heads, dim))
    qk, value = in_chunks(qkv[:, :2]), in_chunks(qkv[:, 2:])[:, 0]
    log_decay, beta = (in_chunks(x.unflatten(1, (1, heads, -1)))[:, 0] for x in (log_decay, beta))
    products, from_start, to_end, decay = _decayed_products(qk.div_(padded_length(qk, QK_NORM_EPS)), log_decay)
    # What a chunk writes is (I + beta K K^T)^-1 beta (V - K S), as each key also recalls the earlier writes.
    untangle = torch.linalg.solve_triangular(
        products[:, 1] * beta, torch.diag_embed(beta[..., 0]), upper=False, unitriangular=True
    )

    ordered_slots = slots[rounds.order].long()
    has_prefix = spans.table[2][rounds.order] > 0
    memories = torch.where(has_prefix[:, None, None, None], state[ordered_slots], 0.0).contiguous()
    steps = (from_start.flatten(1, 2), untangle, value, products[:, 0], decay.mT, to_end.mT)
    sizes = [size * heads for size in rounds.sizes]
    for snapshots, *step in zip(rounds.snapshots, *(x.split_with_sizes(sizes) for x in steps), strict=True):
        _advance(memories.flatten(0, 1)[: step[0].shape[0]], *step)
        for place, slot in snapshots:
            state[slot] = memories[place]
    state[ordered_slots] = memories
    readout = value.view(-1, heads, CHUNK, dim).transpose(1, 2).contiguous().view(-1, heads, dim)
    return gated_norm(readout.index_select(0, padding.places) if padding else readout, inputs.gate, weights)


def _advance(
    memory: Tensor, qk: Tensor, untangle: Tensor, value: Tensor, attend: Tensor, decay: Tensor, keys: Tensor
) -> None:
    """Advances the states by one chunk, whose readout takes the place of its values."""
    read, recalled = torch.bmm(qk, memory).chunk(2, 1)
    written = torch.bmm(untangle, value.sub_(recalled))
    torch.baddbmm(read, attend, written, out=value)
    memory.mul_(decay).baddbmm_(keys, written)
