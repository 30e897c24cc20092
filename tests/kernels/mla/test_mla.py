import pytest
import torch

from kimi_launch.kernels.common.runs import VerifyMetadata
from kimi_launch.kernels.common.spans import PrefillMetadata
from kimi_launch.kernels.mla.cache_rows import FP8
from kimi_launch.kernels.mla.prefill.triton_rounds import NOWHERE, plan_rounds
from kimi_launch.kernels.registry import mla_prefill_plan
from kimi_launch.kernels.registry.support import MLA_PREFILL_ROWS
from tests.kernels import reference
from tests.kernels.tensors import DEVICE, assert_matches, ints, paged, randn, strided
from tests.support.reference import nearest_fp8

# With the first a tenth of the values saturate, and with the second half are subnormal.
ROW_SCALES = [0.0037, 41.0]


def cached(lengths, width, dtype, tokens_per_block, row_scale):
    """Each sequence's rows as attention should see them, then the pages, their table and their scale."""
    if row_scale is None:
        sequences = [randn(length, width, dtype=dtype) for length in lengths]
        return sequences, *paged(sequences, tokens_per_block), None
    scale = torch.tensor([row_scale], device=DEVICE)
    held = [nearest_fp8(randn(length, width) / scale) for length in lengths]
    pages, table = paged(held, tokens_per_block)
    return [rows * scale for rows in held], pages.to(FP8), table, scale  # stale rows stay NaN


def check_prefill(
    kernels, dtype, spans, heads, tokens_per_block, nope=24, rope=12, value=20, latent=40, row_scale=None
):
    totals = [prefix_len + length for prefix_len, length in zip(spans.prefix_lens, spans.lengths, strict=True)]
    sequences, pages, table, row_scale = cached(totals, latent + rope, dtype, tokens_per_block, row_scale)
    query = strided(randn(sum(spans.lengths), heads, nope + rope, dtype=dtype))
    kv_up = randn(heads, nope + value, latent, dtype=dtype, scale=latent**-0.5)
    scale = (nope + rope) ** -0.5

    out = kernels.mla_prefill(query, kv_up, pages, table, spans, scale, row_scale)

    assert out.dtype == dtype
    for own, queries, rows in zip(out.split(spans.lengths), query.split(spans.lengths), sequences, strict=True):
        assert_matches(own, reference.mla_prefill(queries, kv_up, rows, scale), dtype)


@pytest.mark.parametrize(("heads", "tokens_per_block"), [(3, 1), (6, 48)])
def test_prefill_of_ragged_spans(kernels, dtype, heads, tokens_per_block):
    check_prefill(kernels, dtype, PrefillMetadata((140, 1, 9), (0, 127, 70), DEVICE), heads, tokens_per_block)


@pytest.mark.parametrize("heads", [12, 96])
def test_prefill_takes_any_head_count(kernels, heads):
    check_prefill(kernels, torch.float32, PrefillMetadata((7,), (11,), DEVICE), heads, tokens_per_block=5, rope=8)


def test_prefill_at_full_width(kernels, dtype):
    spans = PrefillMetadata((40,), (70,), DEVICE)
    check_prefill(kernels, dtype, spans, heads=1, tokens_per_block=64, nope=128, rope=64, value=128, latent=512)


@pytest.mark.parametrize("row_scale", ROW_SCALES)
def test_prefill_of_fp8_rows(kernels, dtype, row_scale):
    check_prefill(
        kernels, dtype, PrefillMetadata((20, 1), (0, 70), DEVICE), heads=3, tokens_per_block=16, row_scale=row_scale
    )


@pytest.mark.parametrize(("capacity", "row_scale"), [(50, None), (128, None), (128, 0.3)])
def test_prefill_over_several_rounds(kernels, dtype, capacity, row_scale, monkeypatch):
    monkeypatch.setattr("kimi_launch.kernels.mla.prefill.triton_impl.MLA_PREFILL_ROWS", capacity)
    monkeypatch.setattr("kimi_launch.kernels.mla.prefill.torch_impl.TORCH_PREFILL_ROWS", capacity)
    spans = PrefillMetadata((3, 150, 2, 20), (0, 75, 0, 130), DEVICE)
    check_prefill(kernels, dtype, spans, heads=2, tokens_per_block=16, row_scale=row_scale)


def test_prefill_with_a_split_context(kernels, monkeypatch):
    """One round ends among the first span's own rows. The next finishes that span whole, and another in parts."""
    monkeypatch.setattr("kimi_launch.kernels.mla.prefill.triton_impl.MLA_PREFILL_ROWS", 520)
    monkeypatch.setattr(mla_prefill_plan, "UNSPLIT_ROWS", 0)
    monkeypatch.setattr(mla_prefill_plan, "MIN_PART_ROWS", 128)
    spans = PrefillMetadata((9, 5), (1035, 410), DEVICE)
    merges = [each.merges[:, 3:].tolist() for each in plan_rounds(spans, 520, 128, 2, 148)]
    assert merges == [[[4, 0]], [[4, 0]], [[3, NOWHERE]]]
    check_prefill(kernels, torch.float32, spans, heads=2, tokens_per_block=16, row_scale=0.3)


@pytest.mark.parametrize(("dtype", "row_scale"), [(torch.float32, 0.3), (torch.bfloat16, None)])
def test_prefill_of_short_spans_in_the_latent_space(kernels, dtype, row_scale, monkeypatch):
    monkeypatch.setattr(mla_prefill_plan, "MIN_LATENT_PREFIX", 50)
    sizes = (3, 0), (9, 60), (1, 50), (33, 50)
    assert [is_latent for _, is_latent in mla_prefill_plan.groups(sizes)] == [False, True, True, False]
    spans = PrefillMetadata(*zip(*sizes, strict=True), DEVICE)
    check_prefill(kernels, dtype, spans, heads=2, tokens_per_block=16, row_scale=row_scale)


@pytest.mark.parametrize("heads", [3, 6, 96])
@pytest.mark.parametrize("tokens", [33, 128, 512, 1500, 8192])
def test_a_split_fills_the_gpu_within_its_allowance(heads, tokens):
    (first, *_) = plan_rounds(PrefillMetadata((tokens,), (100_000,), DEVICE), MLA_PREFILL_ROWS, 128, heads, 148)
    assert len(first.tiles) * heads >= min(148, mla_prefill_plan.MAX_PARTS * heads)
    assert (first.partial_rows - tokens) * heads <= mla_prefill_plan.PARTS_PER_SM * 148 * 128


@pytest.mark.parametrize(
    ("heads", "latent", "rope", "tokens_per_block", "lengths", "row_scale"),
    [
        (6, 512, 64, 64, (300, 64), None),
        (12, 40, 8, 5, (1, 0, 257, 33), None),
        (96, 24, 12, 1, (70,), None),
        (3, 40, 12, 48, (2400, 5), None),
        (6, 512, 64, 64, (70,), 0.3),
        *((12, 40, 8, 5, (1, 0, 257, 33), row_scale) for row_scale in ROW_SCALES),
    ],
)
def test_decode(kernels, dtype, heads, latent, rope, tokens_per_block, lengths, row_scale, monkeypatch):
    monkeypatch.setattr("kimi_launch.kernels.mla.decode.torch_impl.SPLIT_ROWS", 512)
    sequences, pages, table, row_scale = cached(lengths, latent + rope, dtype, tokens_per_block, row_scale)
    query = randn(heads, len(lengths), latent + rope, dtype=dtype).transpose(0, 1)
    scale = 2 * (latent + rope) ** -0.5

    out, lse = kernels.mla_decode(query, pages, table, ints(lengths), latent, scale, row_scale)

    assert (out.dtype, lse.dtype) == (dtype, torch.float32)
    for index, rows in enumerate(sequences):
        if len(rows):
            expected, expected_lse = reference.mla_decode(query[index], rows, latent, scale)
            assert_matches(out[index], expected, dtype)
            assert_matches(lse[index], expected_lse, dtype)
        else:
            assert (out[index] == 0).all()
            assert (lse[index] == -torch.inf).all()


@pytest.mark.parametrize(
    ("heads", "latent", "rope", "tokens_per_block", "row_scale"), [(6, 512, 64, 64, None), (5, 40, 8, 5, 0.3)]
)
def test_runs_among_other_rows(kernels, dtype, heads, latent, rope, tokens_per_block, row_scale):
    """Under DCP a run's lengths may stand still, or begin at 0. A graph adds an empty run, and a row of no run."""
    lengths = [range(290, 301), (0, 0, 1, 2), (7, 7), (1,), (33,)]
    sequences, pages, table, row_scale = cached(
        [each[-1] for each in lengths], latent + rope, dtype, tokens_per_block, row_scale
    )
    of_row, seq_lens = zip(*((index, length) for index, each in enumerate(lengths) for length in each), strict=True)
    runs = VerifyMetadata(ints([[1, 2, 3, 0], [0, 11, 15, 17], [11, 4, 2, 0]]), tokens=18, longest=12)
    query, scale = randn(heads, len(seq_lens), latent + rope, dtype=dtype).transpose(0, 1), 2 * (latent + rope) ** -0.5

    out, lse = kernels.mla_decode(query, pages, table[list(of_row)], ints(seq_lens), latent, scale, row_scale, runs)

    for row, (index, length) in enumerate(zip(of_row, seq_lens, strict=True)):
        if length:
            expected, expected_lse = reference.mla_decode(query[row], sequences[index][:length], latent, scale)
            assert_matches(out[row], expected, dtype)
            assert_matches(lse[row], expected_lse, dtype)
        else:
            assert (out[row] == 0).all()
            assert (lse[row] == -torch.inf).all()


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # the interpreter's NumPy
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
@pytest.mark.parametrize("column", [0, 47], ids=["latent", "rope"])
def test_a_broken_row_of_a_run_shows_to_its_own_token_and_to_no_earlier_one(kernels, column, fault):
    (rows,), pages, table, _ = cached([9], 48, torch.float32, 4, None)
    query, lengths = randn(3, 6, 48).abs(), [7, 8, 9]  # positive, or a score of -inf could hide the row
    pages[table[0, 2], 0, column] = fault

    out, _ = kernels.mla_decode(
        query, pages, table.repeat(3, 1), ints(lengths), 40, 0.2, None, VerifyMetadata.of([1], [3], DEVICE)
    )

    for index, length in enumerate(lengths[:2]):
        assert_matches(out[index], reference.mla_decode(query[index], rows[:length], 40, 0.2)[0], torch.float32)
    assert not out[2].isfinite().all()
