"""A dense product whose weight is held in FP8, with a scale for each output row."""

from typing import Protocol

from torch import Tensor


class Fp8Linear(Protocol):
    def __call__(
        self, x: Tensor, values: Tensor, scales: Tensor, add: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """`x @ (values * scales[:, None]).T + add`, in the dtype of `x`. Activations are not quantised.

        x:        [rows, in]
        values:   e4m3 [out, in], contiguous
        scales:   FP32 [out]
        add, out: [rows, out], and may be one tensor. The rows of these and of `x` may be strided
        """
