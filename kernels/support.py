"""Which implementation of each operator runs where. Imports no torch, so preflight can read it."""

from typing import Literal

Backend = Literal["torch", "triton"]

OPERATORS = (
    "short_conv",
    "kda_prefill",
    "kda_decode",
    "mla_prefill",
    "mla_decode",
    "experts",
    "residual_mix",
)

MXFP4_GROUP = 32  # inputs that share one scale
MLA_PREFILL_ROWS = 16384  # cached rows expanded to keys and values at a time


def choose_backends(backend: str, mla_decode: str, *, on_gpu: bool) -> dict[str, str]:
    """The implementation of each operator, given the recipe's `kernels` section."""
    if backend == "auto":
        backend = "triton" if on_gpu else "torch"
    chosen = dict.fromkeys(OPERATORS, backend)
    if mla_decode != "auto":
        chosen["mla_decode"] = mla_decode
    return chosen
