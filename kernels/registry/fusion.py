"""These rules shape the kernels of small steps. They need no torch, so the cost model reads them too."""

# With up to so many rows, a kernel's programs each repeat some small work, from L2, that would else be a launch.
MAX_FUSED_ROWS = 15
_VECTOR_VALUES = 16


def own_inputs(width: int, ranks: int, rank: int) -> range:
    """Returns a rank's slice for `sliced_linear`. Slices are aligned for vector loads, so the last may be empty."""
    share = -(-width // (ranks * _VECTOR_VALUES)) * _VECTOR_VALUES
    return range(min(rank * share, width), min((rank + 1) * share, width))
