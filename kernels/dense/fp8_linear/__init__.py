"""The `fp8_linear` operator is a weight-only FP8 GEMM (W8A16), with scales by output channel or by block."""

from typing import NamedTuple, Protocol

from torch import Tensor


class InputBlocks(NamedTuple):
    """In block FP8, input `k` of a row takes that row's scale number `(offset + k) // size`."""

    size: int  # a power of two, and at least 16
    offset: int  # above 0 if a rank's share starts inside a block


class Fp8Linear(Protocol):
    """This operator multiplies activations by a weight that is held in FP8."""

    def __call__(
        self,
        x: Tensor,
        values: Tensor,
        scales: Tensor,
        add: Tensor | None = None,
        out: Tensor | None = None,
        blocks: InputBlocks | None = None,
    ) -> Tensor:
        """Returns `x @ (values * scales[:, None]).T + add`, in the dtype of `x`. `x` is not quantised.

        x:        [rows, in]
        values:   e4m3 [out, in], contiguous
        scales:   FP32 [out]. With `blocks` they are contiguous [out, blocks or more], and scale each block's sum
        add, out: [rows, out], and may be one tensor. The rows of these and of `x` may be strided
        """
