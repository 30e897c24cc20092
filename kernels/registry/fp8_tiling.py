"""This module says how the FP8 product is tiled and split. It needs no torch, so the cost model reads it too."""

from typing import NamedTuple

WANTED_PROGRAMS = 2 * 148  # two on each of a B200's SMs
MAX_PARTS = 8
MIN_PART_INPUTS = 1024  # a shorter part saves less time than the second launch takes


class Fp8Tiling(NamedTuple):
    """A tiling gives the sides of the FP8 product's tiles, and its launch options."""

    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    overlap: int  # 1: a product may still be running while the next weights are widened


def default_tiling(rows: int, *, fp32: bool, ample_shared_memory: bool) -> Fp8Tiling:
    """Few rows are bound by reading the weights, and many by multiplying them."""
    if fp32:
        return Fp8Tiling(rows=16, outputs=64, inputs=32, warps=4, stages=2, overlap=1)
    if rows <= 16:
        return Fp8Tiling(rows=16, outputs=64, inputs=256, warps=4, stages=3, overlap=1)
    if rows <= 64:
        return Fp8Tiling(rows=64, outputs=128, inputs=128, warps=8, stages=3, overlap=1)
    # Widening a tile of weights costs the same for any number of rows.
    tall = rows > 1024 and ample_shared_memory
    return Fp8Tiling(rows=256 if tall else 128, outputs=128, inputs=64, warps=8, stages=4, overlap=1)


def _wanted_programs(rows: int, fp32: bool) -> int:
    """Returns the programs that one block of rows should come to, or 0 if the rows alone occupy a GPU."""
    if fp32:
        return WANTED_PROGRAMS if rows <= 16 else 0
    if rows <= 64:
        return WANTED_PROGRAMS
    return WANTED_PROGRAMS // 2 if rows <= 512 else 0


def inputs_a_part(tiling: Fp8Tiling, rows: int, outputs: int, inputs: int, *, fp32: bool) -> int:
    """Returns the inputs that one program sums. If that is not all of them, a second launch adds the parts."""
    wanted = _wanted_programs(rows, fp32) // -(-outputs // tiling.outputs)
    most_parts = max(min(wanted, inputs // MIN_PART_INPUTS, MAX_PARTS), 1)
    return -(-inputs // (most_parts * tiling.inputs)) * tiling.inputs
