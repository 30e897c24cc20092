"""The `mla_store` operator writes the KV cache, like vLLM's `concat_and_cache_mla`, fused with MLA's inner RMSNorms."""

from typing import NamedTuple, Protocol

from torch import Tensor


class InnerNorms(NamedTuple):
    """These are the weights of MLA's two inner norms, `q_a_layernorm` and `kv_a_layernorm`."""

    query: Tensor | None  # [query rank]; None where queries are not of low rank
    latent: Tensor  # [latent]
    eps: float


class MlaStore(Protocol):
    """This operator follows MLA's first projection. It applies the inner norms, and caches the new rows."""

    def __call__(
        self,
        query: Tensor,
        rows: Tensor,
        norms: InnerNorms,
        pages: Tensor,
        slot_mapping: Tensor,
        row_scale: Tensor | None = None,
        rotations: Tensor | None = None,
    ) -> Tensor:
        """Normalises each row's latent part, and stores the row as `cache_rows.store_rows` does.

        query:        [tokens, any width]; rows may be strided
        rows:         [tokens, latent + rope]; likewise
        slot_mapping: int64 [tokens], each `page * page size + offset`; only rows that are never read share one
        rotations:    FP32 [tokens, rope], contiguous, by which `rotary.rotate` first turns the rope part

        Returns the normalised query, or `query` itself if it has no norm.
        """
