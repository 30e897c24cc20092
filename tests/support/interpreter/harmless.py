"""The races that our kernels have on purpose."""

from kimi_launch.workers.spec.memory.kv_cache import RESERVED

# Padding and warm-up all use the reserved slot and page, whose contents no answer depends on.
# For each kernel, these are the pools that it writes, with the axis of their slots or pages.
POOLS = {
    "indexer_store._store_kernel": {"pages_ptr": 0, "scales_ptr": 0},
    "kda_decode._decode_kernel": {"window_ptr": 0, "state_ptr": 0},
    "kda_prefill._recurrence_kernel": {"state_ptr": 0},
    "kda_replay._replay_kernel": {"window_ptr": 1, "state_ptr": 1},
    "mla_store._store_kernel": {"pages_ptr": 0},
    "short_conv._conv_kernel": {"window_ptr": 0},
    "short_conv._slide_window_kernel": {"window_ptr": 0},
}


def is_harmless(kernel, earlier, later, addresses):
    argument = earlier.argument
    if later.argument is not argument:
        return False
    if kernel == "mla_decode._hide_stale_rows_kernel" and argument.name == "bits_ptr":
        # A draft's tokens share a page. Each program zeroes what is not finite, unless another has just done so.
        return earlier.program != later.program and not any(
            access.stored.any() for access in (earlier, later) if access.stored is not None
        )
    axis = POOLS.get(kernel, {}).get(argument.name)
    return axis is not None and (_indices(argument, axis, addresses) == RESERVED).all()


def _indices(argument, axis, addresses):
    offsets = (addresses - argument.start) // argument.tensor.element_size()
    for stride in argument.tensor.stride()[:axis]:
        offsets %= stride
    return offsets // argument.tensor.stride(axis)
