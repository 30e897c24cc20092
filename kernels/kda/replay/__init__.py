"""Applying the accepted tokens of verified runs to their states, in all layers at once."""

from typing import Protocol

from torch import Tensor

from kimi_launch.kernels.common.runs import Records


class KdaReplay(Protocol):
    def __call__(self, window: Tensor, state: Tensor, records: Records, orders: Tensor) -> None:
        """For each token in turn, `S = diag(exp(log-decay)) S + key written^T`; and the window moves on.

        window, state, records: as `kda_verify` has them, each contiguous and with a leading axis of layers
        orders: int32 [4, orders]: the run, the number of its tokens (from 1), the slot to start from, and the
                slot to write, which may be the same. No order writes a slot that another one uses.
                Records past those tokens may hold anything, NaN too.
        """
