"""The `kda_replay` operator advances KDA states past accepted drafts, in place of a rollback of rejected ones."""

from typing import Protocol

from torch import Tensor

from kimi_launch.kernels.common.runs import Records


class KdaReplay(Protocol):
    """This operator applies the accepted tokens of verified runs to their states, in all layers at once."""

    def __call__(self, window: Tensor, state: Tensor, records: Records, orders: Tensor) -> None:
        """Sets `S = diag(exp(log-decay)) S + key written^T` for each token in turn, and moves the window on.

        window, state, records: as `kda_verify` has them, each contiguous and with a leading axis of layers
        orders: int32 [3, orders]: the number of a run's tokens (from 0), its slot, and the slot to write, which may
                be the same. No order writes a slot that another one uses. Records past those tokens may hold
                anything, NaN too.
        """
