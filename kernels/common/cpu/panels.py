"""On an x86 CPU, large BF16 matrices are re-ordered in place, so that a decode step reads them at memory speed.

The library's products of a few rows repack the weight on every call. `embedding_bag` does not: it adds up weighted
rows of a table in FP32, prefetching as it goes, and that is a product if the table is the transposed matrix. A sum
must fit the vector registers, so the matrix is cut into *panels* of about a hundred outputs, each [in, width] and
contiguous. Many rows go to the library, widened to FP32 first if the CPU has no BF16 instructions.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from kimi_launch.kernels.common.cpu.memory import keep_freed_memory, use_huge_pages


def has_bf16_instructions() -> bool:
    """Returns whether the CPU has them. oneDNN alone would say yes on any AVX-512 one, where it emulates them."""
    emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return not emulated and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


CPU_HAS_BF16 = has_bf16_instructions()
SUMMED_ROWS = 5 if CPU_HAS_BF16 else 8  # up to which reading a panel once for each row is quicker than repacking it

_VECTORS = torch.backends.cpu.get_cpu_capability()
_CPU_SUITS = _VECTORS in ("AVX2", "AVX512")
_FEWEST_VALUES = 2**16
_WIDTHS = range(64, 449)  # 28 registers of 16 sums; AVX2 takes a wide panel in several passes
_BEST_WIDTH = 128 if _VECTORS == "AVX512" else 64
_BATCHED_ROWS = 192  # up to which one call for all panels is worth a copy of the input for each
_WIDENED_VALUES = 2**19  # for each thread at a time, so that the FP32 copy is used while it is in the cache


def panel_width(weight: Tensor) -> int | None:
    """Returns the best width of panel for [..., out, in], or None if it is better left as it is."""
    outputs, inputs = weight.shape[-2:]
    suits = _CPU_SUITS and weight.is_cpu and weight.dtype == torch.bfloat16 and weight.is_contiguous()
    if not suits or outputs * inputs < _FEWEST_VALUES:
        return None
    threads = torch.get_num_threads()

    def cost(width: int) -> tuple[float, bool, int]:
        count = outputs // width
        return round(-(-count // threads) / count, 1), width % 16 > 0, abs(width - _BEST_WIDTH)

    return min((width for width in _WIDTHS if outputs % width == 0), key=cost, default=None)


def into_panels(weight: Tensor, width: int) -> Tensor:
    """Turns [..., out, in] itself into [..., panels, in, width], so that its other holders cannot mistake it."""
    *leading, outputs, inputs = weight.shape
    for panel in weight.view(-1, width, inputs):
        panel.view(inputs, width).copy_(panel.T.contiguous())
    use_huge_pages(weight)
    keep_freed_memory()
    return weight.resize_(*leading, outputs // width, inputs, width)


def product(x: Tensor, panels: Tensor, out: Tensor | None = None) -> Tensor:
    """Multiplies [rows, in] by one matrix's panels, and returns [rows, out]."""
    rows, (count, inputs, width) = x.shape[0], panels.shape
    if rows == 1 and out is None:
        copies = x.expand(count, inputs)
        return sum_rows(panels.view(-1, width), *_bags_of_matrix(count, 1, inputs), copies).view(1, -1)
    if rows > SUMMED_ROWS and not CPU_HAS_BF16:
        return product_fp32(x, panels).to(x.dtype) if out is None else out.copy_(product_fp32(x, panels))
    if rows > _BATCHED_ROWS:
        x, out = x.contiguous(), x.new_empty(rows, count * width) if out is None else out
        for panel, columns in zip(panels, out.split(width, dim=1), strict=True):
            torch.mm(x, panel, out=columns)
        return out
    copies = x.expand(count, rows, inputs)
    pieces = (summed_products if 0 < rows <= SUMMED_ROWS else torch.bmm)(copies, panels).transpose(0, 1)
    if out is None:
        return pieces.flatten(1)
    out.view(rows, count, width).copy_(pieces)
    return out


def product_fp32(x: Tensor, panels: Tensor) -> Tensor:
    """Returns the same product unrounded, which the CPU's BF16 routines cannot."""
    rows, (count, inputs, width) = x.shape[0], panels.shape
    step = torch.get_num_threads() * max(1, _WIDENED_VALUES // (inputs * width))
    x = x.float()
    if rows > _BATCHED_ROWS:
        return _long_product(x, panels, step)
    widened, pieces = x.new_empty(min(step, count), inputs, width), []
    copies = x.expand(len(widened), rows, inputs).contiguous()
    for some in panels.split(step):
        if (size := some.shape[0]) < widened.shape[0]:
            copies, widened = copies[:size], widened[:size]
        pieces.append((summed_products if 0 < rows <= SUMMED_ROWS else torch.bmm)(copies, widened.copy_(some)))
    return torch.cat(pieces).transpose(0, 1).flatten(1)


def _long_product(x: Tensor, panels: Tensor, step: int) -> Tensor:
    """Multiplies FP32 rows by `step` panels side by side, since the library repacks the rows for each call."""
    count, inputs, width = panels.shape
    out, widened = x.new_empty(x.shape[0], count * width), x.new_empty(min(step, count) * inputs * width)
    for some, columns in zip(panels.split(step), out.split(step * width, dim=1), strict=True):
        matrix = widened[: some.numel()].view(inputs, -1, width).copy_(some.transpose(0, 1))
        torch.mm(x, matrix.flatten(1), out=columns)
    return out


def chosen_products(x: Tensor, panels: Tensor, matrix_of_row: np.ndarray) -> Tensor:
    """Multiplies each row by its own matrix of [matrices, panels, in, width], in one call. A lone row serves all."""
    rows, (_, count, inputs, width) = len(matrix_of_row), panels.shape
    table_rows = _table_rows(panels.shape[0], count * inputs)[matrix_of_row].ravel()
    copies = x.unsqueeze(1).expand(rows, count, inputs)
    sums = sum_rows(panels.view(-1, width), torch.from_numpy(table_rows), _bag_bounds(rows * count, inputs), copies)
    return sums.view(rows, -1)


def summed_products(x: Tensor, matrices: Tensor) -> Tensor:
    """Computes `bmm` on a CPU, for a few rows."""
    (count, rows, inputs), width = x.shape, matrices.shape[2]
    return sum_rows(matrices.view(-1, width), *_bags_of_matrix(count, rows, inputs), x).view(count, rows, width)


def sum_rows(table: Tensor, table_rows: Tensor, bounds: Tensor, weights: Tensor) -> Tensor:
    """Returns, for each run between `bounds`, the weighted sum of those rows of the table."""
    return torch.embedding_bag(table, table_rows, bounds, False, 0, False, weights.contiguous().view(-1), True)[0]


@lru_cache(maxsize=256)
def _bags_of_matrix(count: int, rows: int, inputs: int) -> tuple[Tensor, Tensor]:
    """A panel serves all rows in turn, while it is in the cache."""
    return torch.from_numpy(_table_rows(count, inputs).repeat(rows, axis=0).ravel()), _bag_bounds(count * rows, inputs)


@lru_cache(maxsize=32)
def _table_rows(groups: int, size: int) -> np.ndarray:
    return np.arange(groups * size, dtype=np.int32).reshape(groups, size)


@lru_cache(maxsize=1024)
def _bag_bounds(bags: int, size: int) -> Tensor:
    return torch.arange(0, (bags + 1) * size, size, dtype=torch.int32)
