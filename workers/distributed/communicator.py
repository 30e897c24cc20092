"""The layer communicator runs the tensor-parallel collectives between a forward pass's blocks."""

from functools import cached_property

import torch
from torch import Tensor

from kimi_launch.kernels.registry.fusion import own_inputs
from kimi_launch.workers.distributed.group import Group


class LayerCommunicator:
    """The communicator takes the residual stream to a block, and the block's partial sum back to the stream.

    A block sees all of its replica's rows. In a small step so does the stream, and a block ends in an all-reduce.
    Under sequence parallelism a rank's stream has only its share of the rows, so an all-gather precedes each block and
    a reduce-scatter follows it. Those move the same bytes as the all-reduce.
    """

    def __init__(self, attn_tp_group: Group, num_rows: int, like: Tensor, *, sequence_parallel: bool) -> None:
        """`like` has the stream's dtype, device and width."""
        self.sequence_parallel = sequence_parallel
        self.num_rows = num_rows
        self._group, self._like = attn_tp_group, like
        self._share = -(-num_rows // attn_tp_group.size)

    @property
    def own_rows(self) -> slice:
        """Returns this rank's share of the rows. The last shares may be shorter than the others, or empty."""
        first = self._group.rank * self._share
        return slice(min(first, self.num_rows), min(first + self._share, self.num_rows))

    @property
    def whole_share(self) -> slice:
        """Returns `own_rows`, with as many of the rows before them as make all ranks' shares equally long."""
        return slice(self.own_rows.stop - self._share, self.own_rows.stop)

    def gather(self, stream_rows: Tensor) -> Tensor:
        """Returns all rows, given those that this rank's stream has."""
        if not self.sequence_parallel:
            return stream_rows
        return self._group.all_gather(stream_rows).flatten(0, 1)[: self.num_rows]

    def output_buffer(self) -> Tensor | None:
        """Returns the place in which the next partial sum needs no copy on its way to `reduce`, if there is one."""
        if not self.sequence_parallel:
            return self._group.staging((self.num_rows, self._like.shape[-1]), self._like.dtype)
        return None if self.num_rows % self._group.size == 0 else self._padded[: self.num_rows]

    def summand(self, width: int, dtype: torch.dtype | None = None, after_width: int = 0) -> Tensor:
        """Returns such a place for an `all_reduce` of rows of any width, or else a new tensor.

        It leaves room before it for rows of `after_width`, whose sum may still be needed.
        """
        shape, dtype = (self.num_rows, width), dtype or self._like.dtype
        staged = self._group.staging(shape, dtype, self.num_rows * after_width)
        return self._like.new_empty(shape, dtype=dtype) if staged is None else staged

    def own_inputs(self, width: int) -> range:
        """Returns this rank's slice of a matrix's inputs."""
        return own_inputs(width, self._group.size, self._group.rank)

    def all_reduce(self, partial_sum: Tensor) -> Tensor:
        return self._group.all_reduce(partial_sum)

    def reduce(self, partial_sum: Tensor) -> Tensor:
        """Returns the stream's rows of the sum over the ranks."""
        if not self.sequence_parallel:
            return self._group.all_reduce(partial_sum)
        if self.num_rows % self._group.size:
            if partial_sum.untyped_storage() is not self._padded.untyped_storage():
                self._padded[: self.num_rows] = partial_sum
            partial_sum = self._padded
        return self._group.reduce_scatter_rows(partial_sum, [self._share] * self._group.size)

    @cached_property
    def _padded(self) -> Tensor:
        """Every block writes this buffer's first rows. The others stay zero, and so do those rows of the stream."""
        padded = torch.empty(
            self._share * self._group.size, self._like.shape[-1], dtype=self._like.dtype, device=self._like.device
        )
        padded[self.num_rows :].zero_()
        return padded
