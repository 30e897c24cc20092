"""DSpark's operators, and the rotation that it asks of MLA's."""

import pytest
import torch

from kimi_launch.kernels.draft.markov_draw import MarkovHead, as_packed, draft_tokens
from kimi_launch.kernels.mla.store import InnerNorms
from kimi_launch.kernels.sampling import NO_ARGMAX, Noise, packed_argmax
from kimi_launch.kernels.sampling.noise import gumbel_noise
from tests.kernels.tensors import DEVICE, assert_matches, ints, randn, stale, strided


def test_rope_parts_are_turned_in_adjacent_pairs(kernels, dtype):
    x, angles = strided(randn(3, 2, 22, dtype=dtype)), randn(3, 3, scale=3.0)
    rotations = torch.stack([angles.cos(), angles.sin()], dim=2).flatten(1)
    even, odd, cos, sin = x[..., 16::2].double(), x[..., 17::2].double(), angles.cos()[:, None], angles.sin()[:, None]
    expected = torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=3).flatten(2)
    pages, norms = stale(1, 3, 22, dtype=dtype), InnerNorms(None, randn(16, dtype=dtype), 1e-6)

    folded = kernels.head_product(x, randn(2, 16, 5, dtype=dtype), None, rotations)
    kernels.mla_store(x[:, 0, :0], x[:, 0], norms, pages, torch.arange(3, device=DEVICE), None, rotations)

    assert_matches(folded[..., 5:], expected, dtype)
    assert_matches(pages[0, :, 16:], expected[:, 0], dtype)


@pytest.mark.parametrize("causal", [False, True])
def test_a_block_attends_to_itself_and_to_every_owners_rows(kernels, dtype, causal):
    query, block, context = (randn(2, rows, 27, dtype=dtype) for rows in (18, 3, 10))

    def scores(rows):
        return 0.3 * query.double() @ rows.double().mT

    cached = (scores(context).softmax(2) @ context[..., :21].double()).to(dtype)
    by_owner = torch.stack([scores(rows).logsumexp(2) for rows in context.split([0, 4, 6], dim=1)]).float()
    rows = torch.cat([context, block], dim=1)
    seen = scores(rows)
    if causal:  # Each token has 6 heads.
        seen[:, :6, 11:] = seen[:, 6:12, 12:] = -torch.inf

    out = kernels.block_attention(query, block, cached, by_owner, 0.3, causal)

    assert out.dtype == dtype
    assert_matches(out, seen.softmax(2) @ rows[..., :21].double(), dtype)


@pytest.mark.parametrize("temperature", [0.0, 3.0])
def test_drafts_follow_the_bias_of_the_best_of_the_ranks_tokens(kernels, temperature):
    embeddings, unembeddings, scores = randn(150, 6), randn(150, 6), strided(randn(17, 150))
    scores[16, 140] = torch.nan
    before, keys = torch.arange(17, device=DEVICE) * 5, torch.arange(17, device=DEVICE) + 2**40
    previous = torch.stack([packed_argmax(randn(17) + shift, before + other) for shift, other in [(-9, 1), (0, 0)] * 2])
    noise = Noise(torch.full((17,), temperature, device=DEVICE), keys) if temperature else None
    bests = torch.full((3, 17), NO_ARGMAX, device=DEVICE)

    for best, (first, end) in zip(bests, [(0, 80), (80, 150), (150, 150)], strict=True):
        head = MarkovHead(embeddings, unembeddings[first:end], first)
        kernels.markov_draw(scores[:, first:end], previous[:3], head, noise, best)

    noisy = scores.double() + embeddings[before].double() @ unembeddings.double().T
    noisy += temperature * gumbel_noise(keys, range(150))
    assert draft_tokens(bests).tolist() == [*noisy[:16].argmax(1).tolist(), 0]


def test_a_token_survives_its_packing():
    token_ids = ints([[0, 5, 163839]])
    assert torch.equal(draft_tokens(as_packed(token_ids.long())), token_ids[0])
