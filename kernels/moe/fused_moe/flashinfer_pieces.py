"""FlashInfer's experts take a bounded number of tokens at a time, and only contiguous tensors."""

from collections.abc import Callable

from torch import Tensor

ALIGNMENT = 16  # bytes, of the tokens and the result


def in_pieces(
    launch: Callable[[Tensor, Tensor, Tensor, Tensor], object],
    most_tokens: int,
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    out: Tensor | None,
) -> Tensor:
    """Calls `launch(x, expert_ids, weights, out)` on even pieces of the rows, and returns the whole result."""
    out = x.new_empty(x.shape) if out is None else out
    if len(x) == 0:
        return out
    count = -(-len(x) // most_tokens)
    pieces = zip(*(part.tensor_split(count) for part in (x, expert_ids, weights, out)), strict=True)
    for rows, own_ids, own_weights, sums in pieces:
        target = sums if _is_plain(sums) else sums.new_empty(sums.shape)
        plain = rows if _is_plain(rows) else rows.new_empty(rows.shape).copy_(rows)
        launch(plain, own_ids.contiguous(), own_weights.contiguous(), target)
        if target is not sums:
            sums.copy_(target)
    return out


def _is_plain(rows: Tensor) -> bool:
    return rows.is_contiguous() and rows.data_ptr() % ALIGNMENT == 0
