"""Two versions of an operator agree if they differ by no more than rounding explains."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_launch.kernels.mla.cache_rows import FP8
from kimi_launch.workers.startup.self_check.allowed_differences import ComparedCall, keep_what_is_defined

# These bound `relative_error`, by the model's dtype or the tensor's. A wrong head, scale or state gives 0.2 to 2.
_TOLERANCES = {
    torch.float32: 5e-3,  # leaves room for TF32 products
    torch.bfloat16: 5e-2,  # 8 bits, rounded several times
    FP8: 0.15,  # 4 bits: two roundings of nearly one value may differ by an eighth
}
# These work in FP32 whatever the model's dtype is. A GPU's quick logarithm blurs the greatest noise.
_OPERATOR_TOLERANCES = {"route": 1e-4, "draw": 1e-2, "indexer_prefill": 1e-4, "indexer_decode": 1e-4}


class Difference(NamedTuple):
    """A difference is the error in one tensor of a call, beside what is allowed."""

    where: str  # the result, or an argument
    error: float
    tolerance: float

    @property
    def severity(self) -> float:
        return self.error / self.tolerance


def differences(operator: str, backend: str, call: ComparedCall, dtype: torch.dtype) -> Iterator[Difference]:
    """Yields the difference in each result and each argument, whether or not the operator should change it."""
    if (
        operator in ("mla_decode", "sparse_mla")
        and backend not in ("triton", "numba")
        and call.expected["pages"].dtype == FP8
    ):
        dtype = FP8  # FlashInfer rounds the queries too
    if operator == "experts" and call.given["fp8_activations"]:
        dtype = FP8  # so are the activations between the two products, and one near a tie may round either way
    tolerance = _OPERATOR_TOLERANCES.get(operator, _TOLERANCES[dtype])
    for name, expected in call.expected.items():
        actual = call.actual.get(name)
        if actual is None or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            yield Difference(f"the shape or dtype of {name}", math.inf, tolerance)
            return
    keep_what_is_defined(operator, call)
    for name, expected in call.expected.items():
        error = relative_error(call.actual[name], expected)
        is_rounded = expected.dtype == FP8 or expected.dtype == dtype == torch.bfloat16  # as is what `route` casts
        yield Difference(name, error, _TOLERANCES[expected.dtype] if is_rounded else tolerance)


def unrepeated(operator: str, first: ComparedCall, second: ComparedCall) -> str | None:
    """Returns the name of what two runs of a kernel left with different bits, where its contract defines them."""
    if all(_same_bits(tensor, second.actual[name]) for name, tensor in first.actual.items()):
        return None
    keep_what_is_defined(operator, first)
    keep_what_is_defined(operator, second)
    return next((name for name in first.expected if not _same_bits(first.actual[name], second.actual[name])), None)


def _same_bits(*tensors: Tensor) -> bool:
    return torch.equal(*(each.flatten().contiguous().view(torch.uint8) for each in tensors))


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Returns the worst row's distance, over its length or a typical row's if that is more. A row is the last axis.

    One wrong head among many thus counts in full, and so does one far-off entry of a long row.
    """
    if not expected.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else math.inf
    if _same_bits(actual, expected):
        return 0.0
    actual, expected = torch.atleast_2d(actual.float(), expected.float())
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    gap, expected = (actual - expected).masked_fill_(same, 0.0), expected.nan_to_num(0.0, 0.0, 0.0)
    if not gap.isfinite().all():
        return math.inf
    lengths, tiny = expected.norm(dim=-1), torch.finfo(torch.float32).tiny
    typical = lengths.square().mean().sqrt().clamp(min=tiny)
    by_row = (gap.norm(dim=-1) / lengths.maximum(typical)).max()
    return float(by_row.maximum(gap.abs().max() / expected.abs().max().clamp(min=tiny)))
