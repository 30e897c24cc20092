import pytest
import torch

from kimi_launch.kernels.mla.cache_rows import FP8, gather_rows, store_rows
from tests.kernels.tensors import DEVICE, assert_unchanged, ints, randn, stale
from tests.support.reference import nearest_fp8


@pytest.mark.parametrize("row_scale", [1.0, 0.003, 70.0])
def test_rows_are_scaled_rounded_and_put_in_their_places(dtype, row_scale):
    pages, rows = stale(3, 4, 50).to(FP8), randn(3, 50, dtype=dtype)
    indices, scale = ints([9, 2, 4]).long(), torch.tensor([row_scale], device=DEVICE)

    store_rows(pages, indices, rows, scale)

    expected = stale(12, 50)
    expected[indices] = nearest_fp8(rows.float() / scale).float()
    assert_unchanged(pages.float().flatten(0, 1), expected)
    assert_unchanged(gather_rows(pages, ints([2, 0]), dtype).float(), torch.cat([expected[8:], expected[:4]]))


def test_large_values_saturate_and_nan_is_not_hidden(dtype):
    pages = torch.zeros(1, 1, 6, device=DEVICE).to(FP8)
    rows = torch.tensor([[224, 240, -1e30, torch.inf, -torch.inf, torch.nan]], dtype=dtype, device=DEVICE)
    store_rows(pages, ints([0]).long(), rows, torch.tensor([0.5], device=DEVICE))
    assert_unchanged(pages.float().flatten().cpu(), torch.tensor([448, 448, -448, 448, -448, torch.nan]))


def test_other_pages_hold_rows_as_they_are(dtype):
    pages, rows = stale(2, 2, 8, dtype=dtype), randn(2, 8, dtype=dtype, scale=1000.0)
    store_rows(pages, ints([2, 3]).long(), rows)
    assert_unchanged(pages[1], rows)
    assert pages[0].isnan().all()
