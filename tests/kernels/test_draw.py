import math

import numpy as np
import pytest
import torch

from kimi_launch.kernels.sampling import FAILED_ARGMAX, Noise, TopKTopP, unpack_argmax
from kimi_launch.kernels.sampling.noise import gumbel_noise
from tests.kernels.tensors import DEVICE, ints, randn, strided

pytestmark = [pytest.mark.triton, pytest.mark.slow]

FAILED, NO_LIMIT, MASK = -1, 2**31 - 1, 2**64 - 1
STEP, FIRST_MULTIPLIER, SECOND_MULTIPLIER = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
K3_VOCABULARY = 163840


both_tilings = pytest.mark.parametrize("draw", ["torch", "triton", "triton-small-tiles"], indirect=True)


@pytest.fixture(params=["torch", "triton-small-tiles"])
def draw(request, monkeypatch):
    """With small tiles, a few hundred columns are split as K3's vocabulary is."""
    from kimi_launch.kernels.sampling import torch_impl, triton_impl

    if request.param == "triton-small-tiles":
        monkeypatch.setattr(triton_impl, "widened", lambda _: 64)
    return torch_impl.draw if request.param == "torch" else triton_impl.draw


def naive_gumbel(key, token_id):
    x = (key + (token_id + 1) * STEP) & MASK
    x = (x ^ x >> 30) * FIRST_MULTIPLIER & MASK
    x = (x ^ x >> 27) * SECOND_MULTIPLIER & MASK
    uniform = float(np.float32((x ^ x >> 31) >> 24) + np.float32(0.5)) / 2**40
    return -math.log(-math.log1p(-min(uniform, 1 - 2**-24)))


def key_that_gives(bits, token_id):
    """SplitMix64 backwards, to reach noise that is too rare to meet by chance."""
    x = bits << 24
    for shift, multiplier in ((31, SECOND_MULTIPLIER), (27, FIRST_MULTIPLIER), (30, 1)):
        x = (x ^ x >> shift ^ x >> 2 * shift) * pow(multiplier, -1, 2**64) & MASK
    return (x - (token_id + 1) * STEP + 2**63) % 2**64 - 2**63


def naive_token(scores, first_id, temperature=0.0, key=0, top_k=NO_LIMIT, top_p=1.0):
    if any(math.isnan(score) or score == math.inf for score in scores) or max(scores) == -math.inf:
        return FAILED
    ranked = sorted(scores, reverse=True)[:top_k]
    weights = [math.exp((score - ranked[0]) / max(temperature, 1e-6)) for score in ranked]
    lowest, wanted = ranked[-1], top_p * sum(weights)
    for score, weight in zip(ranked, weights, strict=True):
        wanted -= weight
        if top_p < 1 and wanted <= 0:
            lowest = score
            break
    kept = {token_id: score for token_id, score in enumerate(scores, first_id) if score >= lowest}
    return max(kept, key=lambda token_id: kept[token_id] + temperature * naive_gumbel(key, token_id))


def naive_tokens(scores, first_id, noise=None, limits=None):
    rows = zip(*(each.tolist() for each in (scores, *(noise or ()), *(limits or ()))), strict=True)
    return [naive_token(row, first_id, *settings) for row, *settings in rows]


def floats(values):
    return torch.tensor(values, dtype=torch.float32, device=DEVICE)


def noise_at(temperatures):
    return Noise(floats(temperatures), torch.randint(-(2**63), 2**63 - 1, (len(temperatures),)).to(DEVICE))


def limits_of(pairs):
    top_k, top_p = zip(*pairs, strict=True)
    return TopKTopP(ints(top_k), floats(top_p))


def tokens(*packed):
    return unpack_argmax(torch.stack(packed), FAILED).tolist()


def values(packed):
    ordered = (packed >> 32).int()
    return (ordered ^ (ordered >> 31 & 0x7FFFFFFF)).view(torch.float32)


@both_tilings
@pytest.mark.parametrize("width", [1, 130, 257])
def test_greedy_and_sampled_rows_of_any_width(draw, width):
    scores, noise = strided(randn(4, width) - floats([[0], [9], [0], [9]])), noise_at([0, 0.7, 5, 0])
    greedy = draw(scores, 1000)
    assert tokens(greedy) == naive_tokens(scores, 1000)
    assert torch.equal(values(greedy), scores.amax(dim=1))
    assert tokens(draw(scores, 1000, noise)) == naive_tokens(scores, 1000, noise)


@both_tilings
def test_the_lowest_id_wins_a_tie(draw):
    scores = torch.full((3, 300), -1.0, device=DEVICE)
    scores[0, [70, 71, 299]] = 2.0
    scores[1, [5, 200]] = floats([-0.0, 0.0])
    assert tokens(draw(scores, 0)) == tokens(draw(scores, 0, noise_at([0, 0, 0]))) == [70, 5, 0]


def test_the_noise_is_exact_in_both_tails(draw):
    bits = [0, 1, 1000, 2**15, 2**15 + 2**14, 2**16 + 999, 2**20 + 12345, 2**30 + 1, 2**39, 2**40 - 2**17, 2**40 - 1]
    keys = torch.tensor([key_that_gives(each, 163839) for each in bits], device=DEVICE)
    expected = floats([naive_gumbel(key, 163839) for key in keys.tolist()])
    assert expected[[0, -1]].tolist() == pytest.approx([41 * math.log(2), -math.log(24 * math.log(2))])
    packed = draw(torch.zeros(len(bits), 1, device=DEVICE), 163839, Noise(floats([1] * len(bits)), keys))
    torch.testing.assert_close(values(packed), expected, rtol=3e-7, atol=5e-7)


@pytest.mark.parametrize("kind", ["distinct", "ties", "masked"])
def test_top_k_and_top_p(draw, kind):
    pairs = [(1, 1), (7, 1), (NO_LIMIT, 0.31), (150, 0), (100, 0.23), (150, 1), (3, 0.52)]
    scores, noise = randn(len(pairs), 150), noise_at([2, 3, 1, 1, 4, 1, 0])
    if kind == "ties":
        scores = (2 * scores).round() - 3
    if kind == "masked":  # whole tiles too, and so many that fewer than `top_k` are left
        scores[:, :64], scores[:, 1::2] = -torch.inf, -torch.inf
    expected = naive_tokens(scores, 11, noise, limits_of(pairs))
    assert sum(np.not_equal(expected, naive_tokens(scores, 11, noise))) >= 3
    assert tokens(draw(strided(scores), 11, noise, limits_of(pairs))) == expected


@pytest.mark.parametrize(
    ("top_k", "top_p", "kept"),
    [
        (1, 1, 1),
        (2, 1, 3),  # with the tie
        (3, 1, 3),
        (5, 0.49, 1),
        (5, 0.51, 3),
        (NO_LIMIT, 0.87, 3),
        (NO_LIMIT, 0.88, 4),
        (2, 0.72, 1),  # 8 of 11: the tie adds no mass
        (2, 0.73, 3),
        (3, 0.57, 1),  # 8 of 14
        (3, 0.58, 3),
    ],
)
def test_the_edge_of_the_kept_tokens(draw, top_k, top_p, kept):
    """The noise favours the last token that is kept in one row, and the first that is not in the other."""
    token_ids, scores = [26, 3, 39, 0, 20], torch.full((2, 40), -torch.inf, device=DEVICE)
    scores[:, token_ids] = floats([8, 3, 3, 1.5, 0.5]).log()
    keys = torch.tensor([key_that_gives(0, token_id) for token_id in token_ids[kept - 1 : kept + 1]], device=DEVICE)
    inside, outside = tokens(draw(scores, 0, Noise(floats([1, 1]), keys), limits_of([(top_k, top_p)] * 2)))
    assert inside == token_ids[kept - 1]
    assert outside in token_ids[:kept]


@pytest.mark.parametrize("settings", [0, 1, 2], ids=["greedy", "sampled", "limited"])
def test_a_row_with_no_finite_winner_fails_alone(draw, settings):
    scores = randn(5, 100)
    scores[0, 99], scores[1, 7], scores[2], scores[3] = torch.nan, torch.inf, torch.nan, -torch.inf
    options = (noise_at([1, 0, 1, 1, 1]), limits_of([(5, 0.9)] * 4 + [(5, 1)]))[:settings]
    packed = draw(scores, 0, *options)
    assert (packed == FAILED_ARGMAX).tolist() == [True, True, True, False, False]
    assert tokens(packed) == [FAILED] * 4 + naive_tokens(scores, 0, *options)[4:]


def test_shares_of_a_vocabulary_give_the_token_of_the_whole(draw):
    scores, noise = randn(5, 400).round(), noise_at([0, 1, 3, 1, 1])
    scores[3, :300], scores[4, 399] = -torch.inf, torch.nan
    shares = [draw(scores[:, first:last], first, noise) for first, last in ((0, 7), (7, 300), (300, 400))]
    assert torch.equal(torch.stack(shares).amax(dim=0), draw(scores, 0, noise))
    assert tokens(*shares) == naive_tokens(scores, 0, noise)


def test_k3s_vocabulary_in_a_gpus_tiles(monkeypatch):
    from kimi_launch.kernels.sampling import torch_impl, triton_impl

    monkeypatch.setattr("kimi_launch.kernels.common.triton_common.WIDENING", 1)
    scores, noise, limits = randn(1, K3_VOCABULARY, scale=3), noise_at([1.5]), limits_of([(5, 1)])
    expected = tokens(torch_impl.draw(scores, 0, noise, limits))
    assert expected != (scores + 1.5 * gumbel_noise(noise.keys, range(K3_VOCABULARY))).argmax(dim=1).tolist()
    assert tokens(triton_impl.draw(scores, 0, noise, limits)) == expected


def test_rows_past_32_bit_offsets(draw):
    scores = torch.empty(3, 2**30 + 16, device=DEVICE)[:, :50].copy_(randn(3, 50))  # a CPU never backs the rest
    options = noise_at([1, 1, 9]), limits_of([(2, 1)] * 3)
    assert tokens(draw(scores, 0, *options)) == naive_tokens(scores, 0, *options)
