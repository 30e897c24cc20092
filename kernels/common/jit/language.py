"""Kernels are written with these pointers and vectors, since Numba's own loops over arrays vectorise poorly.

A function without a body is a primitive, which only compiled code can call. `lower_vectors` generates its LLVM IR.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from kimi_launch.kernels.common.jit.target import LANES

Function = TypeVar("Function", bound=Callable[..., Any])

WIDE = 4 * LANES  # values in a wide vector, whose four parts keep a chain of dependent operations busy
SUBROUTINES: list[Callable[..., Any]] = []


class Pointer(Protocol):
    """A tensor reaches a kernel as a pointer, which knows its dtype and the stride of its first axis."""

    def __add__(self, elements: int) -> "Pointer": ...
    def __getitem__(self, index: int) -> Any: ...
    def __setitem__(self, index: int, value: float) -> None: ...


class Vector(Protocol):
    """A vector holds `LANES` or `WIDE` FP32 values. A number beside it applies to all of them."""

    def __add__(self, other: "Vector | float") -> "Vector": ...
    def __sub__(self, other: "Vector | float") -> "Vector": ...
    def __mul__(self, other: "Vector | float") -> "Vector": ...
    def __truediv__(self, other: "Vector | float") -> "Vector": ...


def subroutine(function: Function) -> Function:
    """Marks a function that kernels call."""
    SUBROUTINES.append(function)
    return function


def given(pointer: Pointer) -> bool:
    """Returns whether the pointer is not null, which that of `launch.optional(None, ...)` is."""


def row(pointer: Pointer, index: int) -> Pointer:
    """Advances along the first axis."""


def with_stride(pointer: Pointer, stride: int) -> Pointer:
    """Returns the same address, with rows that lie so many elements apart."""


def scratch(rows: int, width: int) -> Pointer:
    """Returns FP32 rows on the thread's stack, which last until the caller returns. Each is padded to `WIDE`."""


def scratch_like(like: Pointer, rows: int, width: int) -> Pointer:
    """Does what `scratch` does, in another pointer's dtype."""


def load(pointer: Pointer, count: int) -> Vector:
    """Reads up to `count` values, and widens them. The other lanes are zero, and their memory is not touched."""


def load_wide(pointer: Pointer, count: int) -> Vector:
    """Does what `load` does, for a wide vector."""


def store(pointer: Pointer, values: Vector, count: int) -> None:
    """Rounds up to `count` values to the pointer's dtype, and writes them."""


def move(source: Pointer, target: Pointer, count: int) -> bool:
    """Copies values if the two have one dtype, and returns whether they do."""


def full(value: float) -> Vector:
    """Returns a vector with that value in every lane."""


def full_wide(value: float) -> Vector:
    """Does what `full` does, for a wide vector."""


def first_lanes(values: Vector, count: int, fill: float) -> Vector:
    """Keeps `count` lanes, and fills the others."""


def maximum(values: Vector, others: Vector | float) -> Vector:
    """Returns the greater in each lane. A NaN among `values` stays."""


def minimum(values: Vector, others: Vector | float) -> Vector:
    """Returns the lesser in each lane. A NaN among `values` stays."""


def total(values: Vector) -> float:
    """Returns the sum of the lanes."""


def peak(values: Vector) -> float:
    """Returns the greatest lane. It may pass over a NaN."""


def reciprocal(values: Vector) -> Vector:
    """Returns 1 / x."""


def exp(values: Vector) -> Vector:
    """Returns e^x, which is 0 from -87.7 down and infinite from 88.4 up."""


def expm1(values: Vector) -> Vector:
    """Returns e^x - 1 for x below 88, which is accurate near 0 too."""


def float_bits(value: float) -> int:
    """Returns the bits of the value in FP32, as a signed integer."""


def leading_zeros(value: int) -> int:
    """Counts those of a 64-bit integer."""


def run_launch(address: int) -> None:
    """Takes tasks of the launch at that address until none is left, and then waits until all of them have ended."""


@subroutine
def cdiv(count: int, size: int) -> int:
    return (count + size - 1) // size


@subroutine
def copy(source: Pointer, target: Pointer, count: int) -> None:
    if not move(source, target, count):
        for at in range(0, count, LANES):
            store(target + at, load(source + at, count - at), count - at)


@subroutine
def clear(target: Pointer, count: int) -> None:
    for at in range(0, count, LANES):
        store(target + at, full(0.0), count - at)


@subroutine
def sum_of_squares(values: Pointer, count: int) -> float:
    sums = full(0.0)
    for at in range(0, count, LANES):
        some = load(values + at, count - at)
        sums = sums + some * some
    return total(sums)


@subroutine
def sigmoid(x: Vector) -> Vector:
    return reciprocal(exp(x * -1.0) + 1.0)


@subroutine
def tanh(x: Vector) -> Vector:
    grown = expm1(minimum(x, 20.0) * 2.0)
    return grown / (grown + 2.0)


@subroutine
def softplus(x: Vector) -> Vector:
    """Adds log(1 + t) to max(x, 0), where t = e^-|x|. That logarithm is 2 atanh(t / (2 + t)), a quick series."""
    small = exp(minimum(x, x * -1.0))
    ratio, series = small / (small + 2.0), full(0.0)
    for power in range(15, 0, -2):
        series = series * (ratio * ratio) + 2.0 / power
    return maximum(x, 0.0) + series * ratio
