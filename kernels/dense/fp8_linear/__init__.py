"""The `fp8_linear` operator is a weight-only FP8 GEMM (W8A16), with a scale for each output channel."""

from typing import Protocol

from torch import Tensor


class Fp8Linear(Protocol):
    """This operator multiplies activations by a weight that is held in FP8."""

    def __call__(
        self, x: Tensor, values: Tensor, scales: Tensor, add: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Returns `x @ (values * scales[:, None]).T + add`, in the dtype of `x`. `x` is not quantised.

        x:        [rows, in]
        values:   e4m3 [out, in], contiguous
        scales:   FP32 [out]
        add, out: [rows, out], and may be one tensor. The rows of these and of `x` may be strided
        """
