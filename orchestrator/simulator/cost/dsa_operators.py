"""These functions count one call of each operator of sparse attention from its sizes.

No measurement of these kernels exists, so each is priced by the family of the kernel that it most resembles.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kimi_launch.kernels.registry import dsa_sizes
from kimi_launch.orchestrator.simulator.cost.operators import FP32, MULTIPROCESSORS, MlaHeads, Span
from kimi_launch.orchestrator.simulator.cost.work import Work
from kimi_launch.workers.spec.model_config import DsaConfig

INT32, INT64 = 4, 8  # bytes
TOP_K_PASSES = 4  # over the candidates: three digits usually settle the radix select, and one pass compacts


class Indexer(NamedTuple):
    """This is the indexer of one MLA layer."""

    dsa: DsaConfig
    value_bytes: int
    cached_value_bytes: int

    def store(self, rows: int) -> Work:
        moved = (rows + 2) * self.dsa.index_head_dim * self.value_bytes + rows * self._key_bytes
        return Work("indexer_store", "elementwise", 1, moved)

    def prefill(self, spans: Sequence[Span]) -> Iterator[Work]:
        """A token that chooses every position needs no scores. The call's table is one upload for all layers."""
        rows, top_k = sum(span.tokens for span in spans), self.dsa.index_topk
        scored = [(max(prefix_len, top_k), prefix_len + tokens) for tokens, prefix_len in spans]
        scored = [(begin, end) for begin, end in scored if begin < end]
        pairs = sum((end - begin) * (begin + end + 1) // 2 for begin, end in scored)
        slices = len(list(dsa_sizes.score_slices(spans)))
        moved = rows * self._token_bytes + sum(end for _, end in scored) * self._key_bytes
        yield Work("indexer_prefill", "mla_prefill", slices, moved, self._flops(pairs))
        yield from self._top_k("indexer_prefill", slices, sum(end - begin for begin, end in scored), pairs)

    def decode(self, rows: int, positions: int, context: float, shared: float = 0) -> Iterator[Work]:
        """The block table has room for so many `positions`. `context` and `shared` are as for `MlaHeads.decode`."""
        slices = len(dsa_sizes.decode_slices(rows, positions))
        moved = rows * (self._token_bytes + self.dsa.index_topk * INT64) + (context - shared) * self._key_bytes
        yield Work("indexer_decode", "mla_decode", slices, moved, self._flops(context))
        yield from self._top_k("indexer_decode", slices, rows, context)

    def merge(self, rows: int, owners: int) -> Work:
        moved = rows * (self.dsa.index_topk * (owners * INT64 + 2 * INT32) + INT32)
        return Work("indexer_merge", "elementwise", 1, moved)

    def _top_k(self, operator: str, slices: int, rows: int, scores: float) -> Iterator[Work]:
        """The scores and their groups' maxima are written once. The maxima and the best groups are read again."""
        maxima, candidates = scores / dsa_sizes.SCORE_GROUP, rows * self.dsa.index_topk * dsa_sizes.SCORE_GROUP
        moved = scores + maxima + TOP_K_PASSES * (maxima + min(scores, candidates))
        yield Work(operator, "elementwise", slices, 0)
        yield Work(f"{operator}_workspace", "elementwise", 0, moved * FP32)

    @property
    def _key_bytes(self) -> int:
        return self.dsa.index_head_dim * self.cached_value_bytes + (FP32 if self.cached_value_bytes == 1 else 0)

    @property
    def _token_bytes(self) -> int:
        """Counts a token's query, its weights and its selection."""
        dsa = self.dsa
        return dsa.index_num_heads * (dsa.index_head_dim + 1) * self.value_bytes + (dsa.index_topk + 1) * INT32

    def _flops(self, pairs: float) -> float:
        return 2 * pairs * self.dsa.index_num_heads * self.dsa.index_head_dim


def sparse_mla(heads: MlaHeads, top_k: int, rows: int, chosen: float) -> Work:
    """`chosen` adds up the tokens' counts. Each token reads its own rows, though others may have chosen them too."""
    tile = dsa_sizes.attention_head_tile(heads.heads, heads.value_bytes, heads.cached_value_bytes)
    parts = dsa_sizes.attention_parts(rows * -(-heads.heads // tile), top_k, MULTIPROCESSORS)
    dense = heads.decode(rows, chosen)
    return dense._replace(operator="sparse_mla", launches=1 + (parts > 1), bytes=dense.bytes + chosen * INT32)
