"""Sparse attention's operators, against FP64. Small whole numbers make every score exact, and many of them tie."""

import pytest
import torch

from kimi_launch.kernels.common.runs import VerifyMetadata
from kimi_launch.kernels.common.spans import PrefillMetadata
from kimi_launch.kernels.dsa.store import KeyNorm
from kimi_launch.kernels.dsa.types import NO_CANDIDATE, IndexKeys, IndexQueries, Selection
from kimi_launch.kernels.mla.cache_rows import FP8
from kimi_launch.kernels.registry import dsa_sizes
from tests.kernels.tensors import DEVICE, assert_matches, ints, paged, randn, stale, strided

HEADS, DIM = 3, 20
# The model's dtype, the cache's, and the page size.
CACHES = [(torch.float32, torch.float32, 1), (torch.bfloat16, torch.bfloat16, 64), (torch.bfloat16, FP8, 12)]
caches = pytest.mark.parametrize(("dtype", "cache_dtype", "page_size"), CACHES, ids=["fp32", "bf16", "fp8"])


def whole(*shape, most=2):
    return torch.randint(-most, most + 1, shape, device=DEVICE).float()


def index_queries(tokens, dtype):
    weights = whole(tokens, HEADS)
    weights[::3] = -weights[::3].abs()  # Their best scores are 0 and -0.
    return IndexQueries(whole(tokens, HEADS, DIM).to(dtype), strided(weights.to(dtype)))


def cached(contexts, cache_dtype, page_size):
    pages, table = paged(contexts, page_size)
    if cache_dtype != FP8:
        return IndexKeys(pages.to(cache_dtype)), table
    scales = 2.0 ** whole(*pages.shape[:2], 1) + 0 * pages[..., :1]
    return IndexKeys((pages / scales).to(FP8), scales), table


def best_positions(queries, token, keys, top_k):
    scores = queries.weights[token].double() @ (queries.query[token].double() @ keys.double().T).relu()
    scores = scores.nan_to_num(torch.inf).tolist()
    return sorted(sorted(range(len(keys)), key=lambda position: (-scores[position], position))[:top_k])


def assert_chose(selection, token, positions, pages, page_size):
    rows = [pages[position // page_size] * page_size + position % page_size for position in positions]
    assert selection.counts[token] == len(rows)
    assert selection.rows[token].tolist() == rows + [0] * (selection.rows.shape[1] - len(rows))


@caches
def test_keys_are_normalised_and_cached(kernels, dtype, cache_dtype, page_size):
    keys, slots = strided(randn(7, DIM, dtype=dtype) + 3), torch.randperm(9 * page_size, device=DEVICE)[:7]
    norm = KeyNorm(randn(DIM, dtype=dtype), randn(DIM, dtype=dtype), 0.01)
    scales = stale(9, page_size, 1) if cache_dtype == FP8 else None
    cache = IndexKeys(stale(9, page_size, DIM).to(cache_dtype), scales)
    kernels.indexer_store(keys, norm, cache, slots)

    centred = keys.double() - keys.double().mean(1, keepdim=True)
    expected = centred / (centred.square().mean(1, keepdim=True) + norm.eps).sqrt() * norm.weight + norm.bias
    rows = cache.pages.float().flatten(0, 1)
    assert (~rows.isnan()).sum() == keys.numel()
    if scales is None:
        assert_matches(rows[slots], expected, dtype)
    else:
        powers = 2 ** (expected.abs().amax(1, keepdim=True) / 448).log2().ceil()
        assert torch.equal(scales.flatten(0, 1)[slots], powers.float())
        assert torch.equal(rows[slots], (expected / powers).to(FP8).float())


@caches
def test_a_prefill_chooses_the_best_positions(kernels, dtype, cache_dtype, page_size, monkeypatch):
    monkeypatch.setattr(dsa_sizes, "MAX_INDEX_SCORES", 1000)  # A slice ends inside the second span.
    spans, top_k = PrefillMetadata((7, 4, 1), (0, 297, 4), DEVICE), 5
    contexts = [whole(length, DIM) for length in (7, 301, 5)]
    contexts[1][200] = torch.nan
    queries, (keys, table) = index_queries(12, dtype), cached(contexts, cache_dtype, page_size)
    selection = kernels.indexer_prefill(queries, keys, table, spans, top_k)
    for span, (start, prefix_len) in enumerate(zip(spans.starts, spans.prefix_lens, strict=True)):
        for token, length in enumerate(range(prefix_len + 1, len(contexts[span]) + 1), start):
            positions = best_positions(queries, token, contexts[span][:length], top_k)
            assert_chose(selection, token, positions, table[span].tolist(), page_size)


@caches
def test_decodes_and_runs_choose_the_best_positions(kernels, dtype, cache_dtype, page_size, monkeypatch):
    """The BF16 steps have two runs, an empty one, a row in none and two decodes. A slice ends inside a run."""
    monkeypatch.setattr(dsa_sizes, "MAX_INDEX_SCORES", 1700)
    sequences, lengths, top_k = [0, 0, 0, 1, 1, 1, 2, 2, 3], [5, 6, 7, 271, 272, 273, 1, 0, 130], 6
    runs = VerifyMetadata(ints([[1, 2, 0], [0, 3, 0], [3, 3, 0]]), 7, 3) if dtype == torch.bfloat16 else None
    contexts = [whole(length, DIM) for length in (7, 273, 1, 130)]
    contexts[1][272] = torch.nan  # It is the best for the last draft, and no other may see it.
    queries, (keys, table) = index_queries(len(lengths), dtype), cached(contexts, cache_dtype, page_size)
    selection, packed = kernels.indexer_decode(queries, keys, table[sequences], ints(lengths), top_k, None, runs)
    for token, (sequence, length) in enumerate(zip(sequences, lengths, strict=True)):
        positions = best_positions(queries, token, contexts[sequence][:length], top_k)
        assert_chose(selection, token, positions, table[sequence].tolist(), page_size)
        assert (~packed[token, : len(positions)] & 0xFFFFFFFF).tolist() == positions
        assert (packed[token, len(positions) :] == NO_CANDIDATE).all()


def test_a_wide_table_changes_no_choice(kernels, monkeypatch):
    """Its width makes three slices, of which the first has room for these lengths."""
    monkeypatch.setattr(dsa_sizes, "MAX_INDEX_SCORES", 2 * 4096)
    context, queries, lengths = whole(40, DIM), index_queries(5, torch.float32), [40, 3, 17, 0, 33]
    keys, table = cached([context], torch.float32, 64)
    selection, _ = kernels.indexer_decode(queries, keys, table[:, :1].repeat(5, 64), ints(lengths), 4)
    for token, length in enumerate(lengths):
        assert_chose(selection, token, best_positions(queries, token, context[:length], 4), table[0].tolist(), 64)


def test_the_real_top_k_tells_neighbouring_floats_apart(kernels):
    """The groups and the chosen positions both take several tiles, and every digit of a score counts."""
    keys, top_k = torch.zeros(2, 4200, 1, device=DEVICE), 2048
    keys[1] = 1 + whole(4200, 1, most=300) * 2.0**-23
    queries = IndexQueries(torch.ones(1, 1, 1, device=DEVICE), -torch.ones(1, 1, device=DEVICE))
    selection, _ = kernels.indexer_decode(queries, IndexKeys(keys), ints([[1, 1, 1]]), ints([8500]), top_k)
    assert_chose(selection, 0, best_positions(queries, 0, keys[1].repeat(3, 1)[:8500], top_k), [1, 1, 1], 4200)


def test_ranks_that_share_a_context_merge_their_candidates_into_its_best(kernels):
    owners, page_size, top_k, lengths = 3, 4, 7, [70, 41, 3, 0]
    context, queries = whole(72, DIM, most=1), index_queries(len(lengths), torch.float32)
    keys, table = cached([context], torch.float32, page_size)
    owner_of = torch.randperm(18) % owners
    found = []
    for owner in range(owners):
        entries = ints((owner_of == owner).nonzero()[:, 0]).repeat(len(lengths), 1)
        own = [int((owner_of.repeat_interleave(page_size)[:length] == owner).sum()) for length in lengths]
        found.append(kernels.indexer_decode(queries, keys, table[0][entries], ints(own), top_k, entries))
    for owner in range(owners):
        merged = kernels.indexer_merge(torch.stack([each.packed for each in found]), owner, found[owner].selection.rows)
        for token, length in enumerate(lengths):
            best = best_positions(queries, token, context[:length], top_k)
            own = [position for position in best if owner_of[position // page_size] == owner]
            assert_chose(merged, token, own, table[0].tolist(), page_size)


@caches
@pytest.mark.parametrize(("heads", "top_k"), [(18, 37), (3, 260)], ids=["whole", "in-parts"])
def test_attention_reads_only_the_chosen_rows(kernels, dtype, cache_dtype, page_size, heads, top_k):
    latent, width, counts, scale = 24, 34, [top_k, 0, 2], 0.3
    row_scale = torch.tensor([0.5], device=DEVICE) if cache_dtype == FP8 else None
    query, pool = strided(randn(len(counts), heads, width, dtype=dtype)), stale(384, width)
    rows = torch.zeros(len(counts), top_k, dtype=torch.int32, device=DEVICE)
    for own, count in zip(rows, counts, strict=True):
        own[:count] = torch.randperm(len(pool) - 1)[:count] + 1
        pool[own[:count]] = randn(count, width)
    pages = pool.to(cache_dtype).view(-1, page_size, width)
    out, lse = kernels.sparse_mla(query, pages, Selection(rows, ints(counts)), latent, scale, row_scale)

    assert (out.dtype, lse.dtype) == (dtype, torch.float32)
    for token, count in enumerate(counts):
        chosen = pages.double().flatten(0, 1)[rows[token, :count]] * (1 if row_scale is None else row_scale)
        scores = query[token].double() @ chosen.T * scale
        assert_matches(out[token], scores.softmax(1) @ chosen[:, :latent], dtype)
        torch.testing.assert_close(lse[token].double(), scores.logsumexp(1), rtol=0, atol=1e-4)


def test_slices_hold_every_token_within_the_limit():
    spans = [(100, 2**20 - 100), (8000, 0), (3, 2**27)]
    slices = list(dsa_sizes.score_slices(spans))
    assert [each[:2] for each in slices] == [(0, 64), (64, 64), (128, 7972), (8100, 1), (8101, 1), (8102, 1)]
    assert [each.positions for each in slices[:4]] == [2**20, 2**20, 8000, 2**27 + 16]
