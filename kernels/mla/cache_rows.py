"""These functions write and read the rows of MLA pages, which hold either `x` itself or `x / row_scale` in FP8."""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max  # 448; the format has no infinity, so a cast of anything larger may give NaN


def store_rows(pages: Tensor, slot_mapping: Tensor, rows: Tensor, row_scale: Tensor | None = None) -> None:
    """Puts `rows` [tokens, width] at `slot_mapping`, int64 [tokens], each `page * page size + offset`."""
    if row_scale is not None:
        rows = rows.float() / row_scale
    if pages.dtype == FP8:
        rows = rows.clamp(-FP8_MAX, FP8_MAX)
    _indexable(pages).flatten(0, 1).index_copy_(0, slot_mapping, _indexable(rows.to(pages.dtype)))


def gather_rows(pages: Tensor, page_numbers: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a copy of these pages' rows, [rows, width], still divided by their scale. BF16 holds FP8 exactly."""
    return _indexable(pages).index_select(0, page_numbers).flatten(0, 1).view(pages.dtype).to(dtype)


def times_row_scale(x: Tensor, row_scale: Tensor | None) -> Tensor:
    """Scores and outputs are linear in the rows, so the scale is applied to queries and outputs, which are fewer."""
    return x if row_scale is None else x * row_scale


def _indexable(x: Tensor) -> Tensor:
    """Torch's indexing operators lack FP8 versions on some devices."""
    return x.view(torch.uint8) if x.dtype == FP8 else x
