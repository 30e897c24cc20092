"""In the Numba version of KDA replay, a task takes one head of one layer through an order's tokens."""

from torch import Tensor

from kimi_launch.kernels.common.jit.language import WIDE, Pointer, copy, exp, load, load_wide, row, scratch, store
from kimi_launch.kernels.common.jit.launch import Kernel
from kimi_launch.kernels.common.jit.target import LANES
from kimi_launch.kernels.common.runs import Records


def kda_replay(window: Tensor, state: Tensor, records: Records, orders: Tensor) -> None:
    (layers, _, heads, dim, _), count = state.shape, orders.shape[1]
    sizes = count, window.shape[2], records.qkv.shape[2], heads, dim
    _kda_replay(layers * count * heads, window, state, *records, orders.contiguous(), *sizes)


@Kernel
def _kda_replay(
    task: int,
    windows: Pointer,
    states: Pointer,
    recorded_qkv: Pointer,
    recorded_steps: Pointer,
    orders: Pointer,
    count: int,
    history: int,
    longest: int,
    heads: int,
    dim: int,
) -> None:
    layer, order, own, width = task // heads // count, task // heads % count, task % heads * dim, heads * dim
    tokens, source, target = orders[order], row(orders, 1)[order], row(orders, 2)[order]
    for place in range(history):
        origin = row(windows, layer) + (source * history + place + tokens) * 3 * width
        if place + tokens >= history:
            origin = row(recorded_qkv, layer) + (source * longest + place + tokens - history) * 3 * width
        for part in range(3):
            at = part * width + own
            copy(origin + at, row(windows, layer) + (target * history + place) * 3 * width + at, dim)

    steps, decays = row(recorded_steps, layer) + source * longest * 3 * width + own, scratch(tokens, dim)
    for token in range(tokens):
        for at in range(0, dim, LANES):
            store(row(decays, token) + at, exp(load(steps + (3 * token + 1) * width + at, dim - at)), LANES)
    for index in range(dim):
        for at in range(0, dim, WIDE):
            memory = load_wide(row(states, layer) + (source * width + own + index) * dim + at, dim - at)
            for token in range(tokens):
                written = load_wide(steps + (3 * token + 2) * width + at, dim - at)
                memory = memory * row(decays, token)[index] + written * steps[3 * token * width + index]
            store(row(states, layer) + (target * width + own + index) * dim + at, memory, dim - at)
