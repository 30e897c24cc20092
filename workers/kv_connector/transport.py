"""A transport lets a decode rank read rows of a prefill rank's arrays, with no help from that rank's steps.

The rows arrive in a buffer of the transport's own. A read that is given up can therefore never write to the cache.
"""

from typing import Protocol

import numpy as np
from torch import Tensor


class Connection(Protocol):
    """A connection leads to one prefill rank. Only one thread uses it."""

    def read(self, array: int, rows: np.ndarray, row_bytes: int, deadline: float) -> Tensor:
        """Returns uint8 [rows, row_bytes] on this rank's device, which hold until the transport's next read.

        It raises if the read fails, or has not ended by the deadline, which is on the monotonic clock.
        """

    def close(self) -> None: ...
