"""The `indexer_store` operator applies the LayerNorm of the indexer's keys, and caches them."""

from typing import NamedTuple, Protocol

from torch import Tensor

from kimi_launch.kernels.dsa.types import IndexKeys

MIN_KEY_MAGNITUDE = 1e-4  # from which an FP8 key's scale is taken


class KeyNorm(NamedTuple):
    """These are the parameters of the keys' LayerNorm."""

    weight: Tensor  # [dim]
    bias: Tensor  # [dim]
    eps: float


class IndexerStore(Protocol):
    """This operator writes the indexer's key for each new token."""

    def __call__(self, keys: Tensor, norm: KeyNorm, cache: IndexKeys, slot_mapping: Tensor) -> None:
        """Normalises in FP32. In e4m3, a key's scale is the power of two at or above `max(|key|, 1e-4) / 448`.

        keys:         [tokens, dim]; rows may be strided
        slot_mapping: int64 [tokens], each `page * page size + offset`; only rows that are never read share one
        """
